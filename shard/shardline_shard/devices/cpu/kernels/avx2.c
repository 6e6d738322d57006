// The kernels for AVX2 with FMA and F16C: eight lanes.

#include <immintrin.h>

#define LANES 8
typedef __m256 vec;

#define vec_splat _mm256_set1_ps
#define vec_fma _mm256_fmadd_ps
#define vec_max _mm256_max_ps
#define vec_min _mm256_min_ps
#define vec_load_float16(from) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from)))
#define vec_load_int8(from) \
    _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(from))))

// How far ahead a stream of weights is fetched, in bytes, and into which cache. Best on Zen 3.
#define STREAM_AHEAD 2048
#define STREAM_LOCALITY 2

#include "kernels.h"
