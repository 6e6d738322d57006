// bfloat16 weights in 12 bits, with nothing lost. One token's speed is that of reading them.
//
// A weight's high byte is its sign and most of its exponent, and nearly all of a panel's weights
// have one of 16. So the low byte is stored with a 4-bit code for the high one, and the few weights
// that have no code are patched as they are read.
#pragma once

#include "panel.h"

// Weights are read this many panel rows at a time. Packed, they are two vectors of low bytes, and
// one of the codes for both.
#define UNIT_ROWS 4
#define PACKED_BYTES (3 * sizeof(vec))
typedef vec Unit[UNIT_ROWS][2];

typedef struct {
    uint8_t highs[16];  // by code
    int64_t first_patch;
} Key;  // one for each panel, as in matrices.py

// A weight's place in its panel, times 256, plus its high byte. A panel's are in order of row.
typedef uint32_t Patch;
#define NO_MORE_PATCHES UINT32_MAX

// Fill in the keys of bfloat16 panels, and return the room that their patches need.
int64_t survey(const uint16_t *panels, int64_t count, int64_t depth, Key *keys, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t p = 0; p < count; p++) {
        int32_t uses[256] = {0}, uncoded = depth * PANEL;
        for (int64_t i = 0; i < depth * PANEL; i++) uses[panels[p * depth * PANEL + i] >> 8]++;
        for (int code = 0; code < 16; code++) {
            int best = 0;
            for (int high = 1; high < 256; high++) best = uses[high] > uses[best] ? high : best;
            keys[p].highs[code] = best;
            uncoded -= uses[best];
            uses[best] = 0;
        }
        keys[p].first_patch = uncoded + 1;  // a length, until the sum below
    }
    int64_t total = 0;
    for (int64_t p = 0; p < count; p++) {
        total += keys[p].first_patch;
        keys[p].first_patch = total - keys[p].first_patch;
    }
    return total;
}

// `depth` is whole units, and `packed` is zeroed.
void pack(const uint16_t *panels, int64_t count, int64_t depth, const Key *keys, uint8_t *packed,
          Patch *patches, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t p = 0; p < count; p++) {
        uint8_t codes[256];
        memset(codes, 16, sizeof codes);
        for (int code = 0; code < 16; code++) codes[keys[p].highs[code]] = code;
        Patch *patch = patches + keys[p].first_patch;
        for (uint64_t k = 0; k < (uint64_t)depth; k++) {
            const uint16_t *row = panels + (p * depth + k) * PANEL;
            uint8_t *unit = packed + (p * depth + k) / UNIT_ROWS * PACKED_BYTES;
            for (unsigned i = 0; i < PANEL; i++) {
                // Where bytes_zip_low, for an even row, or bytes_zip_high takes value i from.
                unsigned at = i / 8 * 16 + k % 2 * 8 + i % 8, pair = k / 2 % 2, high = row[i] >> 8;
                unit[pair * sizeof(vec) + at] = row[i];
                unit[2 * sizeof(vec) + at] |= codes[high] % 16 << 4 * pair;
                if (codes[high] == 16) *patch++ = (k * PANEL + i % 2 * LANES + i / 2) << 8 | high;
            }
        }
        *patch = NO_MORE_PATCHES;
    }
}

// The unit that begins at row `k` of its panel. `patch` moves past those that fall in it.
INLINE void unpack(const char *packed, const Key *key, const Patch **patch, int64_t k, Unit unit) {
    vec_raw table = bytes_repeat(_mm_loadu_si128((const __m128i *)key->highs));
    vec_bits codes = (vec_bits)vec_load(packed + 2 * sizeof(vec));
    UNROLLED for (int pair = 0; pair < 2; pair++) {
        vec_raw lows = (vec_raw)vec_load(packed + pair * sizeof(vec));
        vec_raw highs = bytes_look_up(table, (vec_raw)(codes >> 4 * pair & 0x0f0f0f0f));
        widen_bfloat16((vec_bits)bytes_zip_low(lows, highs), unit[2 * pair]);
        widen_bfloat16((vec_bits)bytes_zip_high(lows, highs), unit[2 * pair + 1]);
    }
    Patch end = (k + UNIT_ROWS) * PANEL << 8;
    if (__builtin_expect(**patch < end, 0)) {
        vec copy[2 * UNIT_ROWS];  // so that the unit itself can stay in registers
        UNROLLED for (int i = 0; i < 2 * UNIT_ROWS; i++) copy[i] = unit[i / 2][i % 2];
        for (; **patch < end; ++*patch)
            ((uint8_t *)copy)[(**patch >> 8) % (UNIT_ROWS * PANEL) * 4 + 3] = **patch;
        UNROLLED for (int i = 0; i < 2 * UNIT_ROWS; i++) unit[i / 2][i % 2] = copy[i];
    }
}
