// A matrix of weights, and how it is read: each panel from its start, a unit at a time.
#pragma once

#include "packing.h"

typedef struct {
    const char *panels;    // padded with zeros to whole panels and units; BFLOAT16 is packed
    const Key *keys;       // for BFLOAT16
    const Patch *patches;  // likewise
    const float *scales;   // for INT8: panels whose depth is the number of groups
    const float *bias;     // padded to whole panels, or NULL
    int64_t dtype, depth, columns;
} Matrix;  // as in library.py

#define INT8_GROUP 64  // inputs that share a scale, as in layout.py

INLINE int64_t unit_bytes(int dtype) {
    return dtype == BFLOAT16 ? PACKED_BYTES : UNIT_ROWS * panel_row_bytes(dtype);
}

INLINE int64_t panel_rows(int dtype, const Matrix *w) {
    return dtype >= INT8 ? CEIL_DIV(w->depth, 2) : w->depth;
}

INLINE int64_t panel_bytes(int dtype, const Matrix *w) {
    return CEIL_DIV(panel_rows(dtype, w), UNIT_ROWS) * unit_bytes(dtype);
}

typedef struct {
    const char *panel;
    const Key *key;
    const Patch *patch;
    const float *scales;
} Reader;

INLINE Reader open_panel(int dtype, const Matrix *w, int64_t panel) {
    Reader reader = {.panel = w->panels + panel * panel_bytes(dtype, w)};
    if (dtype >= INT8) reader.scales = w->scales + panel * CEIL_DIV(w->depth, INT8_GROUP) * PANEL;
    if (dtype == BFLOAT16) {
        reader.key = w->keys + panel;
        reader.patch = w->patches + reader.key->first_patch;
    }
    return reader;
}

INLINE const char *unit_at(int dtype, const Reader *reader, int64_t k) {
    return reader->panel + k * (unit_bytes(dtype) / UNIT_ROWS);
}

// The unit that begins at row `k`.
INLINE void read_unit(int dtype, Reader *reader, int64_t k, Unit unit) {
    const char *stored = unit_at(dtype, reader, k);
    if (dtype == BFLOAT16) {
        unpack(stored, reader->key, &reader->patch, k, unit);
    } else {
        UNROLLED for (int i = 0; i < UNIT_ROWS; i++)
            panel_load(dtype, stored + i * panel_row_bytes(dtype), unit[i]);
    }
}

// The rows that a matrix multiplies. For int8, see integers.h.
typedef struct {
    const float *values, *scales;
    int64_t stride;  // between rows, of both
} Input;

// Finish one panel's part of a row of the product.
INLINE void write_out(const Matrix *w, float *row, int64_t panel, const vec totals[2]) {
    UNROLLED for (int half = 0; half < 2; half++) {
        int64_t column = panel * PANEL + half * LANES;
        vec bias = w->bias ? vec_load(w->bias + column) : vec_splat(0);
        vec_store_upto(row + column, totals[half] + bias, w->columns - column);
    }
}

// out[rows][depth] = the weights of the columns that `ids` name.
static void embed(const Matrix *w, const int64_t *ids, float *out, int64_t rows, int64_t threads) {
    int dtype = w->dtype, per_row = dtype == INT8 ? 2 : 1;
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        Reader reader = open_panel(dtype, w, ids[row] / PANEL);
        int64_t column = ids[row] % PANEL;
        union {
            Unit unit;
            float floats[UNIT_ROWS][PANEL];
            int16_t pairs[UNIT_ROWS][PANEL][2];
        } wide;
        for (int64_t i = 0; i < w->depth; i++) {
            int64_t k = i >> (per_row - 1);
            if (i % UNIT_ROWS == 0) read_unit(dtype, &reader, k - k % UNIT_ROWS, wide.unit);
            out[row * w->depth + i] =
                dtype == INT8 ? wide.pairs[k % UNIT_ROWS][column][i % 2] *
                                    reader.scales[i / INT8_GROUP * PANEL + column]
                              : wide.floats[k % UNIT_ROWS][column];
        }
    }
}
