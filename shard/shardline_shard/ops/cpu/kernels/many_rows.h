// The product for many rows, which is bound by arithmetic. A stretch of weights is widened once, and
// then multiplied by every tile of a block of rows.
#pragma once

#include "outliers.h"

#define BLOCK_ROWS 132  // rows of x that stay in cache while all the panels pass

// A short block is fastest when its stretch stays in the first cache, and a tall one with long loops.
#define SHORT_BLOCK_ROWS 48
#define SHORT_STRETCH (16384 / (int)sizeof(vec[TILE_PANELS][2]))
#define LONG_STRETCH 768

typedef vec Sums[TILE_PANELS][2];  // of one row

// The same rows of neighbouring panels.
typedef struct {
    vec rows[TILE_PANELS][LONG_STRETCH + 1][2];  // the odd one keeps panels in different cache sets
    Sums scales[LONG_STRETCH / (LEAST_GROUP / 2)];
    int64_t first, count, group_rows;
} Stretch;

static _Thread_local Stretch own_stretch;  // too large for some threads' stacks

#define EACH_SUM                                                                      \
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int p = 0; p < panels; p++) \
        UNROLLED for (int h = 0; h < 2; h++)

// The sums go on from the last stretch.
INLINE void float_tile(int rows, int panels, const Stretch *s, Input x, Sums *totals, Fetch fetch) {
    const char *wide[TILE_PANELS];
    UNROLLED for (int p = 0; p < panels; p++) wide[p] = (const char *)s->rows[p];
    Tile sums;
    tile_clear(rows, panels, sums);
    if (s->first) EACH_SUM sums[r][p][h] = totals[r][p][h];
    tile_accumulate(FLOAT32, rows, panels, sums, x.values + s->first, x.stride, wide, s->count, fetch);
    EACH_SUM totals[r][p][h] = sums[r][p][h];
}

// The sums begin anew in each group. A short group is made up by the zeros that pad x.
INLINE void whole_tile(int dtype, int rows, int panels, const Stretch *s, Input x, Sums *totals,
                       Fetch fetch) {
    if (!s->first) EACH_SUM totals[r][p][h] = vec_splat(0);
    for (int64_t group = 0, k = 0; k < s->count; group++) {
        vec_ints sums[TILE_ROWS][TILE_PANELS][2];
        EACH_SUM sums[r][p][h] = (vec_ints){0};
        do {
            __builtin_prefetch(fetch.next + k * fetch.pace, 0, 2);
            EACH_SUM sums[r][p][h] = add_pairs(dtype, vec_splat(x.values[r * x.stride + s->first + k]),
                                               s->rows[p][k][h], sums[r][p][h]);
        } while (++k & ((IS_INT4(dtype) ? s->group_rows : GROUP_ROWS) - 1));
        const float *x_scales = x.scales + (uint64_t)(s->first + k - 1) / GROUP_ROWS;
        EACH_SUM totals[r][p][h] = add_group(totals[r][p][h], sums[r][p][h], x_scales[r * x.stride],
                                             s->scales[group][p][h]);
    }
}

INLINE void multiply_tile(int dtype, int rows, int panels, const Stretch *s, Input x, Sums *totals,
                          Fetch fetch) {
    if (IS_WHOLE(dtype)) whole_tile(dtype, rows, panels, s, x, totals, fetch);
    else float_tile(rows, panels, s, x, totals, fetch);
}

INLINE void widen(int dtype, int panels, const Matrix *w, int64_t first, Stretch *s) {
    int64_t step = s->group_rows = group_rows(dtype, w);
    for (int p = 0; p < panels; p++) {
        if (IS_CODED(dtype)) {
            read_codes(w, first + p, s->first, s->count, s->rows[p]);
            continue;
        }
        const char *stored = unit_at(dtype, w, first + p, s->first);
        for (int64_t g = 0, k = 0; k < s->count; g++) {
            Middles middles = middles_at(dtype, w, first + p, s->first + k);
            if (IS_WHOLE(dtype)) read_scales(dtype, w, first + p, s->first + k, s->scales[g][p]);
            for (int64_t end = MIN(k + step, s->count); k < end; k += UNIT_ROWS, stored += unit_bytes(dtype))
                read_unit(dtype, w, &middles, stored, s->rows[p] + k);
        }
    }
}

// A block of rows against neighbouring panels. Those after them are fetched at an even pace.
INLINE void multiply_block(int dtype, int panels, const Matrix *w, Input x, float *const out[],
                           int64_t rows, int64_t first) {
    Sums totals[BLOCK_ROWS];
    Stretch *s = &own_stretch;
    __asm__("" : "+r"(s));  // or GCC makes a call to find it again, in every tile
    int64_t depth = panel_rows(dtype, w), tiles = CEIL_DIV(rows, TILE_ROWS);
    int64_t most = rows > SHORT_BLOCK_ROWS ? LONG_STRETCH : SHORT_STRETCH;
    Fetch fetch = {unit_at(dtype, w, first + panels, 0),
                   CEIL_DIV(TILE_PANELS * unit_bytes(dtype), UNIT_ROWS * tiles)};
    // Tiles of even height: 7 rows as 4 + 3 keep more sums in flight than 6 + 1.
    int64_t least = rows / tiles, taller = rows % tiles;

    for (s->first = 0; s->first < depth; s->first += most) {
        s->count = MIN(most, depth - s->first);
        widen(dtype, panels, w, first, s);
        for (int64_t tile = 0, row = 0; tile < tiles; tile++) {
            int64_t height = least + (tile < taller), at = row * x.stride;
            // Results leave tile by tile, into lines that were fetched while they were computed.
            int64_t finished = s->first + s->count == depth ? height : 0;
            for (int64_t r = 0; r < finished; r++)
                for (int i = 0; i < panels * PANEL; i += 64 / sizeof(float))
                    __builtin_prefetch(out[row + r] + first * PANEL + i, 1);

            Sums *kept = s->count == depth ? totals : totals + row;
            Input own_x = {.values = x.values + at, .scales = x.scales + at, .stride = x.stride};
            SPECIALISE_ROWS(multiply_tile, dtype, height, TILE_ROWS, panels, s, own_x, kept, fetch);
            for (int p = 0; finished && p < panels; p++)
                add_outliers(dtype, height, w, x, row, first + p, &kept[0][p], TILE_PANELS);
            for (int64_t r = 0; r < finished; r++)
                for (int p = 0; p < panels; p++) write_out(w, out[row + r], first + p, kept[r][p]);
            fetch.next += s->count * fetch.pace;
            row += height;
        }
    }
}

INLINE void many_rows(int dtype, int64_t rows, const Matrix *w, Input x, float *const out[],
                      int64_t first, int64_t end) {
    for (int64_t p = first; p < end; p += TILE_PANELS) {
        if (TILE_PANELS > 1 && end - p == 1) multiply_block(dtype, 1, w, x, out, rows, p);
        else multiply_block(dtype, TILE_PANELS, w, x, out, rows, p);
    }
}
