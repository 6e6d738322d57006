// bfloat16 weights as whole numbers, which a CPU multiplies twice as fast as floats, in 12 bits each.
//
// A column's weights share one power of two in each group. Each is then a byte, which holds all of a
// bfloat16's significant bits, times a factor that a 4-bit code names. That is exact down to a 32nd
// of the group's largest. A smaller weight errs by at most 2^-13 of that largest, and by at most
// 2^-9 of the group's median.
//
// Some inputs are left out of a panel, and their weights are kept apart as they came:
// - one where any column has an outlier;
// - one where a third of the weights are too small to be exact, since x may be huge just there;
// - all of a group in which a third of the inputs have only zeros, since x may be huge at too many of
//   those for its own median to tell.
#pragma once

#include "groups.h"

// Two rows of a panel are a vector of bytes for each, and one of the codes for both. A row's even
// bytes belong to its first half. A code's place is its byte's, in the low bits for the first row.
#define PACKED_BYTES (3 * (int)sizeof(vec))

// Of a group as a vector. With that of x in integers.h, it keeps their dot product within int32.
#define MAX_WEIGHTS_LENGTH 65000
#define MAX_WEIGHTS_MEDIANS 32  // a group drawn from a normal distribution is 12 medians long

INLINE void unpack(const char *packed, int row, vec halves[2]) {
    static const int8_t by_code[16] = {0, 1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64};
    vec_raw factors = bytes_table(by_code);
    vec_bits codes = (vec_bits)vec_load(packed + 2 * sizeof(vec));
    UNROLLED for (int half = 0; half < 2; half++) {
        vec_bits own = codes >> 4 * row & 0x000f000f << 8 * half;  // the other half's factor is 0
        vec_raw bytes = (vec_raw)vec_load(packed + row * sizeof(vec));
        halves[half] = (vec)bytes_dot(bytes, bytes_look_up(factors, (vec_raw)own));
    }
}

// One group of each of a panel's columns, as whole numbers.
typedef struct {
    float wholes[PANEL][GROUP], scales[PANEL];
    uint64_t left_out;  // a bit for each input
} Rounded;

// The columns begin `stride` weights apart, and have `count` in this group.
static void round_weights(const uint16_t *weights, int64_t stride, int count, Rounded *out) {
    vec_ints nonzero[GROUP_VECS] = {0}, inexact[GROUP_VECS] = {0};  // weights of each input
    out->left_out = 0;
    for (int column = 0; column < PANEL; column++) {
        vec_shorts stored[GROUP_VECS] = {0};
        if (count == GROUP) memcpy(stored, weights + column * stride, sizeof stored);
        else memcpy(stored, weights + column * stride, count * sizeof *weights);
        vec group[GROUP_VECS];
        EACH_VEC group[i] = (vec)(__builtin_convertvector(stored[i], vec_bits) << 16);

        Extent rest = take_outliers(group, MAX_WEIGHTS_MEDIANS);
        if (isnan(rest.length)) {  // the scale carries the fault into every product
            memset(out->wholes[column], 0, sizeof out->wholes[column]);
            out->scales[column] = NAN;
            continue;
        }
        int exponent;
        frexpf(rest.peak * MAX(1.0f / (256 * 64), rest.length / MAX_WEIGHTS_LENGTH), &exponent);
        float scale = out->scales[column] = ldexpf(1, exponent);
        out->left_out |= rest.outliers;
        EACH_VEC {
            vec exact = group[i] * (1 / scale);
            vec whole = exact + ROUNDING_SHIFT - ROUNDING_SHIFT;
            vec_store(out->wholes[column] + i * LANES, whole);
            nonzero[i] -= exact != 0;
            inexact[i] -= exact != whole;
        }
    }
    uint64_t used = 0;
    for (int i = 0; i < count; i++) {
        int own = nonzero[i / LANES][i % LANES];
        used |= (uint64_t)(own > 0) << i;
        if (own && 3 * inexact[i / LANES][i % LANES] >= own) out->left_out |= 1ull << i;
    }
    if (3 * (count - __builtin_popcountll(used)) >= count) out->left_out |= used;
}

// Fill two rows of a panel with the four inputs from `first` on.
static void pack_rows(const Rounded *rounded, int first, char *packed) {
    vec_bits rows[3] = {0};
    UNROLLED for (int i = 0; i < 4; i++) UNROLLED for (int half = 0; half < 2; half++) {
        if (rounded->left_out >> (first + i) & 1) continue;
        vec whole = vec_splat(0);
        _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; lane++)
            whole[lane] = rounded->wholes[half * LANES + lane][first + i];
        vec_bits shift = ((vec_bits)vec_max(vec_abs(whole), vec_splat(128)) >> 23) - (127 + 7);
        vec_bits byte = (vec_bits)__builtin_convertvector(vec_abs(whole), vec_ints) >> shift;
        int place = i % 2 * 16 + half * 8;
        rows[i / 2] |= byte << place;
        rows[2] |= (shift + 1 + ((vec_bits)whole >> 31 << 3)) << (place + i / 2 * 4);
    }
    memcpy(packed, rows, PACKED_BYTES);
}
