// What avx2.c and avx512.c have in common.
#pragma once

#include <immintrin.h>

#define spin_once _mm_pause
#define to_float16(value) _cvtss_sh(value, 0)
#define sixteen_bytes(from) _mm_loadu_si128((const __m128i *)(from))

// AMD's cores read fastest when they fetch a few streams into the second cache, and Intel's many
// into the first.
#define FETCHES_FAR __builtin_cpu_is("amd")

// Denormals are read as zeros, and flushed to zero.
#define NO_DENORMALS 0x8040
#define get_float_mode _mm_getcsr
#define set_float_mode _mm_setcsr
