// The primitives of lanes.h for NEON with its dot products, which came with Armv8.2.
#pragma once

#include <arm_neon.h>

static const floats LANE_NUMBERS = {0, 1, 2, 3};

INLINE floats splat(float value) { return vdupq_n_f32(value); }
INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats larger(floats a, floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE floats smaller(floats a, floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
INLINE float lane_sum(floats v) { return vaddvq_f32(v); }
INLINE float lane_max(floats v) { return vmaxvq_f32(v); }

INLINE words splat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return vdupq_n_u32(word);
}

INLINE floats permute(floats v, words lanes) {
    return (floats)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)(lanes * 0x04040404 + 0x03020100));
}

INLINE void transpose(words square[LANES]) {
    uint32x4x2_t even = vzipq_u32(square[0], square[2]), odd = vzipq_u32(square[1], square[3]);
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        square[2 * i] = vzip1q_u32(even.val[i], odd.val[i]);
        square[2 * i + 1] = vzip2q_u32(even.val[i], odd.val[i]);
    }
}

INLINE void zip_halves(words a, words b, words *low, words *high) {
    *low = (words)vzip1q_u16((uint16x8_t)a, (uint16x8_t)b);
    *high = (words)vzip2q_u16((uint16x8_t)a, (uint16x8_t)b);
}

INLINE words from_bytes(const void *from) {
    return vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8((uint8x16_t)splat_word(from)))));
}
INLINE words from_halves(const void *from) { return vmovl_u16((uint16x4_t)vld1_u8(from)); }
INLINE bytes to_bytes(integers v) { return __builtin_convertvector(v, bytes); }
INLINE halves to_halves(integers v) { return __builtin_convertvector(v, halves); }

INLINE void fp8_to_bfloat16(fp8_run codes, uint16_t to[FP8_RUN]) {
    const uint8x8_t low_bytes = vcreate_u8(0x60402000c0800000);  // of the eight subnormals
    const uint8x8_t high_bytes = vcreate_u8(0x3c3c3c3c3b3b3b00);
    UNROLLED_FOR (int i = 0; i < FP8_RUN; i += 8) {
        uint8x8_t code = vld1_u8((const uint8_t *)&codes + i), magnitude = code & 0x7f;
        // An index beyond a table leaves the byte of the normal number.
        uint8x8x2_t halves = {{vtbx1_u8(code << 4, low_bytes, magnitude),
                               vtbx1_u8((magnitude >> 4) + 0x3c, high_bytes, magnitude)}};
        halves.val[1] |= (code & 0x80) | (uint8x8_t)(magnitude == 0x7f);
        vst2_u8((uint8_t *)(to + i), halves);
    }
}

// A product of halves fills a whole lane, so their sums take two vectors until they are totalled.
struct dots {
    int32x4_t first, second;
};

INLINE dots dot_halves(dots sum, words codes, words x) {
    int16x8_t a = (int16x8_t)codes, b = (int16x8_t)x;
    return (dots){vmlal_s16(sum.first, vget_low_s16(a), vget_low_s16(b)),
                  vmlal_high_s16(sum.second, a, b)};
}
INLINE integers total_of_halves(dots sum) { return vpaddq_s32(sum.first, sum.second); }

INLINE dots dot_bytes(dots sum, words codes, words x) {
    return (dots){.first = vdotq_s32(sum.first, (int8x16_t)codes, (int8x16_t)x)};
}
INLINE integers total_of_bytes(dots sum) { return sum.first; }
