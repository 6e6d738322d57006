// The kernels for AVX-512F: sixteen lanes.

#include <immintrin.h>

#define LANES 16
typedef __m512 vec;

#define vec_splat _mm512_set1_ps
#define vec_fma _mm512_fmadd_ps
#define vec_max _mm512_max_ps
#define vec_min _mm512_min_ps
#define vec_load_float16(from) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(from)))
#define vec_load_int8(from) \
    _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(from))))

// As in avx2.c. Best on Ice Lake.
#define STREAM_AHEAD 512
#define STREAM_LOCALITY 3

#include "kernels.h"
