// The numbers of an FP8 cache, which are E4M3: a sign, four bits of exponent and three of fraction.
#pragma once

#include "vector.h"

enum { FP8_REBIAS = (127 - 7) << 23 };

DEFINE_LOAD(load_fp8_run, fp8_run, uint8_t)

INLINE void from_fp8(fp8_run codes, element to[FP8_RUN]) {
#ifdef BFLOAT16
    fp8_to_bfloat16(codes, to);
#else
    uint16_t narrow[FP8_RUN];
    fp8_to_bfloat16(codes, narrow);
    UNROLLED_FOR (int i = 0; i < FP8_RUN; i += LANES) {
        words wide = from_halves(narrow + i) << 16;
        memcpy(to + i, &wide, sizeof wide);
    }
#endif
}

// Rounds to the nearest even, and saturates at the largest number.
INLINE bytes to_fp8(floats v) {
    floats magnitude = smaller(splat(448), (floats)((words)v & 0x7fffffff));
    words bits = (words)magnitude;
    words normal = (bits - FP8_REBIAS + 0x7ffff + (bits >> 20 & 1)) >> 20;
    // The last bit of 2^14 is worth as much as that of a subnormal, so this addition rounds to it.
    words subnormal = (words)(magnitude + 0x1p14f) - (words)splat(0x1p14f);
    words tiny = (words)(magnitude < 0x1p-6f), nan = (words)(v != v);
    words code = (subnormal & tiny) | (normal & ~tiny);
    return __builtin_convertvector(((code | nan) & 0x7f) | ((words)v >> 24 & 0x80), bytes);
}

// `to` needs room for a whole number of runs.
INLINE void read_fp8(const uint8_t *from, element *to, long count) {
    for (long i = 0; i < count; i += FP8_RUN) from_fp8(load_fp8_run(from + i, count - i), to + i);
}

INLINE void write_fp8(const element *from, uint8_t *to, long count, float factor) {
    for (long i = 0; i < count; i += LANES) {
        bytes whole = to_fp8(load(from + i, count - i) * factor), part = whole;
        if (count - i >= LANES) memcpy(to + i, &whole, sizeof whole);
        else memcpy(to + i, &part, count - i);
    }
}
