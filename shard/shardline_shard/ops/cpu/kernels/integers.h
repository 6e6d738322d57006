// Against whole weights, x is rounded to int16 in the same groups, so a group's sum is exact in int32.
// Outliers are not rounded, and any other value errs by at most 2^-9 of its group's median. A usual
// row errs over ten times less than it would as bfloat16.
#pragma once

#include "matrix.h"

#define MAX_X_LENGTH 32700  // of a group as a vector; see packing.h
#define MAX_X_MEDIANS 125

// Of one row: the groups that have any, in order.
typedef struct __attribute__((packed)) {
    const float *exact;  // the row as it came
    int32_t plain_rows;  // at least so many rows have none, from this one on
    int32_t count;
    struct __attribute__((packed)) {
        int32_t group;
        uint64_t bits;
    } of[];
} Outliers;

// The rows that a matrix multiplies. A rounded row is whole groups of int16 pairs, then a scale for
// each group, and then its outliers.
typedef struct {
    const float *values, *scales, *outliers;
    int64_t stride;  // between rows, of all three
} Input;

INLINE Input input_at(const Matrix *w, const float *rows) {
    if (!IS_WHOLE(w->dtype)) return (Input){rows, rows, rows, w->depth};
    int64_t groups = CEIL_DIV(w->depth, GROUP);
    const float *scales = rows + groups * GROUP_ROWS;
    return (Input){rows, scales, scales + groups, groups * (GROUP_ROWS + 1 + 3) + 4};
}

INLINE Outliers *outliers_of(Input x, int64_t row) {
    return (Outliers *)(x.outliers + row * x.stride);
}

static void round_row(const float *x, int64_t depth, Input rounded, int64_t row) {
    float *values = (float *)rounded.values + row * rounded.stride;
    float *scales = (float *)rounded.scales + row * rounded.stride;
    Outliers *outliers = outliers_of(rounded, row);
    *outliers = (Outliers){.exact = x};
    for (int64_t at = 0; at < depth; at += GROUP) {
        float padded[GROUP];
        const float *from = x + at;
        if (depth - at < GROUP)
            from = memcpy(memset(padded, 0, sizeof padded), from, (depth - at) * sizeof *x);
        vec group[GROUP_VECS];
        EACH_VEC group[i] = vec_load(from + i * LANES);

        Extent rest = take_outliers(group, MAX_X_MEDIANS);
        if (rest.outliers) {
            outliers->of[outliers->count].group = at / GROUP;
            outliers->of[outliers->count++].bits = rest.outliers;
        }
        scales[at / GROUP] = rest.peak / MAX_X_LENGTH * rest.length;
        float factor = MAX_X_LENGTH / rest.length / rest.peak;
        EACH_VEC {
            vec shifted = vec_fma(group[i], vec_splat(factor), vec_splat(ROUNDING_SHIFT));
            vec_shorts whole = __builtin_convertvector((vec_bits)shifted, vec_shorts);
            memcpy(values + (at + i * LANES) / 2, &whole, sizeof whole);
        }
    }
}

// A row's count looks no further than `rows`.
static void count_plain_rows(Input rounded, int64_t first, int64_t rows) {
    for (int64_t r = rows - 1, plain_rows = 0; r >= first; r--) {
        Outliers *own = outliers_of(rounded, r);
        own->plain_rows = plain_rows = own->count ? 0 : plain_rows + 1;
    }
}

static void round_rows(Worker *t, const float *values, int64_t depth, Input rounded, int64_t rows) {
    EACH_OF(t, r, rows, rows * depth) {
        round_row(values + r * depth, depth, rounded, r);
        if (r + 1 == end) count_plain_rows(rounded, rows * cut / t->tasks, end);
    }
}

#ifdef __AVX512F__
#define HAS_VNNI __builtin_cpu_supports("avx512vnni")
#else
#define HAS_VNNI 0
#endif

// The lanes of `a` and `b` are pairs of int16, and those of `a` are all alike.
INLINE vec_ints add_pairs(int dtype, vec a, vec b, vec_ints sum) {
#ifdef __AVX512F__
    if (dtype & VNNI) {  // assembly, so that one build serves CPUs with and without it
        __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#endif
    add_shorts_dot(sum, a, b);
    return sum;
}

INLINE vec add_group(vec total, vec_ints sum, float x_scale, vec scales) {
    return vec_fma(__builtin_convertvector(sum, vec) * scales, vec_splat(x_scale), total);
}
