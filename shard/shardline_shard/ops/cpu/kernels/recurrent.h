// The kernels that keep a state in slots: the causal convolution, and the delta rule.
//
// Both cut the state into strips that do not depend on each other, and take a strip through a whole
// span, a token at a time. A token's arithmetic is the same wherever its span begins. The tasks are
// ordered by strip and then by span, so a thread's stretch of them has its share of a long prompt.
#pragma once

#include "rowwise.h"
#include "step.h"

typedef struct {
    const float *taps;  // [kernel][channels]
    float *history;     // [slots][kernel - 1][channels]
    int64_t channels, kernel, activation;
} Convolution;  // as in recurrent.py

#define STRIP_CHANNELS 256

// A strip of the input at the span's token `t`, which is negative for those that came before.
INLINE const float *input_of(const Convolution *c, Span span, const float *x, int64_t first, int64_t t) {
    static const float zeros[STRIP_CHANNELS];
    if (t >= 0) return x + (span.row + t) * c->channels + first;
    if (!span.position) return zeros;
    return c->history + ((span.source + 1) * (c->kernel - 1) + t) * c->channels + first;
}

static void convolve(Worker *team, const Convolution *c, const Step *step, const float *x, float *out) {
    int64_t channels = c->channels, past = c->kernel - 1, spans = step->num_spans;
    EACH_OF(team, task, CEIL_DIV(channels, STRIP_CHANNELS) * spans, step->tokens * channels * c->kernel) {
        Span span = step->spans[task % spans];
        int64_t first = task / spans * STRIP_CHANNELS, width = MIN(STRIP_CHANNELS, channels - first);
        for (int64_t t = 0; t < span.tokens; t++) {
            float sums[STRIP_CHANNELS] = {0};
            for (int64_t tap = 0; tap <= past; tap++) {
                const float *input = input_of(c, span, x, first, t - past + tap);
                const float *weights = c->taps + tap * channels + first;
                for (int64_t i = 0; i < width; i++) sums[i] += input[i] * weights[i];
            }
            activate_row(c->activation, sums, NULL, out + (span.row + t) * channels + first, width);
        }
        // Oldest first, since the target may be the source.
        for (int64_t i = 0; i < past; i++)
            memmove(c->history + (span.target * past + i) * channels + first,
                    input_of(c, span, x, first, span.undrafted - past + i), width * sizeof(float));
    }
}

typedef struct {
    const float *a_log, *dt_bias, *skips;  // with skips it is Mamba-2's rule
    float *memory;  // [slots][value_heads], and then one strip after another: [key_dim][its columns]
    int64_t key_heads, value_heads, key_dim, value_dim;
} Delta;  // as in recurrent.py

#define STRIP_COLUMNS 32  // with 128 keys, a strip fills half of the first cache
#define EACH_PART UNROLLED for (int p = 0; p < STRIP_COLUMNS / LANES; p++)
typedef vec StripRow[STRIP_COLUMNS / LANES];

// Of one token and value head. The scales stand for making its query and its key of length 1.
typedef struct {
    float decay, strength, query_scale, key_scale;
} Terms;  // their size is in recurrent.py

// The query of a token and value head. Its key is `key_heads * key_dim` further on.
INLINE const float *query_of(const Delta *d, const float *qkv, int64_t row, int64_t head) {
    int64_t width = 2 * d->key_heads * d->key_dim + d->value_heads * d->value_dim;
    return qkv + row * width + head / (d->value_heads / d->key_heads) * d->key_dim;
}

static float inverse_length(const float *x, int64_t width) {
    return 1 / sqrtf(sum_of_squares(x, width) + 1e-6f);
}

static __attribute__((noinline)) Terms terms_of(const Delta *d, const float *qkv, const float *gates,
                                                int64_t row, int64_t head) {
    const float *query = query_of(d, qkv, row, head), *own = gates + 2 * row * d->value_heads + head;
    float b = own[0], a = own[d->value_heads] + d->dt_bias[head];
    float softplus = a > 20 ? a : log1pf(expf(a));
    float decay = expf(-expf(d->a_log[head]) * softplus);
    if (d->skips) return (Terms){decay, softplus, 1, 1};
    return (Terms){decay, 1 / (1 + expf(-b)), inverse_length(query, d->key_dim) / sqrtf(d->key_dim),
                   inverse_length(query + d->key_heads * d->key_dim, d->key_dim)};
}

