// The product for a few rows, whose weights go straight from memory to registers. A core reads
// fastest from many places at once, so it visits several panels in turn.
#pragma once

#include "outliers.h"

// FEW_ROWS are those whose sums take half the registers.
#define MOST_STREAMS 9
#define STREAMS (FETCHES_FAR ? 3 : MOST_STREAMS)  // panels that a thread reads side by side

// Short visits keep many streams busy, and longer ones put the sums away less often. A visit to codes
// lies within one group.
#define VISIT_DEPTH(rows) (IS_CODED(dtype) ? LEAST_GROUP : (rows) < 3 && !is_far ? UNIT_ROWS : 4 * UNIT_ROWS)

INLINE void fetch_ahead(int is_far, const char *from, int64_t bytes) {
    if (is_far) {
        UNROLLED for (int at = 0; at < bytes; at += 64) __builtin_prefetch(from + at + 1024, 0, 2);
    } else {
        UNROLLED for (int at = 0; at < bytes; at += 64) __builtin_prefetch(from + at + 768);
    }
}

INLINE vec_ints multiply_add(int dtype, vec a, vec b, vec_ints sum) {
    return IS_WHOLE(dtype) ? add_pairs(dtype, a, b, sum) : (vec_ints)vec_fma(a, b, (vec)sum);
}

// Add the panel's rows from `k` up to `end`, which are whole units, to the sums of each row of x.
INLINE void visit(int dtype, int rows, const Matrix *w, int64_t panel, Input x, int64_t k, int64_t end,
                  int is_far, vec kept[][2]) {
    const char *stored = unit_at(dtype, w, panel, k);
    const Coding *c = &w->coding;
    Grid grid = IS_CODED(dtype) ? grid_of(c, w->scales, panel, k >> c->group_bits) : (Grid){0};
    vec_ints sums[FEW_ROWS][2];
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int h = 0; h < 2; h++)
        sums[r][h] = (vec_ints)kept[r][h];
    do {
        fetch_ahead(is_far, stored, unit_bytes(dtype));
        Unit unit;
        if (!IS_CODED(dtype)) read_unit(dtype, w, NULL, stored, unit);
        else UNROLLED for (int i = 0; i < UNIT_ROWS; i++) decode_row(dtype, c, &grid, stored, i, unit[i]);
        stored += unit_bytes(dtype);
        UNROLLED for (int i = 0; i < UNIT_ROWS; i++) UNROLLED for (int r = 0; r < rows; r++) {
            vec factor = vec_splat(x.values[r * x.stride + k + i]);
            sums[r][0] = multiply_add(dtype, factor, unit[i][0], sums[r][0]);
            sums[r][1] = multiply_add(dtype, factor, unit[i][1], sums[r][1]);
        }
    } while ((k += UNIT_ROWS) < end);
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int h = 0; h < 2; h++)
        kept[r][h] = (vec)sums[r][h];
}

INLINE void stream(int dtype, int rows, const Matrix *w, Input x, int64_t first, int64_t panels,
                   int64_t spacing, vec totals[][2]) {
    int is_far = FETCHES_FAR;
    vec group[MOST_STREAMS * FEW_ROWS][2];
    if (IS_WHOLE(dtype)) memset(group, 0, panels * rows * sizeof *group);
    for (int64_t k = 0, depth = panel_rows(dtype, w); k < depth; k += VISIT_DEPTH(rows)) {
        int64_t end = MIN(k + VISIT_DEPTH(rows), depth);
        for (int64_t p = 0; p < panels; p++) {
            visit(dtype, rows, w, first + p * spacing, x, k, end, is_far,
                  (IS_WHOLE(dtype) ? group : totals) + p * rows);
            if (!IS_WHOLE(dtype) || (end % GROUP_ROWS && end < depth)) continue;
            vec scales[2];
            read_scales(dtype, w, first + p * spacing, k, scales);
            for (int64_t r = 0, own = p * rows; r < rows; r++, own++) {
                float x_scale = x.scales[r * x.stride + k / GROUP_ROWS];
                UNROLLED for (int h = 0; h < 2; h++) {
                    totals[own][h] =
                        add_group(totals[own][h], (vec_ints)group[own][h], x_scale, scales[h]);
                    group[own][h] = vec_splat(0);
                }
            }
        }
    }
}

