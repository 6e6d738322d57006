// Rope, the KV write and paged attention.
//
// A KV block holds PANEL tokens of one head, laid out so that both products read panels:
//     keys    [head_dim][PANEL tokens]
//     values  [ceil(head_dim / PANEL)][PANEL tokens][PANEL]
// A latent block has only the keys, whose first rows are the values too.
//
// A context is cut into parts at fixed positions. Each has a softmax of its own, and they are merged
// in order. So one thread can take them in turn, or many at once, and get the same bits.
#pragma once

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

#define PART 256  // positions
#define PART_BLOCKS (PART / PANEL)

// What some positions give one query: the largest score, the sum of the weights, and the values times
// those. In memory, the values follow the two numbers.
typedef struct {
    float peak, total, values[];
} Mix;

INLINE int64_t mix_floats(const Cache *c) { return 2 + value_dim(c); }
INLINE Mix *mix_at(const Cache *c, float *mixes, int64_t row) { return (Mix *)(mixes + row * mix_floats(c)); }

// Turn a part's scores from `oldest` up to `length` into weights, and the rest of the first `padded`
// into zeros. If it sees none, their total is 0.
static void exponentiate(float *scores, int64_t oldest, int64_t length, int64_t padded, float cap, Mix *mix) {
    if (cap)
        for (int64_t i = 0; i < padded; i += LANES)
            vec_store(scores + i, vec_tanh(vec_load(scores + i) / cap) * cap);
    for (int64_t i = 0; i < MIN(oldest, padded); i++) scores[i] = -INFINITY;
    for (int64_t i = MAX(length, 0); i < padded; i++) scores[i] = -INFINITY;
    vec peaks = vec_splat(-3e38f), sum = vec_splat(0);
    for (int64_t i = 0; i < padded; i += PANEL)
        peaks = vec_max(peaks, vec_max(vec_load(scores + i), vec_load(scores + i + LANES)));
    mix->peak = vec_largest(peaks);
    for (int64_t i = 0; i < padded; i += LANES) {
        vec weights = vec_exp(vec_load(scores + i) - mix->peak);
        vec_store(scores + i, weights);
        sum += weights;
    }
    mix->total = vec_sum(sum);
}

// Up to TILE_ROWS queries that read the same KV head of the same sequence.
typedef struct {
    float *queries;  // [rows][head_dim], scaled
    float *out[TILE_ROWS];
    const float *sinks[TILE_ROWS];
    int64_t lengths[TILE_ROWS];  // each one's position plus one, never decreasing
    const int32_t *blocks;
    int64_t head, rows, first, end;  // the last two are the blocks that any of them sees
} Queries;

#define LATENT_ROWS 32  // of a block, whose sums stay in the first cache while a part's blocks pass

// A lane sums the tokens that fall in it, and the lanes are added last.
static void mix_latents(const Cache *c, const Queries *q, int64_t first, int64_t end, const float *weights,
                        float *mixes) {
    int64_t length = q->lengths[q->rows - 1], row_bytes = panel_row_bytes(c->dtype);
    vec_ints lanes = {0};
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    for (int64_t top = 0; top < c->latent; top += LATENT_ROWS) {
        int64_t count = MIN(LATENT_ROWS, c->latent - top);
        vec sums[LATENT_ROWS][TILE_ROWS] = {0};
        for (int64_t b = first; b < end; b++) {
            const char *stored = key_block(c, c->dtype, q->head, q->blocks[b]) + top * row_bytes;
            for (int64_t d = 0; d < count; d++) {
                vec halves[2];
                panel_load(c->dtype, stored + d * row_bytes, halves);
                UNROLLED for (int h = 0; h < 2; h++)  // past `length` lies what the last owner left
                    halves[h] = (vec)((vec_ints)halves[h] & (lanes < (int32_t)(length - b * PANEL - h * LANES)));
                for (int r = 0; r < q->rows; r++) {
                    const float *own = weights + r * PART + (b - first) * PANEL;
                    vec sum = vec_fma(vec_load(own), halves[0], sums[d][r]);
                    sums[d][r] = vec_fma(vec_load(own + LANES), halves[1], sum);
                }
            }
        }
        for (int r = 0; r < q->rows; r++)
            for (int64_t d = 0; d < count; d++) mix_at(c, mixes, r)->values[top + d] = vec_sum(sums[d][r]);
    }
}

