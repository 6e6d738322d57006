// Arithmetic on vectors of LANES floats.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"  // a few of those loops have no constant length
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ONE_COPY __attribute__((noinline))
#else
#define UNROLLED _Pragma("GCC unroll 8")
#define ONE_COPY __attribute__((noinline, noclone))
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// Adding 1.5 * 2^23 rounds a number into the low bits.
#define ROUNDING_SHIFT 12582912.0f

typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));
typedef int32_t vec_ints __attribute__((vector_size(sizeof(vec))));
typedef uint16_t vec_shorts __attribute__((vector_size(sizeof(vec) / 2)));

INLINE vec vec_load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void vec_store(float *to, vec v) { memcpy(to, &v, sizeof v); }

static __attribute__((noinline)) void store_first(float *to, vec v, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] = v[i];
}

// For rows of any width: only the `left` values before the row's end are touched.
INLINE vec vec_load_upto(const float *from, int64_t left) {
    if (left >= LANES) return vec_load(from);
    float lanes[LANES] = {0};
    memcpy(lanes, from, left * sizeof(float));
    return vec_load(lanes);
}

INLINE void vec_store_upto(float *to, vec v, int64_t left) {
    if (__builtin_expect(left >= LANES, 1)) {
        vec_store(to, v);
    } else {
        store_first(to, v, left);
    }
}

INLINE vec vec_abs(vec v) { return (vec)((vec_bits)v & 0x7fffffff); }

INLINE vec swap_lanes(vec v, int gap) {
    vec swapped = v;
    _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) swapped[i] = v[i ^ gap];
    return swapped;
}

INLINE float vec_sum(vec v) {
    UNROLLED for (int gap = LANES / 2; gap; gap /= 2) v += swap_lanes(v, gap);
    return v[0];
}

INLINE float vec_largest(vec v) {
    UNROLLED for (int gap = LANES / 2; gap; gap /= 2) v = vec_max(v, swap_lanes(v, gap));
    return v[0];
}

// e^x to about two units in the last place. It is exactly 0 below -87, and NaN stays NaN.
INLINE vec vec_exp(vec x) {
    vec_bits underflows = (vec_bits)(x < -87.0f);
    x = vec_min(vec_splat(88.0f), x);  // min and max return their second operand if it is NaN

    // x = n ln 2 + r, and ln 2 is split so that r is exact.
    vec shifted = vec_fma(x, vec_splat(1.44269504f), vec_splat(ROUNDING_SHIFT));
    vec n = shifted - ROUNDING_SHIFT;
    vec r = vec_fma(n, vec_splat(-0.693359375f), x);
    r = vec_fma(n, vec_splat(2.12194440e-4f), r);

    static const float taylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1.0f, 1.0f};
    vec series = vec_splat(1.0f / 720);
    UNROLLED for (int i = 0; i < 6; i++) series = vec_fma(series, r, vec_splat(taylor[i]));

    vec two_to_n = (vec)(((vec_bits)shifted + 127) << 23);
    return (vec)((vec_bits)(series * two_to_n) & ~underflows);
}

INLINE vec vec_tanh(vec x) { return 1.0f - 2.0f / (vec_exp(x + x) + 1.0f); }
