// The kernels for AVX2 with FMA and F16C: eight lanes.

#include "x86.h"

#define LANES 8
#define TILE_PANELS 1
#define FEW_ROWS 4
typedef __m256 vec;
typedef __m256i vec_raw;

#define vec_splat _mm256_set1_ps
#define vec_fma _mm256_fmadd_ps
#define vec_max _mm256_max_ps
#define vec_min _mm256_min_ps
#define vec_from_float16 _mm256_cvtph_ps
#define vec_load_half(from) _mm_loadu_si128((const __m128i *)(from))
#define vec_half(v, h) ((h) ? _mm256_extracti128_si256(v, 1) : _mm256_castsi256_si128(v))

// One of 16 floats, by the low four bits of each lane.
static inline vec vec_look_up(const float *table, vec_raw places) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), places),
                            _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), places),
                            (vec)_mm256_slli_epi32(places, 28));
}

#define bytes_to_shorts _mm256_cvtepi8_epi16
#define bytes_table(from) _mm256_broadcastsi128_si256(sixteen_bytes(from))
#define bytes_look_up _mm256_shuffle_epi8
#define bytes_dot _mm256_maddubs_epi16

// In assembly, or a compiler would put off the sums and run out of registers.
#define add_shorts_dot(sum, pair, pairs)                                                                 \
    ({                                                                                                   \
        vec product;                                                                                     \
        __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(pair), "x"(pairs)); \
    })

#include "kernels.h"
