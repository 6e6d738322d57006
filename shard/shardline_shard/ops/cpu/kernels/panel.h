// Panels: how weights, keys and values are stored, and the product that reads them.
//
// A panel is [depth][PANEL] numbers of one storage type, so a product reads memory in a straight
// line. In bfloat16, column c shares a 32-bit word with column c + LANES: a shift widens the first
// half of a panel row and a mask the second. A row of whole numbers holds two inputs of
// each column.
#pragma once

#include "team.h"

// As in library.py. Only weights can be codes or whole numbers, and VNNI added to the type of whole
// numbers multiplies them with a faster instruction.
enum { FLOAT32, BFLOAT16, FLOAT16, NIBBLES, BYTES, INT8, PACKED, INT4, VNNI = 8 };
#define IS_CODED(dtype) ((dtype) == NIBBLES || (dtype) == BYTES)
#define IS_WHOLE(dtype) ((dtype) >= INT8)
#define IS_PACKED(dtype) ((dtype) % VNNI == PACKED)
#define IS_INT4(dtype) ((dtype) % VNNI == INT4)

#define GROUP 64  // whole numbers of a column that share a scale, as in packing.py
#define GROUP_ROWS (GROUP / 2)

#define PANEL (2 * LANES)

#define UNIT_ROWS 4  // of a panel of weights, that are read at a time
typedef vec Unit[UNIT_ROWS][2];

// A tile is the sums that stay in registers.
#define TILE_ROWS 6
typedef vec Tile[TILE_ROWS][TILE_PANELS][2];

INLINE int64_t panel_row_bytes(int dtype) { return PANEL * (dtype == FLOAT32 ? 4 : 2); }

// Each lane becomes a float32 or, from int8, two int16.
INLINE void panel_load(int dtype, const char *row, vec halves[2]) {
    if (dtype == BFLOAT16) {
        vec_bits pairs = (vec_bits)vec_load(row);
        halves[0] = (vec)(pairs << 16);
        halves[1] = (vec)(pairs & 0xffff0000);
    } else if (dtype == FLOAT32) {
        halves[0] = vec_load(row);
        halves[1] = vec_load(row + 4 * LANES);
    } else if (dtype == FLOAT16) {
        halves[0] = vec_from_float16(vec_load_half(row));
        halves[1] = vec_from_float16(vec_load_half(row + 2 * LANES));
    } else {
        halves[0] = (vec)bytes_to_shorts(vec_load_half(row));
        halves[1] = (vec)bytes_to_shorts(vec_load_half(row + 2 * LANES));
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
        ((uint16_t *)row)[column] = to_float16(value);
    } else {
        ((float *)row)[column] = value;
    }
}

INLINE void tile_clear(int rows, int panels, Tile sums) {
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int p = 0; p < panels; p++) sums[r][p][0] = sums[r][p][1] = vec_splat(0);
}

// Memory that is wanted next, and how many of its bytes to fetch for each row of a panel.
typedef struct {
    const char *next;
    int64_t pace;
} Fetch;

// sums += x[rows][depth] times each panel. Every sum is one chain along the depth, whatever the
// tile's shape.
INLINE void tile_accumulate(int dtype, int rows, int panels, Tile sums, const float *x,
                            int64_t x_stride, const char *const panel[], int64_t depth,
                            Fetch fetch) {
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++) {
        __builtin_prefetch(fetch.next + k * fetch.pace, 0, 2);
        vec halves[TILE_PANELS][2];
        UNROLLED for (int p = 0; p < panels; p++)
            panel_load(dtype, panel[p] + k * panel_row_bytes(dtype), halves[p]);
        UNROLLED for (int r = 0; r < rows; r++) {
            vec factor = vec_splat(x[r * x_stride + k]);
            UNROLLED for (int p = 0; p < panels; p++) UNROLLED for (int h = 0; h < 2; h++)
                sums[r][p][h] = vec_fma(factor, halves[p][h], sums[r][p][h]);
        }
    }
}

// Call `function(dtype, rows, ...)` with `rows` as a constant, up to `most`, so that its sums live
// in registers.
#define SPECIALISE_ROWS(function, dtype, rows, most, ...)                     \
    switch (rows) {                                                           \
    case 1: function(dtype, 1, __VA_ARGS__); break;                           \
    case 2: function(dtype, 2, __VA_ARGS__); break;                           \
    case 3: function(dtype, 3, __VA_ARGS__); break;                           \
    case 4: function(dtype, 4, __VA_ARGS__); break;                           \
    case 5: if (most >= 5) function(dtype, 5, __VA_ARGS__); break;            \
    case 6: if (most >= 6) function(dtype, 6, __VA_ARGS__); break;            \
    case 7: if (most >= 7) function(dtype, 7, __VA_ARGS__); break;            \
    case 8: if (most >= 8) function(dtype, 8, __VA_ARGS__); break;            \
    }

// Likewise for a tile of a floating type, with the type as a constant too.
#define SPECIALISE(function, dtype, rows, ...)                                               \
    switch (dtype) {                                                                         \
    case BFLOAT16: SPECIALISE_ROWS(function, BFLOAT16, rows, TILE_ROWS, __VA_ARGS__); break; \
    case FLOAT16: SPECIALISE_ROWS(function, FLOAT16, rows, TILE_ROWS, __VA_ARGS__); break;   \
    default: SPECIALISE_ROWS(function, FLOAT32, rows, TILE_ROWS, __VA_ARGS__);               \
    }
