// Stands in for the compiler's header, so that avx512.c runs unchanged on a CPU with only AVX2.
#pragma once

#include_next <immintrin.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/set1.h>
#include <string.h>

// SIMDe lacks the conversions.
typedef int8_t bytes_16 __attribute__((vector_size(16)));
typedef int32_t words_16 __attribute__((vector_size(64)));
typedef float floats_16 __attribute__((vector_size(64)));
#define _mm512_cvtepi8_epi32(v) __builtin_convertvector((bytes_16)(v), words_16)
#define _mm512_cvtepi32_ps(v) ((simde__m512) __builtin_convertvector(v, floats_16))

static inline simde__m512 widen_16_halves(__m256i halves) {
    __m256 parts[2] = {_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 0)),
                       _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    simde__m512 whole;
    memcpy(&whole, parts, sizeof whole);
    return whole;
}

#define __m512 simde__m512
#define _mm512_set1_ps simde_mm512_set1_ps
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_min_ps simde_mm512_min_ps
#define _mm512_cvtph_ps widen_16_halves
