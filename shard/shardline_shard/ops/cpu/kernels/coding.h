// Weights that are 4-bit or 8-bit codes, as ops/packing.py describes them.
//
// NIBBLES and BYTES become floats in registers. A unit of NIBBLES is one vector, laid out like a row of
// bfloat16: a column's 16 bits are its four codes, the first lowest. A row of BYTES has its columns in
// order.
//
// INT4 is nibbles that become int16, and are multiplied three times as fast. A column has 32 bits of a
// unit: its four even inputs, and then its odd ones.
#pragma once

#include "panel.h"

#define LEAST_GROUP 16  // as in packing.py

typedef struct {
    const char *zeros;      // bfloat16, laid out like the scales; this and the next two may be NULL
    const float *gains;     // padded to whole panels
    const int32_t *groups;  // of each input; otherwise 2^group_bits in turn are one
    int64_t scale_type, num_groups, group_bits;
    // A byte, extended by its sign, shifted and masked, is a float16. It stands for that times
    // `unit`, less `middle`.
    int64_t shift, mask;
    float unit, middle;
    float table[16];  // what each nibble stands for
    // For INT4, the same in units, as its low bytes and then its high ones; unless `middle` is set, and
    // a nibble stands for itself less that.
    uint8_t wholes[2][16];
} Coding;  // as in library.py

typedef uint16_t Shorts __attribute__((vector_size(sizeof(vec))));

// In one group of a panel, a weight is what was read times the first, plus the second.
typedef struct {
    vec slopes[2], offsets[2];
} Grid;

INLINE Grid grid_of(const Coding *c, const char *scales, int64_t panel, int64_t group) {
    int64_t row = panel * c->num_groups + group;
    vec own[2], zeros[2] = {0};
    const char *stored = scales + row * panel_row_bytes(c->scale_type);
    __builtin_prefetch(stored + 256);
    panel_load(c->scale_type == FLOAT32 ? FLOAT32 : c->scale_type == FLOAT16 ? FLOAT16 : BFLOAT16, stored, own);
    if (c->zeros) panel_load(BFLOAT16, c->zeros + row * panel_row_bytes(BFLOAT16), zeros);
    Grid grid;
    UNROLLED for (int h = 0; h < 2; h++) {
        if (c->gains) own[h] *= vec_load(c->gains + panel * PANEL + h * LANES);
        grid.slopes[h] = own[h] * c->unit;
        grid.offsets[h] = own[h] * (-c->middle - zeros[h]);
    }
    return grid;
}

INLINE void decode_row(int dtype, const Coding *c, const Grid *grid, const char *unit, int row,
                       vec halves[2]) {
    if (dtype == NIBBLES) {
        UNROLLED for (int h = 0; h < 2; h++)
            halves[h] = vec_look_up(c->table, (vec_raw)((vec_bits)vec_load(unit) >> (16 * h + 4 * row)));
    } else {
        Shorts wide = (Shorts)bytes_to_shorts(vec_load_half(unit + row * PANEL));
        wide = wide * (uint16_t)(1 << c->shift) & (uint16_t)c->mask;
        UNROLLED for (int h = 0; h < 2; h++) halves[h] = vec_from_float16(vec_half((vec_raw)wide, h));
    }
    UNROLLED for (int h = 0; h < 2; h++) halves[h] = vec_fma(halves[h], grid->slopes[h], grid->offsets[h]);
}

// What to take from INT4's nibbles in one group, as pairs of int16.
typedef struct {
    Shorts of[2];
} Middles;

INLINE Middles middles_of(const Coding *c, int64_t panel, int64_t group) {
    vec zeros[2] = {0};
    if (c->zeros) {
        const char *stored = c->zeros + (panel * c->num_groups + group) * panel_row_bytes(BFLOAT16);
        __builtin_prefetch(stored + 256);
        panel_load(BFLOAT16, stored, zeros);
    }
    Middles middles;
    UNROLLED for (int h = 0; h < 2; h++) {
        vec_bits whole = (vec_bits)(zeros[h] + (c->middle + ROUNDING_SHIFT));
        middles.of[h] = (Shorts)(whole << 16 | (whole & 0xffff));
    }
    return middles;
}

INLINE void widen_nibbles(const Coding *c, int has_table, const Middles *middles, const char *unit,
                          int row, vec halves[2]) {
    UNROLLED for (int h = 0; h < 2; h++) {
        Shorts codes = (Shorts)vec_load(unit + h * sizeof(vec)) >> 4 * row & 15;
        if (has_table) {
            vec_raw low = bytes_table(c->wholes[0]);
            vec_raw high = bytes_table(c->wholes[1]);
            halves[h] = (vec)((Shorts)bytes_look_up(low, (vec_raw)(codes | 0x8000)) |
                              (Shorts)bytes_look_up(high, (vec_raw)codes) << 8);
        } else {
            halves[h] = (vec)(codes - middles->of[h]);
        }
    }
}
