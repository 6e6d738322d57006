// A matrix of weights, and how it is read: each panel from its start, a unit at a time.
#pragma once

#include "packing.h"

typedef struct {
    char *panels;       // padded with zeros to whole panels and units
    char *scales;       // for whole numbers: panels whose depth is the number of groups
    const float *bias;  // padded to whole panels, or NULL
    int64_t dtype, depth, columns;
} Matrix;  // as in library.py

#define UNIT_ROWS 4  // of a panel, that are read at a time
typedef vec Unit[UNIT_ROWS][2];

INLINE int64_t unit_bytes(int dtype) {
    return IS_PACKED(dtype) ? UNIT_ROWS / 2 * PACKED_BYTES : UNIT_ROWS * panel_row_bytes(dtype);
}

INLINE int64_t panel_rows(int dtype, const Matrix *w) {
    return IS_WHOLE(dtype) ? CEIL_DIV(w->depth, 2) : w->depth;
}

INLINE int64_t panel_bytes(int dtype, const Matrix *w) {
    return CEIL_DIV(panel_rows(dtype, w), UNIT_ROWS) * unit_bytes(dtype);
}

// The unit that begins at row `k` of a panel.
INLINE char *unit_at(int dtype, const Matrix *w, int64_t panel, int64_t k) {
    return w->panels + panel * panel_bytes(dtype, w) + k * (unit_bytes(dtype) / UNIT_ROWS);
}

INLINE void read_unit(int dtype, const char *stored, Unit unit) {
    if (IS_PACKED(dtype)) {
        UNROLLED for (int i = 0; i < UNIT_ROWS; i += 2) unpack(stored + i / 2 * PACKED_BYTES, unit + i);
    } else {
        UNROLLED for (int i = 0; i < UNIT_ROWS; i++)
            panel_load(dtype, stored + i * panel_row_bytes(dtype), unit[i]);
    }
}

#define SCALE_TYPE(dtype) (IS_PACKED(dtype) ? BFLOAT16 : FLOAT32)

INLINE char *scales_at(int dtype, const Matrix *w, int64_t panel, int64_t group) {
    int64_t row = panel * CEIL_DIV(w->depth, GROUP) + group;
    return w->scales + row * panel_row_bytes(SCALE_TYPE(dtype));
}

INLINE void read_scales(int dtype, const Matrix *w, int64_t panel, int64_t group, vec scales[2]) {
    for (int at = 0; at < panel_row_bytes(SCALE_TYPE(dtype)); at += 64)
        __builtin_prefetch(scales_at(dtype, w, panel, group + 1) + at);
    panel_load(SCALE_TYPE(dtype), scales_at(dtype, w, panel, group), scales);
}

// Fill some columns of a zeroed, PACKED matrix from bfloat16 weights[count][depth].
void pack(const Matrix *w, const uint16_t *weights, int64_t first, int64_t count, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t column = first; column < first + count; column++) {
        for (int64_t at = 0, panel = column / PANEL; at < w->depth; at += GROUP) {
            float scale = pack_group(weights + (column - first) * w->depth + at,
                                     MIN(GROUP, w->depth - at),
                                     (uint8_t *)unit_at(PACKED, w, panel, at / 2), column % PANEL);
            panel_store(BFLOAT16, scales_at(PACKED, w, panel, at / GROUP), column % PANEL, scale);
        }
    }
}

// The rows that a matrix multiplies. For whole weights, see integers.h.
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
    int dtype = w->dtype;
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        int64_t panel = ids[row] / PANEL, column = ids[row] % PANEL;
        union {
            Unit unit;
            float floats[UNIT_ROWS][PANEL];
            int16_t pairs[UNIT_ROWS][PANEL][2];
        } wide;
        vec scales[2] = {0};
        for (int64_t i = 0; i < w->depth; i++) {
            int64_t k = i >> IS_WHOLE(dtype), own = k % UNIT_ROWS;
            if (i % UNIT_ROWS == 0) read_unit(dtype, unit_at(dtype, w, panel, k - own), wide.unit);
            if (IS_WHOLE(dtype) && i % GROUP == 0) read_scales(dtype, w, panel, i / GROUP, scales);
            float scale = scales[column / LANES][column % LANES];
            out[row * w->depth + i] =
                IS_WHOLE(dtype) ? wide.pairs[own][column][i % 2] * scale : wide.floats[own][column];
        }
    }
}
