// out = x times a matrix, plus its bias. Both loops add in the same order, and give the same bits.
#pragma once

#include "few_rows.h"
#include "many_rows.h"

INLINE void any_rows(int dtype, int64_t rows, const Matrix *w, Input x, float *const out[],
                     int64_t first, int64_t end) {
    int has_whole_units = IS_WHOLE(dtype) || w->depth % UNIT_ROWS == 0;  // a rounded x is padded
    const int most = IS_CODED(dtype) ? MIN(FEW_ROWS, 4) : FEW_ROWS;  // codes need registers too
    if (rows <= most && has_whole_units && !w->coding.groups) {
        SPECIALISE_ROWS(few_rows, dtype, rows, most, w, x, out, first, end);
    } else {
        many_rows(dtype, rows, w, x, out, first, end);
    }
}

// These are most of the library's code, so there is one copy of each. Were they one function, GCC
// would give up on keeping the sums of its loops in place.
#define PRODUCT(name, dtype)                                                                       \
    static ONE_COPY void name(                                           \
        const Matrix *w, const float *x, float *const out[], int64_t rows, int64_t first, int64_t end) { \
        any_rows(dtype, rows, w, input_at(w, x), out, first, end);                                 \
    }
PRODUCT(by_float32, FLOAT32)
PRODUCT(by_float16, FLOAT16)
PRODUCT(by_nibbles, NIBBLES)
PRODUCT(by_bytes, BYTES)
PRODUCT(by_int8, INT8)
PRODUCT(by_packed, PACKED)
PRODUCT(by_int4, INT4)
PRODUCT(by_int4_vnni, INT4 + VNNI)
PRODUCT(by_int8_vnni, INT8 + VNNI)
PRODUCT(by_packed_vnni, PACKED + VNNI)

// From 1 to BLOCK_ROWS rows, against the panels from `first` up to `end`. `out` has each row's place.
static void multiply(const Matrix *w, const float *x, float *const out[], int64_t rows, int64_t first,
                     int64_t end) {
    switch (w->dtype) {
    case FLOAT32: by_float32(w, x, out, rows, first, end); break;
    case FLOAT16: by_float16(w, x, out, rows, first, end); break;
    case NIBBLES: by_nibbles(w, x, out, rows, first, end); break;
    case BYTES: by_bytes(w, x, out, rows, first, end); break;
    case INT4: (HAS_VNNI ? by_int4_vnni : by_int4)(w, x, out, rows, first, end); break;
    case INT8: (HAS_VNNI ? by_int8_vnni : by_int8)(w, x, out, rows, first, end); break;
    case PACKED: (HAS_VNNI ? by_packed_vnni : by_packed)(w, x, out, rows, first, end); break;
    }
}

// The floats of scratch that a row of x needs.
int64_t rounded_width(const Matrix *w) {
    return IS_WHOLE(w->dtype) ? input_at(w, (float *)w->panels).stride : 0;
}

static void linear(Worker *t, const Matrix *w, const float *values, float *scratch, float *out, int64_t rows) {
    Input x = input_at(w, IS_WHOLE(w->dtype) ? scratch : values);
    if (IS_WHOLE(w->dtype)) round_rows(t, values, w->depth, x, rows);
    int64_t panels = CEIL_DIV(w->columns, PANEL), blocks = CEIL_DIV(rows, BLOCK_ROWS);
    int64_t width = rows > FEW_ROWS && blocks * panels >= 4 * TILE_PANELS * t->threads ? TILE_PANELS : 1;
    int64_t units = CEIL_DIV(panels, width), all = blocks * units;
    EACH_TASK(t, task, tapering_tasks(t, rows > FEW_ROWS ? all : all / 12)) {
        for (int64_t at = tapering_start(t, all, task), end = tapering_start(t, all, task + 1); at < end;) {
            int64_t block = at / units, first = at % units, count = MIN(end - at, units - first);
            int64_t top = rows * block / blocks, height = rows * (block + 1) / blocks - top;
            float *places[BLOCK_ROWS];
            for (int64_t r = 0; r < height; r++) places[r] = out + (top + r) * w->columns;
            multiply(w, x.values + top * x.stride, places, height, first * width, MIN(panels, (first + count) * width));
            at += count;
        }
    }
}
