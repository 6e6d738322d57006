// Rope, the KV write and paged attention.
//
// A KV block holds PANEL tokens of one head, laid out so that both products read panels:
//     keys    [head_dim][PANEL tokens]
//     values  [ceil(head_dim / PANEL)][PANEL tokens][PANEL]
#pragma once

#include <omp.h>

#include "panel.h"
#include "rowwise.h"
#include "step.h"

typedef struct {
    char *keys, *values;  // [kv_heads][num_blocks] blocks
    Norm query_norm, key_norm;  // unused if their weights are NULL
    int64_t dtype, num_blocks, heads, kv_heads, head_dim;
    int64_t table, rope, window, growth_period;  // a negative rope is none
    float scale, soft_cap, growth;               // a cap of 0 is none
} Cache;  // as in library.py

INLINE char *key_block(const Cache *c, int dtype, int64_t head, int64_t block) {
    return c->keys + (head * c->num_blocks + block) * c->head_dim * panel_row_bytes(dtype);
}

INLINE char *value_panel(const Cache *c, int dtype, int64_t head, int64_t block, int64_t panel) {
    int64_t index = (head * c->num_blocks + block) * CEIL_DIV(c->head_dim, PANEL) + panel;
    return c->values + index * PANEL * panel_row_bytes(dtype);
}

INLINE int64_t qkv_width(const Cache *c) { return (c->heads + 2 * c->kv_heads) * c->head_dim; }

// Entries that lie wholly before the piece's window may be anything.
INLINE const int32_t *block_table(const Cache *c, const Step *step, Piece piece) {
    return step->blocks + c->table * step->table_length + piece.table;
}

static void prepare_head(float *restrict head, const Norm *norm, const float *rotation,
                         int64_t pairs) {
    if (norm->weight) normalise(norm, head, head);
    for (int64_t i = 0; i < pairs; i++) {
        float low = head[i], high = head[pairs + i], cos = rotation[i], sin = rotation[pairs + i];
        head[i] = low * cos - high * sin;
        head[pairs + i] = high * cos + low * sin;
    }
}

// Normalise and rotate one KV head's queries and keys in place, and store its keys and values.
static void write_piece(const Cache *c, const Step *step, Piece piece, int64_t head, float *qkv) {
    int64_t dim = c->head_dim, group = c->heads / c->kv_heads;
    int dtype = c->dtype;
    for (int64_t t = 0; t < piece.tokens; t++) {
        int64_t position = piece.position + t, slot = position % PANEL;
        int64_t block = block_table(c, step, piece)[position / PANEL];
        float *row = qkv + (piece.row + t) * qkv_width(c);
        float *key = row + (c->heads + head) * dim, *value = key + c->kv_heads * dim;
        int64_t pairs = c->rope < 0 ? 0 : step->rotated_pairs;
        int64_t index = c->rope * step->tokens + piece.row + t;
        const float *rotation = pairs ? step->rotations + index * 2 * pairs : NULL;
        for (int64_t q = 0; q < group; q++)
            prepare_head(row + (head * group + q) * dim, &c->query_norm, rotation, pairs);
        prepare_head(key, &c->key_norm, rotation, pairs);

        // A value's fault moves to its key, as in plain.storable.
        int faults = 0;
        float largest = dtype == FLOAT16 ? 65504 : 3e38f;
        for (int64_t d = 0; d < dim; d++) faults += !(fabsf(value[d]) <= largest);
        if (faults) key[0] = NAN, memset(value, 0, dim * sizeof(float));

        char *keys = key_block(c, dtype, head, block);
        char *values = value_panel(c, dtype, head, block, 0);
        for (uint64_t d = 0; d < (uint64_t)dim; d++) {
            panel_store(dtype, keys + d * panel_row_bytes(dtype), slot, key[d]);
            panel_store(dtype, values + (d / PANEL * PANEL + slot) * panel_row_bytes(dtype),
                        d % PANEL, value[d]);
        }
    }
}

// Turn the scores from `oldest` up to `length` into unnormalised weights, and the rest of the first
// `padded` into zeros. Returns their sum.
static float exponentiate(float *scores, int64_t oldest, int64_t length, int64_t padded, float cap) {
    if (cap)
        for (int64_t i = 0; i < padded; i += LANES)
            vec_store(scores + i, vec_tanh(vec_load(scores + i) / cap) * cap);
    for (int64_t i = 0; i < oldest; i++) scores[i] = -INFINITY;
    for (int64_t i = length; i < padded; i++) scores[i] = -INFINITY;
    vec peaks = vec_splat(-INFINITY), sum = vec_splat(0);
    for (int64_t i = 0; i < padded; i += PANEL)
        peaks = vec_max(peaks, vec_max(vec_load(scores + i), vec_load(scores + i + LANES)));
    float peak = vec_largest(peaks);
    for (int64_t i = 0; i < padded; i += LANES) {
        vec weights = vec_exp(vec_load(scores + i) - peak);
        vec_store(scores + i, weights);
        sum += weights;
    }
    return vec_sum(sum);
}

