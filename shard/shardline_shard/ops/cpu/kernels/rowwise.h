// Norms, sums and activations: each row on its own.
#pragma once

#include "team.h"

enum { SILU, GELU_TANH, GELU, RELU, TANH, SIGMOID, RELU_SQUARED, IDENTITY, CLAMPED };  // as in interface.py

typedef struct {
    const float *weight, *bias;  // the bias may be NULL
    int64_t width;
    int64_t centred;  // makes RMS norm a layer norm
    float eps, update_scale;
} Norm;  // as in library.py

// NaN if it overflows: infinity would scale a row to zeros, which look like an answer.
INLINE float sum_of_squares(const float *x, int64_t width) {
    vec squares = vec_splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec v = vec_load_upto(x + i, width - i);
        squares = vec_fma(v, v, squares);
    }
    float sum = vec_sum(squares);
    return isinf(sum) ? NAN : sum;
}

// y may be x.
static void normalise(const Norm *norm, const float *x, float *y) {
    int64_t width = norm->width;
    const float *weight = norm->weight, *bias = norm->bias;
    vec sum = vec_splat(0);
    if (norm->centred)
        for (int64_t i = 0; i < width; i += LANES) sum += vec_load_upto(x + i, width - i);
    float mean = vec_sum(sum) / width;
    for (int64_t i = 0; i < width; i++) y[i] = x[i] - mean;

    float scale = 1 / sqrtf(sum_of_squares(y, width) / width + norm->eps);
    for (int64_t i = 0; i < width; i++) y[i] = y[i] * scale * weight[i];
    if (bias)
        for (int64_t i = 0; i < width; i++) y[i] += bias[i];
}

// residual += update (if given), and out = norm(residual). A row here may be one head of a token.
static void add_norm(Worker *t, const Norm *norm, float *residual, const float *update, float *out,
                     int64_t rows) {
    int64_t width = norm->width;
    float scale = norm->update_scale;
    EACH_OF(t, row, rows, rows * width) {
        float *x = residual + row * width;
        if (update)
            for (int64_t i = 0; i < width; i++) x[i] += update[row * width + i] * scale;
        normalise(norm, x, out + row * width);
    }
}

static void add(Worker *t, const float *x, const float *y, float *out, int64_t rows, int64_t width) {
    EACH_OF(t, row, rows, rows * width)
        for (int64_t i = row * width; i < (row + 1) * width; i++) out[i] = x[i] + y[i];
}

// Either vector may be NULL.
static void affine(Worker *t, const float *scale, const float *shifts, const float *x, float *out, int64_t rows,
                   int64_t width) {
    EACH_OF(t, row, rows, rows * width)
        for (int64_t i = 0; i < width; i++)
            out[row * width + i] = x[row * width + i] * (scale ? *scale : 1) + (shifts ? shifts[i] : 0);
}

// `count` values of each row, between rows of different widths.
static void copy_rows(Worker *t, const float *x, int64_t x_width, float *out, int64_t width, int64_t rows, int64_t count) {
    EACH_OF(t, r, rows, rows * count) memcpy(out + r * width, x + r * x_width, count * sizeof *x);
}

// A row here is one head of a token.
static void join(Worker *t, const float *x, int64_t x_width, const float *y, float *out, int64_t rows, int64_t width) {
    copy_rows(t, x, x_width, out, width, rows, x_width);
    copy_rows(t, y, width - x_width, out + x_width, width, rows, width - x_width);
}

typedef struct {
    const float *weight;
    const struct { float group, share; } *of;  // each head
    int64_t heads, dim, groups;
    float eps;
} WideNorm;  // as in library.py

static void mean_squares(Worker *t, const WideNorm *n, const float *x, float *out, int64_t rows) {
    EACH_OF(t, r, rows, rows * n->heads * n->dim) {
        float *own = memset(out + r * n->groups, 0, n->groups * sizeof *out);
        for (int64_t h = 0; h < n->heads; h++)
            own[(int64_t)n->of[h].group] += sum_of_squares(x + (r * n->heads + h) * n->dim, n->dim) * n->of[h].share;
    }
}

static void wide_norm(Worker *t, const WideNorm *n, const float *x, const float *means, float *out, int64_t rows) {
    EACH_OF(t, r, rows, rows * n->heads * n->dim) {
        for (int64_t h = 0, at = r * n->heads * n->dim; h < n->heads; h++, at += n->dim) {
            float mean = means[r * n->groups + (int64_t)n->of[h].group];
            float scale = isinf(mean) ? NAN : 1 / sqrtf(mean + n->eps);
            for (int64_t i = 0; i < n->dim; i++) out[at + i] = x[at + i] * scale * n->weight[h * n->dim + i];
        }
    }
}

// The normal distribution function, within 1e-7 (Abramowitz and Stegun, formula 7.1.26).
INLINE vec normal_cdf(vec x) {
    vec_bits sign = (vec_bits)x & 0x80000000;
    vec z = (vec)((vec_bits)x ^ sign) * 0.70710678f;
    vec t = 1.0f / (1.0f + 0.3275911f * z);
    vec series = (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t;
    vec erf = 1.0f - (series + 0.254829592f) * t * vec_exp(-z * z);
    return 0.5f + 0.5f * (vec)((vec_bits)erf ^ sign);
}

INLINE vec activation(int kind, vec x) {
    switch (kind) {
    case SILU: return x / (1.0f + vec_exp(-x));
    case GELU_TANH: return x / (1.0f + vec_exp(-1.59576912f * (x + 0.044715f * x * x * x)));
    case GELU: return x * normal_cdf(x);
    case TANH: return vec_tanh(x);
    case SIGMOID: return 1.0f / (1.0f + vec_exp(-x));
    case RELU_SQUARED: return x * vec_max(vec_splat(0), x);
    case IDENTITY: return x;
    case CLAMPED: return x = vec_min(vec_splat(7), x), x / (1.0f + vec_exp(-1.702f * x));
    default: return vec_max(vec_splat(0), x);
    }
}

// out = the activated gates, times x if it is given.
static void activate_row(int kind, const float *gates, const float *x, float *out, int64_t width) {
    for (int64_t i = 0; i < width; i += LANES) {
        vec v = activation(kind, vec_load_upto(gates + i, width - i));
        if (x) {
            vec up = vec_load_upto(x + i, width - i);
            if (kind == CLAMPED) up = vec_max(vec_splat(-7), vec_min(vec_splat(7), up)) + 1;
            v *= up;
        }
        vec_store_upto(out + i, v, width - i);
    }
}

// If `gated`, a row of x is `width` gates, and then what they multiply.
static void activate(Worker *t, int kind, int gated, const float *x, float *out, int64_t rows, int64_t width) {
    EACH_OF(t, row, rows, rows * width) {
        const float *gates = x + row * width * (gated ? 2 : 1);
        activate_row(kind, gates, gated ? gates + width : NULL, out + row * width, width);
    }
}

// Each of a row's `count` gates multiplies an equal part of it.
static void gate(Worker *t, int kind, int64_t count, const float *x, const float *gates, float *out,
                 int64_t rows, int64_t width) {
    int64_t part = width / count;
    EACH_OF(t, row, rows, rows * width) {
        if (part == 1) activate_row(kind, gates + row * width, x + row * width, out + row * width, width);
        else for (int64_t g = row * count; g < (row + 1) * count; g++) {
            float factor = activation(kind, vec_splat(gates[g]))[0];
            for (int64_t i = g * part; i < (g + 1) * part; i++) out[i] = x[i] * factor;
        }
    }
}
