// The terms of a product that whole numbers leave out, added in float32 after all the groups:
// first those of the weights that were kept apart, and then those of x's outliers, each by input.
// At worst that is every input of a panel, and half of those of x.
#pragma once

#include "integers.h"

INLINE int keeps_weights(int dtype, const Matrix *w, int64_t panel) {
    return IS_PACKED(dtype) && w->kept_starts[panel] < w->kept_starts[panel + 1];
}

// These are read once for all the rows, since a panel can have any number of them.
INLINE void add_kept_weights(int dtype, int rows, const Matrix *w, Input x, int64_t top,
                             int64_t panel, vec (*totals)[2], int64_t spacing) {
    const float *exact[8];
    UNROLLED for (int r = 0; r < rows; r++) exact[r] = outliers_of(x, top + r)->exact;
    vec sums[8][2];
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int h = 0; h < 2; h++)
        sums[r][h] = totals[r * spacing][h];
    for (int64_t i = w->kept_starts[panel]; i < w->kept_starts[panel + 1]; i++) {
        vec halves[2];
        panel_load(dtype, w->kept + i * panel_row_bytes(dtype), halves);
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int h = 0; h < 2; h++)
            sums[r][h] = vec_fma(vec_splat(exact[r][w->kept_inputs[i]]), halves[h], sums[r][h]);
    }
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int h = 0; h < 2; h++)
        totals[r * spacing][h] = sums[r][h];
}

INLINE void add_x_outliers(int dtype, const Matrix *w, const Outliers *outliers, int64_t panel,
                           vec totals[2]) {
    vec sums[2] = {totals[0], totals[1]};
    for (int n = 0; n < outliers->count; n++) {
        uint64_t group = outliers->of[n].group;
        for (uint64_t left = outliers->of[n].bits; left; left &= left - 1) {
            uint64_t input = group * GROUP + __builtin_ctzll(left), own = input / 2 % UNIT_ROWS;
            Unit unit;
            vec scales[2], *pairs = unit[IS_INT4(dtype) ? own : 0];
            read_scales(dtype, w, panel, input / 2, scales);
            if (IS_INT4(dtype)) read_unit_at(dtype, w, panel, input / 2 - own, unit);
            else read_row(dtype, unit_at(dtype, w, panel, input / 2 - own), own, pairs);
            vec_ints choice = (vec_ints){0} + (1 << input % 2 * 16);  // of one from each pair
            UNROLLED for (int h = 0; h < 2; h++) {
                vec_ints wholes = add_pairs(dtype, (vec)choice, pairs[h], (vec_ints){0});
                sums[h] = add_group(sums[h], wholes, outliers->exact[input], scales[h]);
            }
        }
    }
    totals[0] = sums[0], totals[1] = sums[1];
}

static __attribute__((noinline)) void add_left_out(int rows, const Matrix *w, Input x,
                                                   int64_t top, int64_t panel, vec (*totals)[2],
                                                   int64_t spacing) {
    if (keeps_weights(w->dtype, w, panel))
        SPECIALISE_ROWS(add_kept_weights, BFLOAT16, rows, 8, w, x, top, panel, totals, spacing);
    for (int r = outliers_of(x, top)->plain_rows; r < rows; r++) {
        const Outliers *own = outliers_of(x, top + r);
        if (!own->count) continue;
        if (w->dtype == INT8) add_x_outliers(INT8, w, own, panel, totals[r * spacing]);
        else if (w->dtype == INT4) add_x_outliers(INT4, w, own, panel, totals[r * spacing]);
        else add_x_outliers(PACKED, w, own, panel, totals[r * spacing]);
    }
}

// For one panel and up to 8 rows of x from `top`, whose totals are `spacing` apart.
INLINE void add_outliers(int dtype, int rows, const Matrix *w, Input x, int64_t top,
                         int64_t panel, vec (*totals)[2], int64_t spacing) {
    if (IS_WHOLE(dtype) && (outliers_of(x, top)->plain_rows < rows || keeps_weights(dtype, w, panel)))
        add_left_out(rows, w, x, top, panel, totals, spacing);
}
