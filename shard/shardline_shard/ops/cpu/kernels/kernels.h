// The CPU kernels, written once over the vector type that avx2.c or avx512.c defines.
//
// Activations are float32 and row-major. Every sum runs in one order, fixed by the model's shape and
// the token's position, so a token's result never depends on its step's other rows or on the number
// of threads. Nothing here allocates or fails: the caller brings all memory and checks all shapes.

#include "attention.h"
#include "linear.h"
#include "rowwise.h"

enum { LINEAR, ADD_NORM, ACTIVATE, ATTENTION, EMBED };  // as in library.py

typedef struct {
    int64_t kernel, rows;
    const void *operand;  // the kernel's own structure
    void *extra;          // its second input or its scratch, if it has one
    float *x, *out;
} Call;  // as in library.py

void run(const Call *calls, int64_t count, int64_t threads) {
    for (const Call *c = calls; c < calls + count; c++) {
        switch (c->kernel) {
        case LINEAR: linear(c->operand, c->x, c->extra, c->out, c->rows, threads); break;
        case ADD_NORM: add_norm(c->operand, c->x, c->extra, c->out, c->rows, threads); break;
        case ACTIVATE: activate(c->operand, c->x, c->out, c->rows, threads); break;
        case ATTENTION: attention(c->operand, c->extra, c->x, c->out, threads); break;
        case EMBED: embed(c->operand, (const int64_t *)c->x, c->out, c->rows, threads); break;
        }
    }
}

int panel_width(void) { return PANEL; }
int tile_rows(void) { return TILE_ROWS; }
