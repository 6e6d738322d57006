// The product for a few rows, which is bound by memory. A core reads fastest from many places at
// once, so it takes several panels side by side. Weights go straight to registers, and sums wait in
// the cache.
#pragma once

#include <omp.h>

#include "integers.h"

#define FEW_ROWS 5
#define STREAMS 9         // panels that a thread reads at once
#define STREAM_AHEAD 768  // bytes

// One unit of each panel, of which `count` rows are not padding, against every row of x.
INLINE void stream_units(int dtype, int64_t rows, int64_t panels, Reader readers[], Input x,
                         int64_t k, int count, vec (*sums)[2]) {
    for (int64_t p = 0; p < panels; p++) {
        UNROLLED for (int at = 0; at < unit_bytes(dtype); at += 64)
            __builtin_prefetch(unit_at(dtype, readers + p, k) + at + STREAM_AHEAD);
        Unit unit;
        read_unit(dtype, readers + p, k, unit);
        for (int64_t r = 0; r < rows; r++, sums++) {
            vec low = (*sums)[0], high = (*sums)[1];
            UNROLLED for (int i = 0; i < UNIT_ROWS; i++) {
                if (i >= count) break;
                vec factor = vec_splat(x.values[r * x.stride + k + i]);
                low = multiply_add(dtype, factor, unit[i][0], low);
                high = multiply_add(dtype, factor, unit[i][1], high);
            }
            (*sums)[0] = low, (*sums)[1] = high;
        }
    }
}

INLINE void stream(int dtype, int64_t rows, const Matrix *w, Input x, float *out, int64_t first,
                   int64_t panels, int64_t spacing) {
    Reader readers[STREAMS];
    vec totals[STREAMS * FEW_ROWS][2], group[STREAMS * FEW_ROWS][2];
    vec(*sums)[2] = dtype >= INT8 ? group : totals;
    for (int64_t p = 0; p < panels; p++) readers[p] = open_panel(dtype, w, first + p * spacing);
    memset(totals, 0, panels * rows * sizeof *totals);
    if (dtype >= INT8) memset(group, 0, panels * rows * sizeof *group);

    for (int64_t k = 0, depth = panel_rows(dtype, w); k < depth; k += UNIT_ROWS) {
        if (k + UNIT_ROWS <= depth) stream_units(dtype, rows, panels, readers, x, k, UNIT_ROWS, sums);
        else stream_units(dtype, rows, panels, readers, x, k, depth - k, sums);
        if (dtype < INT8 || ((k + UNIT_ROWS) % GROUP_ROWS && k + UNIT_ROWS < depth)) continue;
        for (int64_t p = 0, i = 0; p < panels; p++)
            for (int64_t r = 0; r < rows; r++, i++)
                add_group(totals[i], group[i], x.scales + r * x.stride, readers + p, k / GROUP_ROWS);
    }
    for (int64_t p = 0; p < panels; p++)
        for (int64_t r = 0; r < rows; r++)
            write_out(w, out + r * w->columns, first + p * spacing, totals[p * rows + r]);
}

// A thread's share is cut into runs of `spacing` panels, which it reads side by side.
INLINE void few_rows(int dtype, const Matrix *w, Input x, float *out, int64_t rows) {
    int64_t panels = CEIL_DIV(w->columns, PANEL), own = omp_get_thread_num();
    int64_t first = panels * own / omp_get_num_threads();
    int64_t end = panels * (own + 1) / omp_get_num_threads();
    int64_t spacing = CEIL_DIV(end - first, STREAMS);
    for (int64_t p = first; p < first + spacing; p++) {
        if (rows == 1) stream(dtype, 1, w, x, out, p, CEIL_DIV(end - p, spacing), spacing);
        else stream(dtype, rows, w, x, out, p, CEIL_DIV(end - p, spacing), spacing);
    }
}
