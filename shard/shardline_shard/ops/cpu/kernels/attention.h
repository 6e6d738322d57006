// Rope, the KV write and paged attention.
//
// A KV block holds PANEL tokens of one head, laid out so that both products read panels:
//     keys    [head_dim][PANEL tokens]
//     values  [ceil(head_dim / PANEL)][PANEL tokens][PANEL]
// A latent block has only the keys, whose first rows are the values too.
#pragma once

#include <omp.h>

#include "panel.h"
#include "rowwise.h"
#include "step.h"

typedef struct {
    char *keys, *values;  // [kv_heads][num_blocks] blocks
    const float *sinks;   // for each query head, or NULL
    Norm query_norm, key_norm, value_norm;  // unused if their weights are NULL
    int64_t dtype, num_blocks, heads, kv_heads, head_dim, latent;
    int64_t all_heads;  // in a row of qkv: the queries, and then any keys and values
    int64_t table, rope, pairs, adjacent, window, growth_period;  // a negative rope is none
    float scale, soft_cap, growth;                                 // a cap of 0 is none
} Cache;  // as in library.py

INLINE char *key_block(const Cache *c, int dtype, int64_t head, int64_t block) {
    return c->keys + (head * c->num_blocks + block) * c->head_dim * panel_row_bytes(dtype);
}

INLINE char *value_panel(const Cache *c, int dtype, int64_t head, int64_t block, int64_t panel) {
    int64_t index = (head * c->num_blocks + block) * CEIL_DIV(c->head_dim, PANEL) + panel;
    return c->values + index * PANEL * panel_row_bytes(dtype);
}

INLINE int64_t value_dim(const Cache *c) { return c->latent ? c->latent : c->head_dim; }
INLINE int64_t qkv_width(const Cache *c) { return c->all_heads * c->head_dim; }

// Entries that lie wholly before the piece's window may be anything.
INLINE const int32_t *block_table(const Cache *c, const Step *step, Piece piece) {
    return step->blocks + c->table * step->table_length + piece.table;
}

// `cosines` is NULL for no rope, and the sines come `stride` after them.
static void prepare_head(const Cache *c, float *restrict head, const Norm *norm, const float *cosines,
                         int64_t stride) {
    if (norm->weight) normalise(norm, head, head);
    int64_t pairs = cosines ? MIN(c->pairs, stride) : 0;
    head += c->latent;
#define ROTATE(first, second)                                                            \
    for (int64_t i = 0; i < pairs; i++) {                                                \
        float low = first, high = second, cos = cosines[i], sin = cosines[stride + i];   \
        first = low * cos - high * sin, second = high * cos + low * sin;                 \
    }
    if (c->adjacent) ROTATE(head[2 * i], head[2 * i + 1])
    else ROTATE(head[i], head[pairs + i])
}

// Normalise and rotate one KV head's queries and keys in place, and store its keys and values.
static void write_piece(const Cache *c, const Step *step, Piece piece, int64_t head, float *qkv) {
    int64_t dim = c->head_dim, group = c->heads / c->kv_heads;
    int dtype = c->dtype;
    for (int64_t t = 0; t < piece.tokens; t++) {
        int64_t position = piece.position + t, slot = position % PANEL;
        int64_t block = block_table(c, step, piece)[position / PANEL];
        float *row = qkv + (piece.row + t) * qkv_width(c);
        int64_t stride = step->rotated_pairs, index = c->rope * step->tokens + piece.row + t;
        const float *cosines = c->rope < 0 ? NULL : step->rotations + index * 2 * stride;
        for (int64_t q = 0; q < group; q++)
            prepare_head(c, row + (head * group + q) * dim, &c->query_norm, cosines, stride);
        if (c->all_heads == c->heads) continue;
        float *key = row + (c->heads + head) * dim, *value = c->latent ? key : key + c->kv_heads * dim;
        prepare_head(c, key, &c->key_norm, cosines, stride);
        if (c->value_norm.weight) normalise(&c->value_norm, value, value);

        // A value's fault moves to its key, as in plain_attention.storable.
        int faults = 0;
        float largest = dtype == FLOAT16 ? 65504 : 3e38f;
        for (int64_t d = 0; d < value_dim(c); d++) faults += !(fabsf(value[d]) <= largest);
        if (faults) key[dim - 1] = NAN, memset(value, 0, value_dim(c) * sizeof(float));

        char *keys = key_block(c, dtype, head, block);
        for (int64_t d = 0; d < dim; d++) panel_store(dtype, keys + d * panel_row_bytes(dtype), slot, key[d]);
        if (c->latent) continue;
        char *values = value_panel(c, dtype, head, block, 0);
        for (uint64_t d = 0; d < (uint64_t)dim; d++)
            panel_store(dtype, values + (d / PANEL * PANEL + slot) * panel_row_bytes(dtype), d % PANEL, value[d]);
    }
}