// Here arithmetic is the bound as much as memory is, so a visit is a whole group. Unless the nibbles
// have a table they are multiplied as they are, and their middle, times the sum of x, is taken off.
INLINE void stream_nibbles(int dtype, int rows, int has_table, const Matrix *w, Input x, const int32_t *x_sums,
                           int64_t first, int64_t panels, int64_t spacing, vec totals[][2]) {
    const Coding *c = &w->coding;
    int64_t step = group_rows(dtype, w), depth = panel_rows(dtype, w), apart = spacing * panel_bytes(dtype, w);
    const char *start = unit_at(dtype, w, first, 0);
    int is_far = FETCHES_FAR, is_bare = c->scale_type == BFLOAT16 && !c->zeros && !c->gains && !has_table;
    for (int64_t k = 0; k < depth; k += step, x_sums += rows) {
        int64_t end = MIN(k + step, depth), group = 2 * k >> c->group_bits;
        const char *stored = start + k * PANEL, *bare = w->scales + (first * c->num_groups + group) * 2 * PANEL;
        for (int64_t p = 0; p < panels; p++, stored += apart, bare += spacing * c->num_groups * 2 * PANEL) {
            vec_ints sums[FEW_ROWS][2];
            vec scales[2];
            if (is_bare) {
                UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = (vec_ints){0} - 8 * x_sums[r];
            } else {
                Middles middles = middles_at(dtype, w, first + p * spacing, k);
                UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int h = 0; h < 2; h++)
                    sums[r][h] = has_table ? (vec_ints){0} : ((vec_ints)middles.of[h] >> 16) * -x_sums[r];
            }
            const char *unit = stored;
            for (int64_t at = k; at < end; at += UNIT_ROWS, unit += unit_bytes(dtype)) {
                fetch_ahead(is_far, unit, unit_bytes(dtype));
                UNROLLED for (int i = 0; i < UNIT_ROWS; i++) {
                    vec halves[2];
                    widen_nibbles(c, has_table, &(Middles){0}, unit, i, halves);
                    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int h = 0; h < 2; h++)
                        sums[r][h] = add_pairs(dtype, vec_splat(x.values[r * x.stride + at + i]), halves[h], sums[r][h]);
                }
            }
            if (is_bare) __builtin_prefetch(bare + 256), panel_load(BFLOAT16, bare, scales);
            else read_scales(dtype, w, first + p * spacing, k, scales);
            UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int h = 0; h < 2; h++)
                totals[p * rows + r][h] = add_group(totals[p * rows + r][h], sums[r][h],
                                                    x.scales[r * x.stride + (uint64_t)k / GROUP_ROWS], scales[h]);
        }
    }
}

// sums[group][row], of whole numbers, for groups of `step` pairs.
static void sum_groups(Input x, int64_t rows, int64_t groups, int64_t step, int32_t *sums) {
    for (int64_t i = 0; i < groups * rows; i++) {
        int16_t wholes[GROUP];
        memcpy(wholes, x.values + i % rows * x.stride + i / rows * step, step * sizeof *x.values);
        sums[i] = 0;
        for (int64_t k = 0; k < 2 * step; k++) sums[i] += wholes[k];
    }
}

// The panels are cut into runs of `spacing`, which are read side by side.
INLINE void few_rows(int dtype, int rows, const Matrix *w, Input x, float *const out[],
                     int64_t first, int64_t end) {
    int64_t spacing = CEIL_DIV(end - first, STREAMS), step = group_rows(dtype, w);
    int64_t groups = IS_INT4(dtype) ? CEIL_DIV(panel_rows(dtype, w), step) : 0;
    int32_t x_sums[groups * rows + 1];
    if (IS_INT4(dtype)) sum_groups(x, rows, groups, step, x_sums);
    for (int64_t top = first; top < first + spacing; top++) {
        int64_t panels = CEIL_DIV(end - top, spacing);
        vec totals[MOST_STREAMS * FEW_ROWS][2];
        memset(totals, 0, panels * rows * sizeof *totals);
        if (!IS_INT4(dtype)) stream(dtype, rows, w, x, top, panels, spacing, totals);
        else if (w->coding.middle) stream_nibbles(dtype, rows, 0, w, x, x_sums, top, panels, spacing, totals);
        else stream_nibbles(dtype, rows, 1, w, x, x_sums, top, panels, spacing, totals);
        for (int64_t p = 0; p < panels; p++) {
            add_outliers(dtype, rows, w, x, 0, top + p * spacing, totals + p * rows, 1);
            for (int r = 0; r < rows; r++) write_out(w, out[r], top + p * spacing, totals[p * rows + r]);
        }
    }
}
