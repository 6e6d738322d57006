// The CPU kernels, written once over the vector type that avx2.c or avx512.c defines.
//
// Activations are float32 and row-major. Every sum runs in one order, fixed by the model's shape and
// the token's position, so a token's result never depends on its step's other rows or on the number
// of threads. Nothing here allocates or fails: the caller brings all memory and checks all shapes.

#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "lora.h"
#include "recurrent.h"
#include "rowwise.h"

enum {
    EMBED, LINEAR, ADD, ADD_NORM, ACTIVATE, GATE, ATTENTION,
    ROUTE, GROUPED_LINEAR, WEIGHTED_SUM, CONVOLVE, DELTA_RULE,
    LINEAR_BY_HEAD, AFFINE, COLUMNS, JOIN, MEAN_SQUARES, WIDE_NORM, ADD_GROUPED,
};  // as in library.py

typedef struct {
    int64_t kernel, rows, width;  // of `out`
    int64_t count, option;        // `run` shows what each kernel takes them for
    const void *operand;          // the kernel's own structure
    void *x, *y, *scratch, *out;
} Call;  // as in library.py

void run(const Call *calls, int64_t count, const Step *step, int64_t threads) {
    for (const Call *c = calls; c < calls + count; c++) {
        int64_t rows = c->rows, width = c->width;
        const void *own = c->operand;
        void *x = c->x, *y = c->y, *out = c->out;
        switch (c->kernel) {
        case EMBED: embed(own, x, out, rows, threads); break;
        case LINEAR: linear(own, x, c->scratch, out, rows, threads); break;
        case ADD: add(x, y, out, rows * width, threads); break;
        case ADD_NORM: add_norm(own, x, y, out, rows * c->count, threads); break;
        case ACTIVATE: activate(c->option, c->count, x, out, rows, width, threads); break;
        case GATE: gate(c->option, c->count, x, y, out, rows, width, threads); break;
        case ATTENTION: attention(own, step, x, out, threads); break;
        case ROUTE: route(own, x, y, out, rows, width, threads); break;
        case GROUPED_LINEAR: grouped_linear(own, c->count, x, y, c->scratch, out, rows, threads); break;
        case ADD_GROUPED: add_grouped(own, x, y, c->scratch, out, rows, threads); break;
        case WEIGHTED_SUM: weighted_sum(c->count, x, y, out, rows, width, threads); break;
        case CONVOLVE: convolve(own, step, x, out, threads); break;
        case DELTA_RULE: delta_rule(own, step, x, y, c->scratch, out, threads); break;
        case LINEAR_BY_HEAD: grouped_linear(own, 1, x, NULL, c->scratch, out, rows * c->count, threads); break;
        case AFFINE: affine(((const float **)own)[0], ((const float **)own)[1], x, out, rows, width); break;
        case COLUMNS: copy_rows((float *)x + c->option, c->count, out, width, rows, width); break;
        case JOIN: join(x, c->option, y, out, rows * c->count, width / c->count); break;
        case MEAN_SQUARES: mean_squares(own, x, out, rows); break;
        case WIDE_NORM: wide_norm(own, x, y, out, rows); break;
        }
    }
}

int panel_width(void) { return PANEL; }
int tile_rows(void) { return TILE_ROWS; }
