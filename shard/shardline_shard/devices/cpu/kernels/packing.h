// bfloat16 weights as whole numbers, which a CPU multiplies twice as fast as floats, in 12 bits each.
//
// A column's weights share one power of two in each group. Each is then a byte, which holds all of a
// bfloat16's significant bits, times a factor that a 4-bit code names. That is exact down to a 64th
// of the group's largest, and a smaller weight errs by at most 2^-14 of that largest.
#pragma once

#include "panel.h"

// Two rows of a panel are a vector of bytes for each, and one of the codes for both. A row's even
// bytes belong to its first half. A code's place is its byte's, in the low bits for the first row.
#define PACKED_BYTES (3 * sizeof(vec))

// Of a group as a vector. With that of x in integers.h, it keeps their dot product within int32.
#define MAX_WEIGHTS_LENGTH 65000

INLINE void unpack(const char *packed, vec rows[2][2]) {
    vec_raw factors = bytes_repeat(
        _mm_setr_epi8(0, 1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64));
    vec_bits codes = (vec_bits)vec_load(packed + 2 * sizeof(vec));
    UNROLLED for (int row = 0; row < 2; row++) UNROLLED for (int half = 0; half < 2; half++) {
        vec_bits own = codes >> 4 * row & 0x000f000f << 8 * half;  // the other half's factor is 0
        vec_raw bytes = (vec_raw)vec_load(packed + row * sizeof(vec));
        rows[row][half] = (vec)bytes_dot(bytes, bytes_look_up(factors, (vec_raw)own));
    }
}

// Put a group of one column into zeroed rows of its panel, and return the group's scale.
static float pack_group(const uint16_t *stored, int count, uint8_t *rows, int column) {
    double values[GROUP], peak = 0, squares = 0;
    for (int i = 0; i < count; i++) {
        values[i] = (union { uint32_t bits; float value; }){(uint32_t)stored[i] << 16}.value;
        peak = MAX(peak, fabs(values[i]));
        squares += values[i] * values[i];
    }
    if (!isfinite(squares)) return NAN;
    int exponent;
    frexp(MAX(MAX(peak / (256 * 64), sqrt(squares) / MAX_WEIGHTS_LENGTH), 0x1p-126), &exponent);

    double inverse = ldexp(1, -exponent);
    for (int i = 0; i < count; i++) {
        unsigned whole = rint(fabs(values[i]) * inverse), shift = 24 - __builtin_clz(whole | 128);
        unsigned row = i / 2 % 2, at = column % LANES * 4 + i % 2 * 2 + column / LANES;
        uint8_t *packed = rows + i / 4 * PACKED_BYTES;
        packed[row * sizeof(vec) + at] = whole >> shift;
        packed[2 * sizeof(vec) + at] |= (shift + 1 + 8 * (values[i] < 0)) << 4 * row;
    }
    return ldexp(1, exponent);
}