// Up to TILE_ROWS queries that read the same KV head of the same sequence.
typedef struct {
    const float *queries;  // [rows][head_dim], scaled
    float *out[TILE_ROWS];
    int64_t lengths[TILE_ROWS];  // each one's position plus one, never decreasing
    const int32_t *blocks;
    int64_t head;
} Queries;

INLINE void attend_tile(int dtype, int rows, const Cache *c, const Queries *q, float *scores,
                        int64_t stride) {
    int64_t dim = c->head_dim, length = q->lengths[rows - 1], blocks = CEIL_DIV(length, PANEL);
    int64_t first = q->lengths[0] > c->window ? (q->lengths[0] - c->window) / PANEL : 0;
    Tile sums;

    for (int64_t b = first; b < blocks; b++) {
        const char *keys = key_block(c, dtype, q->head, q->blocks[b]);
        const char *next = key_block(c, dtype, q->head, q->blocks[MIN(b + 2, blocks - 1)]);
        tile_clear(rows, 1, sums);
        tile_accumulate(dtype, rows, 1, sums, q->queries, dim, &keys, dim,
                        (Fetch){next, panel_row_bytes(dtype)});
        UNROLLED for (int r = 0; r < rows; r++) {
            vec_store(scores + r * stride + b * PANEL, sums[r][0][0]);
            vec_store(scores + r * stride + b * PANEL + LANES, sums[r][0][1]);
        }
    }

    float totals[TILE_ROWS];
    for (int r = 0; r < rows; r++) {
        int64_t skipped = first * PANEL, end = q->lengths[r] - skipped;
        totals[r] = exponentiate(scores + r * stride + skipped, end - c->window, end,
                                 blocks * PANEL - skipped, c->soft_cap);
    }

    for (int64_t d = 0; d < dim; d += PANEL) {
        tile_clear(rows, 1, sums);
        // Slots past `length` are never read: they hold whatever the block's last owner left.
        for (int64_t b = first; b < blocks; b++) {
            const char *values = value_panel(c, dtype, q->head, q->blocks[b], d / PANEL);
            int64_t later = q->blocks[MIN(b + 4, blocks - 1)];
            const char *next = value_panel(c, dtype, q->head, later, d / PANEL);
            tile_accumulate(dtype, rows, 1, sums, scores + b * PANEL, stride, &values,
                            MIN(PANEL, length - b * PANEL), (Fetch){next, panel_row_bytes(dtype)});
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            vec_store_upto(q->out[r] + d, sums[r][0][0] / totals[r], dim - d);
            vec_store_upto(q->out[r] + d + LANES, sums[r][0][1] / totals[r], dim - d - LANES);
        }
    }
}

static void attend_piece(const Cache *c, const Step *step, Piece piece, int64_t head,
                         const float *qkv, float *out, float *scores) {
    int64_t dim = c->head_dim, group = c->heads / c->kv_heads, count = piece.tokens * group;
    float scaled[TILE_ROWS * dim];
    Queries q = {.queries = scaled, .blocks = block_table(c, step, piece), .head = head};
    for (int64_t first = 0; first < count; first += TILE_ROWS) {
        int64_t rows = MIN(TILE_ROWS, count - first);
        for (int64_t r = 0; r < rows; r++) {
            int64_t token = (first + r) / group, column = (head * group + (first + r) % group) * dim;
            const float *query = qkv + (piece.row + token) * qkv_width(c) + column;
            float scale = c->scale;
            if (c->growth) scale *= 1 + c->growth * log1pf((piece.position + token) / c->growth_period);
            for (int64_t d = 0; d < dim; d++) scaled[r * dim + d] = query[d] * scale;
            q.out[r] = out + (piece.row + token) * c->heads * dim + column;
            q.lengths[r] = piece.position + token + 1;
        }
        SPECIALISE(attend_tile, c->dtype, rows, c, &q, scores, step->score_stride);
    }
}

// qkv is [tokens][heads + 2 kv_heads][head_dim] and is overwritten; out is [tokens][heads][head_dim].
static void attention(const Cache *c, const Step *step, float *qkv, float *out, int64_t threads) {
    int64_t pieces = step->num_pieces, tasks = pieces * c->kv_heads;
#pragma omp parallel num_threads(threads)
    {
        // Every write comes first: a sequence may read a prefix that another computes in this step.
#pragma omp for schedule(static)
        for (int64_t task = 0; task < tasks; task++)
            write_piece(c, step, step->pieces[task % pieces], task / pieces, qkv);

        float *scores = step->scores + omp_get_thread_num() * TILE_ROWS * step->score_stride;
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < tasks; task++)
            attend_piece(c, step, step->pieces[task % pieces], task / pieces, qkv, out, scores);
    }
}
