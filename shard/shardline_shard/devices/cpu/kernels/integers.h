// Against whole weights, x is rounded to int16 in the same groups, so a group's sum is exact in int32.
// That errs over ten times less than rounding x to bfloat16.
#pragma once

#include "matrix.h"

#define MAX_X_LENGTH 32700  // of a group as a vector; see packing.h

// `values` are whole groups of int16 pairs, with one of `scales` for each.
static void round_row(const float *x, int64_t depth, float *values, float *scales) {
    for (int64_t at = 0; at < depth; at += GROUP) {
        vec group[GROUP / LANES], peaks = vec_splat(1e-30f), squares = vec_splat(0);
        UNROLLED for (int i = 0; i < GROUP / LANES; i++) {
            int64_t left = depth - at - i * LANES;
            group[i] = left > 0 ? vec_load_upto(x + at + i * LANES, left) : vec_splat(0);
            peaks = vec_max(peaks, vec_max(group[i], -group[i]));
        }
        float peak = vec_largest(peaks);
        UNROLLED for (int i = 0; i < GROUP / LANES; i++) {
            group[i] *= 1 / peak;
            squares = vec_fma(group[i], group[i], squares);
        }
        float length = sqrtf(MAX(1, vec_sum(squares)));  // NaN if any input is not finite
        scales[at / GROUP] = peak / MAX_X_LENGTH * length;
        UNROLLED for (int i = 0; i < GROUP / LANES; i++) {
            vec shifted = group[i] * (MAX_X_LENGTH / length) + ROUNDING_SHIFT;
            vec_shorts whole = __builtin_convertvector((vec_bits)shifted, vec_shorts);
            memcpy(values + (at + i * LANES) / 2, &whole, sizeof whole);
        }
    }
}

// The lanes of `a` and `b` are pairs of int16.
INLINE vec_ints add_pairs(int dtype, vec a, vec b, vec_ints sum) {
#ifdef __AVX512F__
    if (dtype & VNNI) {  // assembly, so that one build serves CPUs with and without it
        __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#endif
    return sum + (vec_ints)shorts_dot((vec_raw)a, (vec_raw)b);
}

INLINE vec add_group(vec total, vec_ints sum, float x_scale, vec scales) {
    return vec_fma(__builtin_convertvector(sum, vec) * scales, vec_splat(x_scale), total);
}