// Turn the scores from `oldest` up to `length` into unnormalised weights, and the rest of the first
// `padded` into zeros. Returns their sum, with the weight of any sink.
static float exponentiate(float *scores, int64_t oldest, int64_t length, int64_t padded, float cap,
                          const float *sink) {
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
    return vec_sum(sum) + (sink ? expf(*sink - peak) : 0);
}

// Up to TILE_ROWS queries that read the same KV head of the same sequence.
typedef struct {
    const float *queries;  // [rows][head_dim], scaled
    float *out[TILE_ROWS];
    const float *sinks[TILE_ROWS];
    int64_t lengths[TILE_ROWS];  // each one's position plus one, never decreasing
    const int32_t *blocks;
    int64_t head;
} Queries;

#define LATENT_ROWS 32  // of a block, whose sums stay in the first cache while all blocks pass

// A lane sums the tokens that fall in it, and the lanes are added last.
static void mix_latents(const Cache *c, const Queries *q, int rows, const float *weights, int64_t stride,
                        const float *totals) {
    int64_t length = q->lengths[rows - 1], row_bytes = panel_row_bytes(c->dtype);
    vec_ints lanes = {0};
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    for (int64_t top = 0; top < c->latent; top += LATENT_ROWS) {
        int64_t count = MIN(LATENT_ROWS, c->latent - top);
        vec sums[LATENT_ROWS][TILE_ROWS] = {0};
        for (int64_t at = 0; at < length; at += PANEL) {
            const char *stored = key_block(c, c->dtype, q->head, q->blocks[at / PANEL]) + top * row_bytes;
            for (int64_t d = 0; d < count; d++) {
                vec halves[2];
                panel_load(c->dtype, stored + d * row_bytes, halves);
                UNROLLED for (int h = 0; h < 2; h++)  // past `length` lies what the last owner left
                    halves[h] = (vec)((vec_ints)halves[h] & (lanes < (int32_t)(length - at - h * LANES)));
                for (int r = 0; r < rows; r++) {
                    const float *own = weights + r * stride + at;
                    vec sum = vec_fma(vec_load(own), halves[0], sums[d][r]);
                    sums[d][r] = vec_fma(vec_load(own + LANES), halves[1], sum);
                }
            }
        }
        for (int r = 0; r < rows; r++)
            for (int64_t d = 0; d < count; d++) q->out[r][top + d] = vec_sum(sums[d][r]) / totals[r];
    }
}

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
                                 blocks * PANEL - skipped, c->soft_cap, q->sinks[r]);
    }
    if (c->latent) return mix_latents(c, q, rows, scores, stride, totals);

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
            int64_t token = (first + r) / group, own = head * group + (first + r) % group;
            const float *query = qkv + (piece.row + token) * qkv_width(c) + own * dim;
            float scale = c->scale;
            if (c->growth) scale *= 1 + c->growth * log1pf((piece.position + token) / c->growth_period);
            for (int64_t d = 0; d < dim; d++) scaled[r * dim + d] = query[d] * scale;
            q.out[r] = out + ((piece.row + token) * c->heads + own) * value_dim(c);
            q.sinks[r] = c->sinks ? c->sinks + own : NULL;
            q.lengths[r] = piece.position + token + 1;
        }
        SPECIALISE(attend_tile, c->dtype, rows, c, &q, scores, step->score_stride);
    }
}

// qkv is [tokens][all_heads][head_dim] and is overwritten; out is [tokens][heads][value_dim].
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
