// The product for a few rows, whose weights go straight from memory to registers. A core reads
// fastest from many places at once, so it visits several panels in turn.
#pragma once

#include "outliers.h"

#define FEW_ROWS (LANES / 2)  // whose sums take half the registers
#define STREAMS 9             // panels that a thread reads side by side

// Short visits keep the memory busy, and longer ones put the sums away less often. A visit to codes
// lies within one group.
#define VISIT_DEPTH(rows)                       \
    (IS_INT4(dtype)    ? group_rows(dtype, w)   \
     : IS_CODED(dtype) ? LEAST_GROUP            \
     : (rows) < 3      ? UNIT_ROWS              \
                       : 4 * UNIT_ROWS)

// AMD's cores read fastest when they fetch far ahead into the second cache, and Intel's into the first.
INLINE void fetch_ahead(const char *from, int64_t bytes) {
    if (__builtin_cpu_is("amd")) {
        UNROLLED for (int at = 0; at < bytes; at += 64) __builtin_prefetch(from + at + 2048, 0, 2);
    } else {
        UNROLLED for (int at = 0; at < bytes; at += 64) __builtin_prefetch(from + at + 768);
    }
}

INLINE vec_ints multiply_add(int dtype, vec a, vec b, vec_ints sum) {
    return IS_WHOLE(dtype) ? add_pairs(dtype, a, b, sum) : (vec_ints)vec_fma(a, b, (vec)sum);
}

// Add the panel's rows from `k` up to `end`, which are whole units, to the sums of each row of x.
INLINE void visit(int dtype, int rows, const Matrix *w, int64_t panel, Input x, int64_t k, int64_t end,
                  vec kept[][2]) {
    const char *stored = unit_at(dtype, w, panel, k);
    const Coding *c = &w->coding;
    Grid grid = IS_CODED(dtype) ? grid_of(c, w->scales, panel, k >> c->group_bits) : (Grid){0};
    Middles middles = middles_at(dtype, w, panel, k);
    vec_ints sums[FEW_ROWS][2];
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int h = 0; h < 2; h++)
        sums[r][h] = (vec_ints)kept[r][h];
    do {
        fetch_ahead(stored, unit_bytes(dtype));
        Unit unit;
        if (!IS_CODED(dtype)) read_unit(dtype, w, &middles, stored, unit);
        else UNROLLED for (int i = 0; i < UNIT_ROWS; i++) decode_row(dtype, c, &grid, stored, i, unit[i]);
        stored += unit_bytes(dtype);
        UNROLLED for (int i = 0; i < UNIT_ROWS; i++) UNROLLED for (int r = 0; r < rows; r++) {
            vec factor = vec_splat(x.values[r * x.stride + k + i]);
            sums[r][0] = multiply_add(dtype, factor, unit[i][0], sums[r][0]);
            sums[r][1] = multiply_add(dtype, factor, unit[i][1], sums[r][1]);
        }
    } while ((IS_INT4(dtype) || VISIT_DEPTH(rows) > UNIT_ROWS) && (k += UNIT_ROWS) < end);
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int h = 0; h < 2; h++)
        kept[r][h] = (vec)sums[r][h];
}

INLINE void stream(int dtype, int rows, const Matrix *w, Input x, float *const out[], int64_t first,
                   int64_t panels, int64_t spacing) {
    vec totals[STREAMS * FEW_ROWS][2], group[STREAMS * FEW_ROWS][2];
    memset(totals, 0, panels * rows * sizeof *totals);
    if (IS_WHOLE(dtype)) memset(group, 0, panels * rows * sizeof *group);

    for (int64_t k = 0, depth = panel_rows(dtype, w); k < depth; k += VISIT_DEPTH(rows)) {
        int64_t end = MIN(k + VISIT_DEPTH(rows), depth);
        for (int64_t p = 0; p < panels; p++) {
            visit(dtype, rows, w, first + p * spacing, x, k, end,
                  (IS_WHOLE(dtype) ? group : totals) + p * rows);
            if (!IS_WHOLE(dtype) || (!IS_INT4(dtype) && end % GROUP_ROWS && end < depth)) continue;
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
    for (int64_t p = 0; p < panels; p++) {
        add_outliers(dtype, rows, w, x, 0, first + p * spacing, totals + p * rows, 1);
        for (int r = 0; r < rows; r++) write_out(w, out[r], first + p * spacing, totals[p * rows + r]);
    }
}

// The panels are cut into runs of `spacing`, which are read side by side.
INLINE void few_rows(int dtype, int rows, const Matrix *w, Input x, float *const out[],
                     int64_t first, int64_t end) {
    int64_t spacing = CEIL_DIV(end - first, STREAMS);
    for (int64_t p = first; p < first + spacing; p++)
        stream(dtype, rows, w, x, out, p, CEIL_DIV(end - p, spacing), spacing);
}
