// Panels: how weights, keys and values are stored, and the one product that reads them.
//
// A panel is [depth][PANEL] numbers of one storage type, so a product reads memory in a straight
// line. In bfloat16, column c shares a 32-bit word with column c + LANES: a shift widens the first
// half of a panel row and a mask the second.
#pragma once

#include "vector.h"

enum { FLOAT32, BFLOAT16, FLOAT16, INT8 };  // as in library.py; only weights can be INT8

#define PANEL (2 * LANES)

// A tile is the sums that stay in registers: 6 rows of one panel, or fewer rows of several.
#define TILE_ROWS 6
#define TILE_PANELS (LANES / 2)
#define PANELS_FOR(rows) \
    ((rows) == 1 ? TILE_PANELS : (rows) < LANES / 4 ? 4 : (rows) < LANES / 2 - 1 ? 2 : 1)
typedef vec Tile[TILE_ROWS][TILE_PANELS][2];

INLINE int64_t panel_row_bytes(int dtype) {
    return PANEL * (dtype == FLOAT32 ? 4 : dtype == INT8 ? 1 : 2);
}

INLINE void panel_load(int dtype, const char *row, vec halves[2]) {
    if (dtype == BFLOAT16) {
        vec_bits pairs = (vec_bits)vec_load(row);
        halves[0] = (vec)(pairs << 16);
        halves[1] = (vec)(pairs & 0xffff0000);
    } else if (dtype == FLOAT16) {
        halves[0] = vec_load_float16(row);
        halves[1] = vec_load_float16(row + 2 * LANES);
    } else if (dtype == INT8) {
        halves[0] = vec_load_int8(row);
        halves[1] = vec_load_int8(row + LANES);
    } else {
        halves[0] = vec_load(row);
        halves[1] = vec_load(row + 4 * LANES);
    }
}

INLINE uint16_t round_to_bfloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE void panel_store(int dtype, char *row, unsigned column, float value) {
    if (dtype == BFLOAT16) {
        ((uint16_t *)row)[column % LANES * 2 + column / LANES] = round_to_bfloat16(value);
    } else if (dtype == FLOAT16) {
        ((uint16_t *)row)[column] = _cvtss_sh(value, 0);
    } else {
        ((float *)row)[column] = value;
    }
}

INLINE void tile_clear(int rows, int panels, Tile sums) {
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int p = 0; p < panels; p++) sums[r][p][0] = sums[r][p][1] = vec_splat(0);
}

// sums += x[rows][depth] times each panel. Every sum is one chain along the depth, whatever the
// tile's shape. The bytes `ahead` of each read are fetched meanwhile. For INT8, `scales` has a row of
// PANEL factors for each panel.
INLINE void tile_accumulate(int dtype, int rows, int panels, Tile sums, const float *x,
                            int64_t x_stride, const char *const panel[], const float *const scales[],
                            int64_t depth, int64_t ahead) {
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++) {
        UNROLLED for (int p = 0; p < panels; p++) {
            const char *row = panel[p] + k * panel_row_bytes(dtype);
            if (panels > 1) __builtin_prefetch(row + ahead, 0, STREAM_LOCALITY);
            else __builtin_prefetch(row + ahead, 0, 2);
            vec halves[2];
            panel_load(dtype, row, halves);
            if (dtype == INT8) {
                halves[0] *= vec_load(scales[p]);
                halves[1] *= vec_load(scales[p] + LANES);
            }
            UNROLLED for (int r = 0; r < rows; r++) {
                vec factor = vec_splat(x[r * x_stride + k]);
                sums[r][p][0] = vec_fma(factor, halves[0], sums[r][p][0]);
                sums[r][p][1] = vec_fma(factor, halves[1], sums[r][p][1]);
            }
        }
    }
}

// Call `function(dtype, rows, ...)` with both as constants, so that its tile lives in registers.
#define SPECIALISE(function, dtype, rows, ...)                                     \
    switch (dtype) {                                                               \
    case BFLOAT16: SPECIALISE_ROWS(function, BFLOAT16, rows, __VA_ARGS__); break;  \
    case FLOAT16: SPECIALISE_ROWS(function, FLOAT16, rows, __VA_ARGS__); break;    \
    default: SPECIALISE_ROWS(function, FLOAT32, rows, __VA_ARGS__);                \
    }

#define SPECIALISE_ROWS(function, dtype, rows, ...)     \
    switch (rows) {                                     \
    case 1: function(dtype, 1, __VA_ARGS__); break;     \
    case 2: function(dtype, 2, __VA_ARGS__); break;     \
    case 3: function(dtype, 3, __VA_ARGS__); break;     \
    case 4: function(dtype, 4, __VA_ARGS__); break;     \
    case 5: function(dtype, 5, __VA_ARGS__); break;     \
    default: function(dtype, 6, __VA_ARGS__);           \
    }
