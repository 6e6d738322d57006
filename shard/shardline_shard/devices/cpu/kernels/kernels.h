// The CPU kernels, written once over the vector type that avx2.c or avx512.c defines.
//
// Activations are float32 and row-major. Every sum runs in one order, fixed by the model's shape and
// the token's position, so a token's result never depends on its step's other rows or on the number
// of threads. Nothing here allocates or fails: the caller brings all memory and checks all shapes.

#include "attention.h"
#include "linear.h"
#include "rowwise.h"

int panel_width(void) { return PANEL; }
int tile_rows(void) { return TILE_ROWS; }
