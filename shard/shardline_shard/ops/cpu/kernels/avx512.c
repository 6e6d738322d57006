// The kernels for AVX-512 F and BW: sixteen lanes.

#include "x86.h"

#define LANES 16
#define TILE_PANELS 2
#define FEW_ROWS 8
typedef __m512 vec;
typedef __m512i vec_raw;

#define vec_splat _mm512_set1_ps
#define vec_fma _mm512_fmadd_ps
#define vec_max _mm512_max_ps
#define vec_min _mm512_min_ps
#define vec_from_float16 _mm512_cvtph_ps
#define vec_load_half(from) _mm256_loadu_si256((const __m256i *)(from))
#define vec_half(v, h) ((h) ? _mm512_extracti64x4_epi64(v, 1) : _mm512_castsi512_si256(v))
#define vec_look_up(table, places) _mm512_permutexvar_ps(places, vec_load(table))

#define bytes_to_shorts _mm512_cvtepi8_epi16
#define bytes_table(from) _mm512_broadcast_i32x4(sixteen_bytes(from))
#define bytes_look_up _mm512_shuffle_epi8
#define bytes_dot _mm512_maddubs_epi16
#define add_shorts_dot(sum, pair, pairs) (sum += (vec_ints)_mm512_madd_epi16((vec_raw)pair, (vec_raw)pairs))

#include "kernels.h"
