// out = x times a matrix, plus its bias. Both loops add in the same order, and give the same bits.
#pragma once

#include "few_rows.h"
#include "many_rows.h"

INLINE void any_rows(int dtype, const Matrix *w, Input x, float *out, int64_t rows) {
    int has_whole_units = IS_WHOLE(dtype) || w->depth % UNIT_ROWS == 0;  // a rounded x is padded
    if (rows <= FEW_ROWS && has_whole_units) {
        SPECIALISE_ROWS(few_rows, dtype, rows, FEW_ROWS, w, x, out);
    } else {
        many_rows(dtype, w, x, out, rows);
    }
}

// Only whole weights need `scratch`.
static void linear(const Matrix *w, const float *values, float *scratch, float *out, int64_t rows,
                   int64_t threads) {
    Input x = {values, values, NULL, w->depth, values};
    if (IS_WHOLE(w->dtype)) x = round_rows(values, rows, w->depth, scratch, threads);
    int has_vnni = LANES == 16 && __builtin_cpu_supports("avx512vnni");
#pragma omp parallel num_threads(threads)
    switch (w->dtype + (IS_WHOLE(w->dtype) && has_vnni) * VNNI) {
    case FLOAT32: any_rows(FLOAT32, w, x, out, rows); break;
    case FLOAT16: any_rows(FLOAT16, w, x, out, rows); break;
    case INT8: any_rows(INT8, w, x, out, rows); break;
    case PACKED: any_rows(PACKED, w, x, out, rows); break;
    case INT8 + VNNI: any_rows(INT8 + VNNI, w, x, out, rows); break;
    case PACKED + VNNI: any_rows(PACKED + VNNI, w, x, out, rows); break;
    }
}
