// Choose each token's experts, multiply each choice by its own matrix of a stack, and mix the results.
#pragma once

#include "linear.h"

// NaN beats every number, so that it reaches the weights.
INLINE int beats(float a, float b) { return a > b || (isnan(a) && !isnan(b)); }

typedef struct {
    const float *bias, *gains;  // either may be NULL
    int64_t experts, renormalise, sigmoid, groups, chosen_groups;
    float scale;
} Routing;  // as in library.py

// The places of the `k` largest, the best first.
static void find_best(const float *values, int64_t count, int32_t *best, int64_t k) {
    for (int64_t i = 0; i < count; i++) {
        int64_t place = MIN(i, k);
        for (; place && beats(values[i], values[best[place - 1]]); place--)
            if (place < k) best[place] = best[place - 1];
        if (place < k) best[place] = i;
    }
}

static void keep_best_groups(const Routing *r, float *merits) {
    int64_t size = r->experts / r->groups;
    float totals[r->groups];
    int32_t order[r->groups], two[2];
    for (int64_t g = 0; g < r->groups; g++) {
        find_best(merits + g * size, size, two, 2);
        totals[g] = merits[g * size + two[0]] + merits[g * size + two[1]];
    }
    find_best(totals, r->groups, order, r->groups);
    for (int64_t g = r->chosen_groups; g < r->groups; g++)
        for (int64_t e = 0; e < size; e++) merits[order[g] * size + e] = -INFINITY;
}

// scores[rows][experts] -> chosen[rows][k] and weights[rows][k], the best first
static void route(Worker *t, const Routing *r, const float *scores, int32_t *chosen, float *weights,
                  int64_t rows, int64_t k) {
    int64_t experts = r->experts;
    EACH_OF(t, row, rows, 32 * rows * experts) {
        const float *own = scores + row * experts;
        int32_t *best = chosen + row * k;
        float shares[experts], merits[experts], total = 0, kept = 1e-20f;
        find_best(own, experts, best, 1);
        for (int64_t e = 0; e < experts; e++)
            total += shares[e] = r->sigmoid ? 1 / (1 + expf(-own[e])) : expf(own[e] - own[*best]);
        for (int64_t e = 0; e < experts; e++)
            merits[e] = (shares[e] /= r->sigmoid ? 1 : total) + (r->bias ? r->bias[e] : 0);
        if (r->chosen_groups < r->groups) keep_best_groups(r, merits);
        find_best(merits, experts, best, k);
        for (int64_t i = 0; i < k; i++) kept += shares[best[i]];
        for (int64_t i = 0; i < k; i++)
            weights[row * k + i] = shares[best[i]] / (r->renormalise ? kept : 1) * r->scale *
                                   (r->gains ? r->gains[best[i]] : 1);
    }
}

// x[rows][k][width] and weights[rows][k] -> out[rows][width]
static void weighted_sum(Worker *t, int64_t k, const float *x, const float *weights, float *out,
                         int64_t rows, int64_t width) {
    EACH_OF(t, row, rows, rows * k * width) {
        for (int64_t i = 0; i < width; i += LANES) {
            vec sum = vec_splat(0);
            for (int64_t c = row * k; c < (row + 1) * k; c++)
                sum = vec_fma(vec_splat(weights[c]), vec_load_upto(x + c * width + i, width - i), sum);
            vec_store_upto(out + row * width + i, sum, width - i);
        }
    }
}

INLINE Matrix entry_of(const Matrix *stack, int64_t entry) {
    Matrix w = *stack;
    int64_t first = entry * CEIL_DIV(w.columns, PANEL);
    w.panels = unit_at(w.dtype, stack, first, 0);
    Coding *c = &w.coding;
    if (c->num_groups) w.scales += first * c->num_groups * panel_row_bytes(c->scale_type);
    else if (w.scales) w.scales = scales_at(w.dtype, stack, first, 0);
    if (c->zeros) c->zeros += first * c->num_groups * panel_row_bytes(BFLOAT16);
    if (c->gains) c->gains += first * PANEL;
    if (c->groups) c->groups += entry * w.depth;
    if (w.bias) w.bias += first * PANEL;
    if (w.kept_starts) w.kept_starts += first;
    return w;
}

// Up to BLOCK_ROWS choices of one entry, which begin at `top` in the sorted order. No rows end a list.
typedef struct {
    int32_t entry, top, rows;
} Block;

// With no choices, the entries take turns.
#define CHOICE(c, entries) (chosen ? chosen[c] : (c) % (entries))
#define IS_ENTRY(c, entries) (0 <= CHOICE(c, entries) && CHOICE(c, entries) < (entries))

