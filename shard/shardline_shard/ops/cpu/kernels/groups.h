// A group: the weights of one column, or the values of one row of x, that share a scale.
//
// One huge value would make the scale too coarse for the others. So a group's largest values, its
// outliers, are taken out until its length as a vector is at most some multiple of its median. That
// is the median size of all its values but the zeros, so at most half of them are taken.
#pragma once

#include "panel.h"

#define GROUP_VECS (GROUP / LANES)
#define EACH_VEC UNROLLED for (int i = 0; i < GROUP_VECS; i++)

// A group of smaller values counts as this large, which keeps its scale a normal float. No bound on
// the error holds for values below it.
#define LEAST_PEAK 0x1p-110f

typedef struct {
    float peak;
    float length;       // in peaks, and NaN if any value is not finite
    uint64_t outliers;  // a bit for each value that was taken out
} Extent;

INLINE Extent measure(const vec group[GROUP_VECS]) {
    vec peaks = vec_splat(LEAST_PEAK), squares = vec_splat(0);
    EACH_VEC peaks = vec_max(peaks, vec_abs(group[i]));
    float peak = vec_largest(peaks);
    EACH_VEC {
        vec share = group[i] * (1 / peak);
        squares = vec_fma(share, share, squares);
    }
    return (Extent){peak, sqrtf(MAX(1, vec_sum(squares))), 0};
}

INLINE int count_below(const vec group[GROUP_VECS], float size) {
    vec_ints counts = {0};
    EACH_VEC counts -= vec_abs(group[i]) < size;
    return vec_sum(__builtin_convertvector(counts, vec));
}

static __attribute__((noinline)) Extent trim(vec group[GROUP_VECS], float max_medians) {
    int zeros = count_below(group, 0x1p-149f);
    for (uint64_t outliers = 0;;) {
        Extent rest = measure(group);
        int below = count_below(group, rest.peak * (rest.length / max_medians));
        int swamped = below - zeros - __builtin_popcountll(outliers);
        if (2 * swamped < GROUP - zeros || !(rest.peak > LEAST_PEAK))
            return (Extent){rest.peak, rest.length, outliers};
        for (int i = 0; i < GROUP; i++) {
            if (fabsf(group[i / LANES][i % LANES]) != rest.peak) continue;
            group[i / LANES][i % LANES] = 0;
            outliers |= 1ull << i;
        }
    }
}

// Put zeros in place of the outliers, and measure the rest. A group that is not finite has none.
INLINE Extent take_outliers(vec group[GROUP_VECS], float max_medians) {
    Extent whole = measure(group);
    int below = count_below(group, whole.peak * (whole.length / max_medians));
    if (__builtin_expect(below < GROUP / 2, 1)) return whole;
    vec copy[GROUP_VECS];  // so that the usual group can stay in registers
    EACH_VEC copy[i] = group[i];
    Extent rest = trim(copy, max_medians);
    EACH_VEC group[i] = copy[i];
    return rest;
}
