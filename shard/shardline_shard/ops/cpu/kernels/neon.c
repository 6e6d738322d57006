// The kernels for any 64-bit Arm CPU: four lanes. Each operation does just what AVX2's does.

#include <arm_neon.h>

#define LANES 4
#define TILE_PANELS 2
#define FEW_ROWS 8
typedef float32x4_t vec;
typedef uint8x16_t vec_raw;

#define vec_splat vdupq_n_f32
#define vec_fma(a, b, sum) vfmaq_f32(sum, a, b)
#define vec_from_float16(half) vcvt_f32_f16((float16x4_t)(half))
#define vec_load_half(from) vld1_u8((const uint8_t *)(from))
#define vec_half(v, h) ((h) ? vget_high_u8(v) : vget_low_u8(v))

// If either is NaN, these give the second.
static inline vec vec_max(vec a, vec b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
static inline vec vec_min(vec a, vec b) { return vbslq_f32(vcltq_f32(a, b), a, b); }

static inline vec vec_look_up(const float *table, vec_raw places) {
    uint32x4_t bytes = ((uint32x4_t)places & 15) * 0x04040404 + 0x03020100;
    return (vec)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table), (vec_raw)bytes);
}

#define bytes_to_shorts(half) vmovl_s8((int8x8_t)(half))
#define bytes_table(from) vld1q_u8((const uint8_t *)(from))
#define bytes_look_up vqtbl1q_u8

static inline vec_raw bytes_dot(vec_raw plain, vec_raw with_signs) {
    uint16x8_t a = (uint16x8_t)plain, b = (uint16x8_t)with_signs;
    uint16x8_t low = (uint16x8_t)((int16x8_t)(b << 8) >> 8), high = (uint16x8_t)((int16x8_t)b >> 8);
    return (vec_raw)((a & 255) * low + (a >> 8) * high);
}

// Every lane of `pair` is the same. A tile's rows share the parting of `pairs`.
#define add_shorts_dot(sum, pair, pairs)                                                      \
    (sum = vmlal_laneq_s16(vmlal_laneq_s16(sum, vmovn_s32((int32x4_t)pairs), (int16x8_t)pair, 0), \
                           vshrn_n_s32((int32x4_t)pairs, 16), (int16x8_t)pair, 1))

static inline uint16_t to_float16(float value) {
    return vget_lane_u16((uint16x4_t)vcvt_f16_f32(vec_splat(value)), 0);
}

#define spin_once() __asm__ volatile("isb")
#define FETCHES_FAR 0

#define NO_DENORMALS (1 << 24)
#define set_float_mode(mode) __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)(mode)))
static inline uint64_t get_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

#include "kernels.h"