INLINE void attend_tile(int dtype, int rows, const Cache *c, const Queries *q, int64_t part, float *mixes) {
    int64_t dim = c->head_dim, length = q->lengths[rows - 1];
    int64_t first = MAX(q->first, part * PART_BLOCKS), end = MIN(q->end, (part + 1) * PART_BLOCKS);
    float scores[TILE_ROWS][PART] __attribute__((aligned(64)));
    Tile sums;

    for (int64_t b = first; b < end; b++) {
        const char *keys = key_block(c, dtype, q->head, q->blocks[b]);
        const char *next = key_block(c, dtype, q->head, q->blocks[MIN(b + 2, q->end - 1)]);
        tile_clear(rows, 1, sums);
        tile_accumulate(dtype, rows, 1, sums, q->queries, dim, &keys, dim,
                        (Fetch){next, panel_row_bytes(dtype)});
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int h = 0; h < 2; h++)
            vec_store(scores[r] + (b - first) * PANEL + h * LANES, sums[r][0][h]);
    }
    for (int r = 0; r < rows; r++) {
        int64_t own = q->lengths[r] - first * PANEL;
        exponentiate(scores[r], own - c->window, own, (end - first) * PANEL, c->soft_cap, mix_at(c, mixes, r));
    }
    if (c->latent) return mix_latents(c, q, first, end, *scores, mixes);

    for (int64_t d = 0; d < dim; d += PANEL) {
        tile_clear(rows, 1, sums);
        // Slots past `length` are never read: they hold whatever the block's last owner left.
        for (int64_t b = first; b < end; b++) {
            const char *values = value_panel(c, dtype, q->head, q->blocks[b], d / PANEL);
            int64_t later = q->blocks[MIN(b + 4, q->end - 1)];
            const char *next = value_panel(c, dtype, q->head, later, d / PANEL);
            tile_accumulate(dtype, rows, 1, sums, *scores + (b - first) * PANEL, PART, &values,
                            MIN(PANEL, length - b * PANEL), (Fetch){next, panel_row_bytes(dtype)});
        }
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int h = 0; h < 2; h++)
            vec_store_upto(mix_at(c, mixes, r)->values + d + h * LANES, sums[r][0][h], dim - d - h * LANES);
    }
}

// `mixes` gets one for each row.
static ONE_COPY void attend_part(const Cache *c, const Queries *q, int64_t part, float *mixes) {
    SPECIALISE(attend_tile, c->dtype, q->rows, c, q, part, mixes);
}

// A piece's queries on one KV head are cut into tiles. `q` has room for the queries.
static void find_queries(const Cache *c, const Step *step, Piece piece, int64_t head, int64_t tile,
                         const float *qkv, float *out, Queries *q) {
    int64_t dim = c->head_dim, group = c->heads / c->kv_heads, top = tile * TILE_ROWS;
    q->blocks = block_table(c, step, piece), q->head = head;
    q->rows = MIN(TILE_ROWS, piece.tokens * group - top);
    for (int64_t r = 0; r < q->rows; r++) {
        int64_t token = (top + r) / group, own = head * group + (top + r) % group;
        const float *query = qkv + (piece.row + token) * qkv_width(c) + own * dim;
        float scale = c->scale;
        if (c->growth) scale *= 1 + c->growth * log1pf((piece.position + token) / c->growth_period);
        for (int64_t d = 0; d < dim; d++) q->queries[r * dim + d] = query[d] * scale;
        q->out[r] = out + ((piece.row + token) * c->heads + own) * value_dim(c);
        q->sinks[r] = c->sinks ? c->sinks + own : NULL;
        q->lengths[r] = piece.position + token + 1;
    }
    q->first = MAX(0, q->lengths[0] - c->window) / PANEL, q->end = CEIL_DIV(q->lengths[q->rows - 1], PANEL);
}

