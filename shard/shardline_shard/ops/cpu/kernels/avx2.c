// The kernels for AVX2 with FMA and F16C: eight lanes.

#include <immintrin.h>

#define LANES 8
#define TILE_PANELS 1
typedef __m256 vec;
typedef __m256i vec_raw;

#define vec_splat _mm256_set1_ps
#define vec_fma _mm256_fmadd_ps
#define vec_max _mm256_max_ps
#define vec_min _mm256_min_ps
#define vec_from_float16 _mm256_cvtph_ps
#define vec_load_half(from) _mm_loadu_si128((const __m128i *)(from))

#define bytes_to_shorts _mm256_cvtepi8_epi16
#define bytes_repeat _mm256_broadcastsi128_si256
#define bytes_look_up _mm256_shuffle_epi8
#define bytes_dot _mm256_maddubs_epi16
#define shorts_dot _mm256_madd_epi16

#include "kernels.h"