INLINE float *strip_in(const Delta *d, int64_t slot, int64_t strip) {
    int64_t strips = CEIL_DIV(d->value_dim, STRIP_COLUMNS), head = slot * d->value_heads + strip / strips;
    return d->memory + (head * d->value_dim + strip % strips * STRIP_COLUMNS) * d->key_dim;
}

INLINE vec load_part(const float *row, int64_t width, int p) {
    return p * LANES < width ? vec_load_upto(row + p * LANES, width - p * LANES) : vec_splat(0);
}

// The strip is read from its slot once and written once. Meanwhile the `next` one is fetched.
static __attribute__((noinline)) void advance(const Delta *d, Span span, int64_t strip,
                                              const float *qkv, const Terms *terms, float *out,
                                              const float *next) {
    int64_t keys = d->key_dim, strips = CEIL_DIV(d->value_dim, STRIP_COLUMNS), head = strip / strips;
    int64_t first = strip % strips * STRIP_COLUMNS, width = MIN(STRIP_COLUMNS, d->value_dim - first);
    int64_t column = head * d->value_dim + first, key_width = d->key_heads * keys;
    const float *source = strip_in(d, span.source, strip);
    float *target = strip_in(d, span.target, strip);
    StripRow state[keys];
    for (int64_t i = 0; i < keys; i++)
        EACH_PART state[i][p] = load_part(source + i * width, span.position ? width : 0, p);

    for (int64_t row = span.row; row < span.row + span.tokens; row++) {
        Terms own = terms[row * d->value_heads + head];
        const float *query = query_of(d, qkv, row, head), *key = query + key_width;
        const float *value = query_of(d, qkv, row, 0) + 2 * key_width + column;
        StripRow recalled = {0}, change, answer = {0};
        for (int64_t i = 0; i < (d->skips ? 0 : keys); i++) {
            __builtin_prefetch(next + i * STRIP_COLUMNS, 0, 2);
            EACH_PART recalled[p] = vec_fma(vec_splat(key[i]), state[i][p], recalled[p]);
        }
        EACH_PART {
            vec error = load_part(value, width, p) - recalled[p] * own.key_scale * own.decay;
            change[p] = error * own.strength * own.key_scale;
        }
        for (int64_t i = 0; i < keys; i++) {
            __builtin_prefetch(next + i * STRIP_COLUMNS + STRIP_COLUMNS / 2, 0, 2);
            vec k = vec_splat(key[i]), q = vec_splat(query[i]);
            EACH_PART {
                vec updated = state[i][p] = vec_fma(k, change[p], state[i][p] * own.decay);
                answer[p] = vec_fma(q, updated, answer[p]);
            }
        }
        if (d->skips) EACH_PART answer[p] += load_part(value, width, p) * d->skips[head];
        float *own_out = out + row * d->value_heads * d->value_dim + column;
        EACH_PART vec_store_upto(own_out + p * LANES, answer[p] * own.query_scale, width - p * LANES);
        if (row + 1 != span.row + span.undrafted) continue;
        for (int64_t i = 0; i < keys; i++)
            EACH_PART vec_store_upto(target + i * width + p * LANES, state[i][p], width - p * LANES);
    }
}

// `terms` is scratch, [tokens][value_heads].
static void delta_rule(Worker *t, const Delta *d, const Step *step, const float *qkv, const float *gates,
                       Terms *terms, float *out) {
    int64_t heads = d->value_heads, spans = step->num_spans;
    int64_t tasks = heads * CEIL_DIV(d->value_dim, STRIP_COLUMNS) * spans;
    // What is not written again fades through the denormals, which some CPUs take a hundred cycles
    // over. The threads are torch's too, so they get their own mode back.
    uint64_t mode = get_float_mode();
    set_float_mode(mode | NO_DENORMALS);
    EACH_OF(t, i, step->tokens * heads, 8 * step->tokens * heads * d->key_dim)
        terms[i] = terms_of(d, qkv, gates, i / heads, i % heads);
    EACH_OF(t, task, tasks, step->tokens * heads * d->key_dim * d->value_dim) {
        int64_t later = MIN(task + 1, tasks - 1);
        const float *next = strip_in(d, step->spans[later % spans].source, later / spans);
        advance(d, step->spans[task % spans], task / spans, qkv, terms, out, next);
    }
    set_float_mode(mode);
}