// Merge a tile's parts into its results. They are computed here, unless they have been `stored`.
static void merge_parts(const Cache *c, const Queries *q, float *stored) {
    int64_t dim = value_dim(c);
    float room[TILE_ROWS * mix_floats(c)], peaks[TILE_ROWS], totals[TILE_ROWS];
    for (int64_t r = 0; r < q->rows; r++) {  // a sink is one more score, with no value
        peaks[r] = q->sinks[r] ? *q->sinks[r] : -3e38f, totals[r] = q->sinks[r] != NULL;
        memset(q->out[r], 0, dim * sizeof(float));
    }
    for (int64_t part = q->first / PART_BLOCKS; part * PART_BLOCKS < q->end; part++) {
        float *mixes = stored ? stored + part * TILE_ROWS * mix_floats(c) : room;
        if (!stored) attend_part(c, q, part, mixes);
        for (int64_t r = 0; r < q->rows; r++) {
            const Mix *mix = mix_at(c, mixes, r);
            if (mix->total == 0) continue;
            float fading = expf(-fabsf(mix->peak - peaks[r])), *restrict out = q->out[r];
            float old = mix->peak > peaks[r] ? fading : 1, new = mix->peak > peaks[r] ? 1 : fading;
            peaks[r] = MAX(mix->peak, peaks[r]), totals[r] = totals[r] * old + mix->total * new;
            for (int64_t d = 0; d < dim; d++) out[d] = out[d] * old + mix->values[d] * new;
        }
    }
    for (int64_t r = 0; r < q->rows; r++)
        for (int64_t d = 0; d < dim; d++) q->out[r][d] /= totals[r];
}

#define STORED_PARTS 1024  // of a tile's worth each, that a call has scratch for

int64_t attention_scratch(const Cache *c) { return STORED_PARTS * TILE_ROWS * mix_floats(c); }

// qkv is [tokens][all_heads][head_dim] and is overwritten; out is [tokens][heads][value_dim].
static void attention(Worker *t, const Cache *c, const Step *step, float *qkv, float *stored, float *out) {
    int64_t pieces = step->num_pieces, pairs = pieces * c->kv_heads, group = c->heads / c->kv_heads;
    // Every write comes first: a sequence may read a prefix that another computes in this step.
    EACH_OF(t, pair, pairs, 8 * step->tokens * qkv_width(c))
        write_piece(c, step, step->pieces[pair % pieces], pair / pieces, qkv);

    int64_t tiles = CEIL_DIV(MIN(step->tokens - pieces + 1, TILE_ROWS) * group, TILE_ROWS);  // at most
    int64_t parts = CEIL_DIV(step->longest, PART), each = parts * TILE_ROWS * mix_floats(c);
    // Too few tiles to keep all threads busy have their parts shared out.
    int is_shared = parts > 1 && pairs * tiles < 4 * t->threads && pairs * tiles * parts <= STORED_PARTS;
    float scaled[TILE_ROWS * c->head_dim];
    Queries q = {scaled};
    for (int is_merging = !is_shared; is_merging < 2; is_merging++) {
        int64_t cuts = is_merging ? 1 : parts;
        EACH_TASK(t, task, pairs * tiles * cuts) {
            int64_t part = task % cuts, own = task / cuts, tile = own % tiles, pair = own / tiles;
            Piece piece = step->pieces[pieces - 1 - pair % pieces];  // a prompt's longest first
            if (tile * TILE_ROWS >= piece.tokens * group) continue;
            find_queries(c, step, piece, pair / pieces, tile, qkv, out, &q);
            if (is_merging) merge_parts(c, &q, is_shared ? stored + own * each : NULL);
            else if (q.first / PART_BLOCKS <= part && part * PART_BLOCKS < q.end)
                attend_part(c, &q, part, stored + own * each + part * TILE_ROWS * mix_floats(c));
        }
    }
}
