// Where a step's tokens read and write their state. Its structures are as in steps.py.
#pragma once

#include <stdint.h>

// One sequence's tokens. See base/plan.py.
typedef struct {
    int32_t row, tokens, position;
    int32_t source, target;  // its slots
    int32_t undrafted;       // the tokens that reach the target
} Span;

// A few consecutive tokens of a span: at most TILE_ROWS.
typedef struct {
    int32_t row, tokens, position;
    int32_t table;  // where the sequence's blocks begin, in each row of `Step.blocks`
} Piece;

typedef struct {
    const Span *spans;
    const Piece *pieces;
    const int32_t *blocks;   // [tables][table_length]
    const float *rotations;  // [ropes][tokens][cosine and sine][rotated_pairs], or NULL
    int64_t num_spans, num_pieces, table_length, tokens, rotated_pairs, longest;
} Step;
