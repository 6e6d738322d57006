// Stands in for the compiler's header, so that avx512.c runs unchanged on a CPU with only AVX2.
#pragma once

#include_next <immintrin.h>
#include <simde/x86/avx512.h>
#include <string.h>

// SIMDe lacks this conversion.
static inline simde__m512 widen_16_halves(__m256i halves) {
    __m256 parts[2] = {_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 0)),
                       _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    simde__m512 whole;
    memcpy(&whole, parts, sizeof whole);
    return whole;
}

#define __m512 simde__m512
#define __m512i simde__m512i
#define _mm512_cvtph_ps widen_16_halves
#define _mm512_set1_ps simde_mm512_set1_ps
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_min_ps simde_mm512_min_ps
#define _mm512_cvtepi8_epi16 simde_mm512_cvtepi8_epi16
#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_extracti64x4_epi64
#define _mm512_extracti64x4_epi64 simde_mm512_extracti64x4_epi64
#define _mm512_castsi512_si256 simde_mm512_castsi512_si256
#define _mm512_permutexvar_ps simde_mm512_permutexvar_ps
