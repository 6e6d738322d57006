// A matrix of weights, and how it is read: each panel from its start, a unit at a time.
#pragma once

#include "coding.h"
#include "packing.h"

typedef struct {
    char *panels;       // padded with zeros to whole panels and units
    char *scales;       // for codes and whole numbers: panels whose depth is the number of groups
    const float *bias;  // padded to whole panels, or NULL
    // If PACKED, the weights that are kept apart, panel after panel:
    const char *kept;            // rows of a bfloat16 panel
    const int32_t *kept_inputs;  // the input that each row belongs to
    const int64_t *kept_starts;  // each panel's first row, and then the number of rows
    int64_t dtype, depth, columns;
    int64_t entries;  // a stack is so many matrices of this shape in turn, each in panels of its own
    Coding coding;
    const int32_t *bands;  // if it was blank: each panel's first row that is not zeros, and how many follow
} Matrix;  // as in library.py

INLINE int64_t unit_bytes(int dtype) {
    if (IS_INT4(dtype)) return UNIT_ROWS * PANEL;
    if (IS_CODED(dtype)) return UNIT_ROWS * PANEL / (dtype == NIBBLES ? 2 : 1);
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

// Rows of a panel of whole numbers whose sum is exact, since they have one scale, as x's do.
INLINE int64_t group_rows(int dtype, const Matrix *w) {
    return IS_INT4(dtype) ? MIN(GROUP_ROWS, 1 << (w->coding.group_bits - 1)) : GROUP_ROWS;
}

// What reading the group of row `k` needs.
INLINE Middles middles_at(int dtype, const Matrix *w, int64_t panel, int64_t k) {
    return IS_INT4(dtype) ? middles_of(&w->coding, panel, 2 * k >> w->coding.group_bits) : (Middles){0};
}

INLINE void read_row(int dtype, const char *unit, unsigned row, vec halves[2]) {
    if (IS_PACKED(dtype)) unpack(unit + row / 2 * PACKED_BYTES, row % 2, halves);
    else panel_load(dtype, unit + row * panel_row_bytes(dtype), halves);
}

INLINE void read_unit(int dtype, const Matrix *w, const Middles *middles, const char *stored, Unit unit) {
    if (!IS_INT4(dtype)) {
        UNROLLED for (int i = 0; i < UNIT_ROWS; i++) read_row(dtype, stored, i, unit[i]);
    } else if (w->coding.middle) {
        UNROLLED for (int i = 0; i < UNIT_ROWS; i++) widen_nibbles(&w->coding, 0, middles, stored, i, unit[i]);
    } else {
        UNROLLED for (int i = 0; i < UNIT_ROWS; i++) widen_nibbles(&w->coding, 1, middles, stored, i, unit[i]);
    }
}

// The one that begins at row `k`.
INLINE void read_unit_at(int dtype, const Matrix *w, int64_t panel, int64_t k, Unit unit) {
    Middles middles = middles_at(dtype, w, panel, k);
    read_unit(dtype, w, &middles, unit_at(dtype, w, panel, k), unit);
}

// Codes as floats: `count` rows of a panel from `k`, which begins a unit.
INLINE void decode(int dtype, const Matrix *w, int64_t panel, int64_t k, int64_t count, vec (*out)[2]) {
    const Coding *c = &w->coding;
    const char *stored = unit_at(dtype, w, panel, k);
    Grid grid = grid_of(c, w->scales, panel, c->groups ? 0 : k >> c->group_bits);
    for (int64_t end = k + count; k < end; k += UNIT_ROWS, stored += unit_bytes(dtype)) {
        if (!c->groups && k % LEAST_GROUP == 0) grid = grid_of(c, w->scales, panel, k >> c->group_bits);
        UNROLLED for (int i = 0; i < UNIT_ROWS; i++) {
            if (c->groups) grid = grid_of(c, w->scales, panel, c->groups[MIN(k + i, end - 1)]);
            decode_row(dtype, c, &grid, stored, i, *out++);
        }
    }
}

static __attribute__((noinline)) void read_codes(const Matrix *w, int64_t panel, int64_t k,
                                                 int64_t count, vec (*out)[2]) {
    if (w->dtype == NIBBLES) decode(NIBBLES, w, panel, k, count, out);
    else decode(BYTES, w, panel, k, count, out);
}

#define SCALE_TYPE(dtype) (IS_PACKED(dtype) ? BFLOAT16 : FLOAT32)

INLINE char *scales_at(int dtype, const Matrix *w, int64_t panel, int64_t group) {
    int64_t row = panel * CEIL_DIV(w->depth, GROUP) + group;
    return w->scales + row * panel_row_bytes(SCALE_TYPE(dtype));
}

// Those of row `k`.
INLINE void read_scales(int dtype, const Matrix *w, int64_t panel, uint64_t k, vec scales[2]) {
    if (IS_INT4(dtype)) {
        Grid grid = grid_of(&w->coding, w->scales, panel, 2 * k >> w->coding.group_bits);
        scales[0] = grid.slopes[0], scales[1] = grid.slopes[1];
        return;
    }
    int64_t group = k / GROUP_ROWS;
    for (int at = 0; at < panel_row_bytes(SCALE_TYPE(dtype)); at += 64)
        __builtin_prefetch(scales_at(dtype, w, panel, group + 1) + at);
    panel_load(SCALE_TYPE(dtype), scales_at(dtype, w, panel, group), scales);
}

// Fill `count` panels of a zeroed, PACKED matrix from bfloat16 weights[count * PANEL][depth]. The
// inputs that the caller must keep apart are marked in a zeroed is_left_out[count][depth].
static void pack_panels(Worker *t, const Matrix *w, const uint16_t *weights, uint8_t *is_left_out,
                        int64_t first, int64_t count) {
    EACH_TASK(t, p, count) {
        for (int64_t at = 0; at < w->depth; at += GROUP) {
            Rounded rounded;
            int inputs = MIN(GROUP, w->depth - at);
            round_weights(weights + p * PANEL * w->depth + at, w->depth, inputs, &rounded);
            for (int i = 0; i < inputs; i += 4)
                pack_rows(&rounded, i, unit_at(PACKED, w, first + p, (at + i) / 2));
            char *scales = scales_at(PACKED, w, first + p, at / GROUP);
            for (int c = 0; c < PANEL; c++) panel_store(BFLOAT16, scales, c, rounded.scales[c]);
            for (uint64_t left = rounded.left_out; left; left &= left - 1)
                is_left_out[p * w->depth + at + __builtin_ctzll(left)] = 1;
        }
    }
}

// Finish one panel's part of a row of the product.
INLINE void write_out(const Matrix *w, float *row, int64_t panel, const vec totals[2]) {
    int64_t left = w->columns - panel * PANEL;
    const float *bias = w->bias;
    vec out[2] = {totals[0], totals[1]};
    if (bias) UNROLLED for (int h = 0; h < 2; h++) out[h] += vec_load(bias + panel * PANEL + h * LANES);
    UNROLLED for (int h = 0; h < 2; h++)
        vec_store_upto(row + panel * PANEL + h * LANES, out[h], left - h * LANES);
}

// out[rows][depth] = the weights of the columns that `ids` name.
static void embed(Worker *t, const Matrix *w, const int64_t *ids, float *out, int64_t rows) {
    int dtype = w->dtype;
    EACH_OF(t, row, rows, rows * w->depth) {
        int64_t panel = ids[row] / PANEL, column = ids[row] % PANEL;
        union {
            Unit unit;
            float floats[UNIT_ROWS][PANEL];
            int16_t pairs[UNIT_ROWS][PANEL][2];
        } wide;
        vec scales[2] = {0};
        for (int64_t i = 0; i < w->depth; i++) {
            int64_t k = i >> IS_WHOLE(dtype), own = k % UNIT_ROWS;
            if (i % UNIT_ROWS == 0 && IS_CODED(dtype))
                read_codes(w, panel, i, MIN(UNIT_ROWS, w->depth - i), wide.unit);
            else if (i % UNIT_ROWS == 0)
                read_unit_at(dtype, w, panel, k - own, wide.unit);
            if (IS_WHOLE(dtype) && i % LEAST_GROUP == 0) read_scales(dtype, w, panel, k, scales);
            float scale = scales[column / LANES][column % LANES];
            out[row * w->depth + i] =
                IS_WHOLE(dtype) ? wide.pairs[own][column][i % 2] * scale : wide.floats[own][column];
        }
        if (!IS_PACKED(dtype)) continue;
        for (int64_t i = w->kept_starts[panel]; i < w->kept_starts[panel + 1]; i++) {
            panel_load(BFLOAT16, w->kept + i * panel_row_bytes(BFLOAT16), wide.unit[0]);
            out[row * w->depth + w->kept_inputs[i]] += wide.floats[0][column];
        }
    }
}