// Sort the choices by entry into `order`, and cut that into blocks.
static void sort_choices(const int32_t *chosen, int64_t choices, int64_t entries, int32_t *next,
                         int32_t *order, Block *blocks) {
    memset(next, 0, entries * sizeof *next);
    for (int64_t c = 0; c < choices; c++)
        if (IS_ENTRY(c, entries)) next[CHOICE(c, entries)]++;
    for (int64_t entry = 0, top = 0; entry < entries; entry++) {
        int64_t left = next[entry];
        next[entry] = top;
        for (int64_t cuts = CEIL_DIV(left, BLOCK_ROWS); cuts; cuts--) {
            int64_t rows = left / cuts;
            *blocks++ = (Block){entry, top, rows};
            top += rows, left -= rows;
        }
    }
    for (int64_t c = 0; c < choices; c++)
        if (IS_ENTRY(c, entries)) order[next[CHOICE(c, entries)]++] = c;
    *blocks = (Block){0};
}

// The floats of scratch: x rounded, a block of its rows for each thread, and what sorting needs.
int64_t grouped_scratch(const Matrix *stack, int64_t sharing, int64_t choices, int64_t threads) {
    int64_t rounded = rounded_width(stack), gathered = threads * MIN(choices, BLOCK_ROWS);
    return choices / sharing * rounded + gathered * (rounded ? rounded : stack->depth) +
           stack->entries + (choices + 1) * (1 + sizeof(Block) / sizeof(float));
}

#define READING_COST 3  // a panel takes about as long to read as to multiply by so many rows
#define ROUNDS 8        // shares of a prompt for each thread, since that cost is only a guess

// Each row of `values` serves `sharing` consecutive choices. A negative choice gives zeros, and one
// beyond the stack gives NaN.
//
// All blocks' panels lie end to end on a line of cost, which is cut into equal shares. So a thread
// reads long runs of weights, whether an entry has one row or thousands.
static void grouped_linear(Worker *t, const Matrix *stack, int64_t sharing, const float *values,
                           const int32_t *chosen, float *scratch, float *out, int64_t choices) {
    int64_t rows = choices / sharing, columns = stack->columns, panels = CEIL_DIV(columns, PANEL);
    int is_whole = IS_WHOLE(stack->dtype);
    Input x = input_at(stack, is_whole ? scratch : values);
    float *rooms = scratch + rows * rounded_width(stack);
    int64_t room_floats = MIN(choices, BLOCK_ROWS) * x.stride;
    int32_t *next = (int32_t *)(rooms + t->threads * room_floats), *order = next + stack->entries;
    Block *blocks = (Block *)(order + choices);
    EACH_OF(t, r, rows, rows * stack->depth) {
        if (!r) sort_choices(chosen, choices, stack->entries, next, order, blocks);
        if (is_whole) round_row(values + r * stack->depth, stack->depth, x, r);
        for (int64_t c = r * sharing; c < (r + 1) * sharing; c++) {
            if (IS_ENTRY(c, stack->entries)) continue;
            float filling = chosen[c] < 0 ? 0 : NAN;
            for (int64_t i = 0; i < columns; i++) out[c * columns + i] = filling;
        }
    }

    float *room = rooms + t->number * room_floats, *places[BLOCK_ROWS];
    const Block *gathered = NULL;
    int64_t shares = !choices ? 0 : t->threads * (choices > stack->entries ? ROUNDS : 1);
    EACH_TASK(t, share, shares) {
        int64_t cost = 0;
        for (const Block *b = blocks; b->rows; b++) cost += (b->rows + READING_COST) * panels;
        int64_t from = cost * share / shares, to = cost * (share + 1) / shares;
        for (const Block *b = blocks; b->rows && to > 0; b++) {
            int64_t each = b->rows + READING_COST;
            int64_t first = CEIL_DIV(MAX(from, 0), each), last = MIN(CEIL_DIV(to, each), panels);
            from -= each * panels, to -= each * panels;
            if (first >= last) continue;
            for (int64_t r = 0; b != gathered && r < b->rows; r++) {
                int64_t c = order[b->top + r];
                memcpy(room + r * x.stride, x.values + c / sharing * x.stride, x.stride * sizeof *room);
                places[r] = out + c * columns;
            }
            if (is_whole) count_plain_rows(input_at(stack, room), 0, b->rows);
            gathered = b;
            Matrix w = entry_of(stack, b->entry);
            multiply(&w, room, places, b->rows, first, last);
        }
    }
}
