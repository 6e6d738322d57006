// out = x times a matrix, plus its bias. Both loops add in the same order, and give the same bits.
#pragma once

#include "few_rows.h"
#include "many_rows.h"

INLINE void any_rows(int dtype, const Matrix *w, Input x, float *out, int64_t rows) {
    int has_whole_units = dtype >= INT8 || w->depth % UNIT_ROWS == 0;  // a rounded x is padded
    if (rows <= FEW_ROWS && has_whole_units) {
        SPECIALISE_ROWS(few_rows, dtype, rows, FEW_ROWS, w, x, out);
    } else {
        many_rows(dtype, w, x, out, rows);
    }
}

// For int8 weights, `scratch` has room for each row's pairs and then its scales, as in ops.py.
static void linear(const Matrix *w, const float *values, float *scratch, float *out, int64_t rows,
                   int64_t threads) {
    Input x = {values, NULL, w->depth};
    if (w->dtype == INT8) {
        int64_t groups = CEIL_DIV(w->depth, INT8_GROUP);
        int64_t pairs = groups * GROUP_ROWS, width = pairs + groups;
#pragma omp parallel for num_threads(threads) if (rows * w->depth >= PARALLEL_VALUES)
        for (int64_t r = 0; r < rows; r++)
            round_row(values + r * w->depth, w->depth, scratch + r * width,
                      scratch + r * width + pairs);
        x = (Input){scratch, scratch + pairs, width};
    }
#pragma omp parallel num_threads(threads)
    switch (w->dtype) {
    case FLOAT32: any_rows(FLOAT32, w, x, out, rows); break;
    case BFLOAT16: any_rows(BFLOAT16, w, x, out, rows); break;
    case FLOAT16: any_rows(FLOAT16, w, x, out, rows); break;
    default:
        if (LANES == 16 && __builtin_cpu_supports("avx512vnni")) any_rows(INT8_VNNI, w, x, out, rows);
        else any_rows(INT8, w, x, out, rows);
    }
}
