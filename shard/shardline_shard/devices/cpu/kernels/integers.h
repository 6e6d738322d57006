// Against int8 weights, x is rounded to int16 in the same groups, so a group's sum is exact in int32.
// That errs 256 times less than the weights' own rounding.
#pragma once

#include "matrix.h"

#define GROUP_ROWS (INT8_GROUP / 2)  // of a panel

// `values` are whole groups of int16 pairs, with one of `scales` for each.
static void round_row(const float *x, int64_t depth, float *values, float *scales) {
    for (int64_t at = 0; at < depth; at += INT8_GROUP) {
        vec group[INT8_GROUP / LANES], peaks = vec_splat(1e-30f), faults = vec_splat(0);
        UNROLLED for (int i = 0; i < INT8_GROUP / LANES; i++) {
            int64_t left = depth - at - i * LANES;
            group[i] = left > 0 ? vec_load_upto(x + at + i * LANES, left) : vec_splat(0);
            peaks = vec_max(peaks, vec_max(group[i], -group[i]));
            faults += group[i] * 0.0f;  // NaN and infinity must reach the output
        }
        float peak = vec_largest(peaks);
        scales[at / INT8_GROUP] = peak / INT16_MAX + vec_sum(faults);
        UNROLLED for (int i = 0; i < INT8_GROUP / LANES; i++) {
            vec shifted = group[i] * (INT16_MAX / peak) + ROUNDING_SHIFT;
            vec_shorts whole = __builtin_convertvector((vec_bits)shifted, vec_shorts);
            memcpy(values + (at + i * LANES) / 2, &whole, sizeof whole);
        }
    }
}

// Move the sums of one row of x and one panel, over one group, into their totals.
INLINE void add_group(vec totals[2], vec sums[2], const float *x_scales, const Reader *reader,
                      int64_t group) {
    UNROLLED for (int h = 0; h < 2; h++) {
        __builtin_prefetch(reader->scales + (group + 1) * PANEL + h * LANES);
        vec scales = vec_load(reader->scales + group * PANEL + h * LANES);
        vec sum = __builtin_convertvector((vec_ints)sums[h], vec) * scales;
        totals[h] = vec_fma(sum, vec_splat(x_scales[group]), totals[h]);
        sums[h] = vec_splat(0);
    }
}
