// Weights that are 4-bit or 8-bit codes, as ops/packing.py describes them. They become floats in
// registers, and are multiplied as floats are.
//
// A unit of NIBBLES is one vector, laid out like a row of bfloat16: a column's 16 bits are its four
// codes, the first lowest. A row of BYTES has its columns in order.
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
} Coding;  // as in library.py

// In one group of a panel, a weight is what was read times the first, plus the second.
typedef struct {
    vec slopes[2], offsets[2];
} Grid;

INLINE Grid grid_of(const Coding *c, const char *scales, int64_t panel, int64_t group) {
    int64_t row = panel * c->num_groups + group;
    vec own[2], zeros[2] = {0};
    panel_load(c->scale_type == FLOAT32 ? FLOAT32 : c->scale_type == FLOAT16 ? FLOAT16 : BFLOAT16,
               scales + row * panel_row_bytes(c->scale_type), own);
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
        typedef uint16_t Shorts __attribute__((vector_size(sizeof(vec))));
        Shorts wide = (Shorts)bytes_to_shorts(vec_load_half(unit + row * PANEL));
        wide = wide * (uint16_t)(1 << c->shift) & (uint16_t)c->mask;
        UNROLLED for (int h = 0; h < 2; h++) halves[h] = vec_from_float16(vec_half((vec_raw)wide, h));
    }
    UNROLLED for (int h = 0; h < 2; h++) halves[h] = vec_fma(halves[h], grid->slopes[h], grid->offsets[h]);
}
