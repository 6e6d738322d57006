// The second of LoRA's two products, which is added to the base's outputs where they lie.
//
// It is so shallow that writing and adding a result would cost as much as computing it. And where
// modules are fused, each one's panels have zeros against the others' ranks, which are passed over.
#pragma once

#include "experts.h"

INLINE void add_tile(int dtype, int rows, const Matrix *up, int64_t entry, int64_t first, int64_t end,
                     const float *x, float *const out[]) {
    int64_t panels = CEIL_DIV(up->columns, PANEL), row_bytes = panel_row_bytes(dtype);
    for (int64_t p = first; p < end; p++) {
        const int32_t *band = up->bands + 2 * (entry * panels + p);
        const char *panel = unit_at(dtype, up, entry * panels + p, 0) + band[0] * row_bytes;
        Fetch fetch = {panel + 4 * panel_bytes(dtype, up), row_bytes};
        Tile sums;
        tile_clear(rows, 1, sums);
        tile_accumulate(dtype, rows, 1, sums, x + band[0], up->depth, &panel, band[1], fetch);
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int h = 0; h < 2; h++) {
            int64_t at = p * PANEL + h * LANES, left = up->columns - at;
            if (left > 0) vec_store_upto(out[r] + at, vec_load_upto(out[r] + at, left) + sums[r][0][h], left);
        }
    }
}

// out[c] += values[c] times the entry that `chosen[c]` names, if any. `scratch` is as for a stack.
static void add_grouped(Worker *t, const Matrix *up, const float *values, const int32_t *chosen,
                        float *scratch, float *out, int64_t choices) {
    int64_t panels = CEIL_DIV(up->columns, PANEL), cuts = MIN(panels, 2 * t->threads);
    int32_t *next = (int32_t *)scratch, *order = next + up->entries;
    Block *blocks = (Block *)(order + choices);
    EACH_TASK(t, only, 1) sort_choices(chosen, choices, up->entries, next, order, blocks);
    EACH_TASK(t, cut, cuts) {
        int64_t first = panels * cut / cuts, end = panels * (cut + 1) / cuts;
        float x[TILE_ROWS * up->depth], *places[TILE_ROWS];
        for (const Block *b = blocks; b->rows; b++) {
            for (int64_t top = 0; top < b->rows; top += TILE_ROWS) {
                int64_t rows = MIN(TILE_ROWS, b->rows - top);
                for (int64_t r = 0; r < rows; r++) {
                    int64_t c = order[b->top + top + r];
                    memcpy(x + r * up->depth, values + c * up->depth, up->depth * sizeof *x);
                    places[r] = out + c * up->columns;
                }
                SPECIALISE(add_tile, up->dtype, rows, up, b->entry, first, end, x, places);
            }
        }
    }
}
