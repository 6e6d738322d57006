// out = x times a packed weight, plus its bias.
#pragma once

#include "panel.h"

typedef struct {
    const char *panels;  // [ceil(columns / PANEL)][depth][PANEL]
    const float *scales; // for INT8: panels whose depth is the number of groups
    const float *bias;   // padded to whole panels, or NULL
    int64_t dtype, depth, columns;
} Matrix;  // as in library.py

#define INT8_GROUP 64  // inputs that share a scale, as in layout.py
#define BLOCK_ROWS 96  // rows of x that stay in cache while all the panels pass

INLINE void linear_tile(int dtype, int rows, int panels, const Matrix *w, const float *x,
                        float *out, int64_t first, int64_t spacing, int64_t ahead) {
    Tile sums;
    tile_clear(rows, panels, sums);
    int64_t stretch = dtype == INT8 ? INT8_GROUP : w->depth, groups = CEIL_DIV(w->depth, INT8_GROUP);
    for (int64_t k = 0; k < w->depth; k += stretch) {
        const char *panel[TILE_PANELS];
        const float *scales[TILE_PANELS];
        UNROLLED for (int p = 0; p < panels; p++) {
            int64_t index = first + p * spacing;
            panel[p] = w->panels + (index * w->depth + k) * panel_row_bytes(dtype);
            if (dtype == INT8) scales[p] = w->scales + (index * groups + k / INT8_GROUP) * PANEL;
        }
        tile_accumulate(dtype, rows, panels, sums, x + k, w->depth, panel, scales,
                        MIN(stretch, w->depth - k), ahead);
    }

    UNROLLED for (int p = 0; p < panels; p++) UNROLLED for (int half = 0; half < 2; half++) {
        int64_t column = (first + p * spacing) * PANEL + half * LANES;
        vec bias = w->bias ? vec_load(w->bias + column) : vec_splat(0);
        UNROLLED for (int r = 0; r < rows; r++)
            vec_store_upto(out + r * w->columns + column, sums[r][p][half] + bias,
                           w->columns - column);
    }
}

// Several panels at once, spaced apart so that each is its own long stream through memory. Returns
// the first of those that are left over.
INLINE int64_t linear_streams(int dtype, int rows, int panels, const Matrix *w, const float *x,
                              float *out, int64_t first, int64_t end, int64_t ahead) {
    int64_t spacing = (end - first) / panels;
    for (int64_t p = first; p < first + spacing; p++)
        linear_tile(dtype, rows, panels, w, x, out, p, spacing, ahead);
    return first + spacing * panels;
}

// One tile of rows against the panels from `first` up to `end`. The fewer rows, the more streams.
INLINE void linear_rows(int dtype, int rows, const Matrix *w, const float *x, float *out,
                        int64_t first, int64_t end, int64_t ahead) {
    int most = PANELS_FOR(rows);
    if (most > 1) first = linear_streams(dtype, rows, most, w, x, out, first, end, ahead);
    if (most > 4) first = linear_streams(dtype, rows, 4, w, x, out, first, end, ahead);
    linear_streams(dtype, rows, 1, w, x, out, first, end, ahead);
}

static void linear_block(const Matrix *w, const float *x, float *out, int64_t rows, int64_t first,
                         int64_t end, int64_t ahead) {
    // Tiles of even height: 7 rows as 4 + 3 keep more sums in flight than 6 + 1.
    for (int64_t tiles = CEIL_DIV(rows, TILE_ROWS); tiles > 0; tiles--) {
        int64_t height = CEIL_DIV(rows, tiles);
        if (w->dtype == INT8) {
            SPECIALISE_ROWS(linear_rows, INT8, height, w, x, out, first, end, ahead);
        } else {
            SPECIALISE(linear_rows, w->dtype, height, w, x, out, first, end, ahead);
        }
        x += height * w->depth;
        out += height * w->columns;
        rows -= height;
    }
}

static void linear(const Matrix *w, const float *x, float *out, int64_t rows, int64_t threads) {
    int64_t panels = CEIL_DIV(w->columns, PANEL);
    if (rows <= TILE_ROWS) {
        // Bound by memory: each thread reads one unbroken share of the weights.
#pragma omp parallel for num_threads(threads) schedule(static)
        for (int64_t t = 0; t < threads; t++)
            linear_block(w, x, out, rows, panels * t / threads, panels * (t + 1) / threads,
                         STREAM_AHEAD);
        return;
    }
    // Bound by arithmetic: all the rows use one panel while the next is fetched.
    int64_t blocks = CEIL_DIV(rows, BLOCK_ROWS), panel_bytes = w->depth * panel_row_bytes(w->dtype);
#pragma omp parallel for num_threads(threads) schedule(guided)
    for (int64_t task = 0; task < blocks * panels; task++) {
        int64_t block = task / panels, panel = task % panels;
        int64_t top = rows * block / blocks, height = rows * (block + 1) / blocks - top;
        linear_block(w, x + top * w->depth, out + top * w->columns, height, panel, panel + 1,
                     panel_bytes);
    }
}
