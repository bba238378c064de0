// The numbers of an FP8 cache, which are E4M3: a sign, four bits of exponent and three of fraction.
#pragma once

#include "vector.h"

typedef uint8_t bytes __attribute__((vector_size(LANES)));

DEFINE_LOAD(load_bytes, bytes, uint8_t)

enum { FP8_NAN = 0x7f, FP8_REBIAS = (127 - 7) << 23 };

// Every FP8 number is exactly a bfloat16, so nothing is rounded.
INLINE elements from_fp8(bytes codes) {
#ifdef AVX512
    words bits = (words)_mm512_cvtepi8_epi32((__m128i)codes);
#else
    words bits = (words)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)codes));
#endif
    words magnitude = bits & 0x7f;
    floats normal = (floats)((magnitude << 20) + FP8_REBIAS);
    // A subnormal has no leading one, and only for those is the second of these the smaller.
    words v = (words)smaller(normal, 2 * normal - 0x1p-6f);
    v |= (words)(magnitude == FP8_NAN) | (bits & 0x80000000);
#if !defined(BFLOAT16)
    return (floats)v;
#elif defined(AVX512)
    return (elements)_mm512_cvtepi32_epi16((__m512i)(v >> 16));
#else
    __m256i high = (__m256i)(v >> 16);
    return (elements)_mm_packus_epi32(_mm256_castsi256_si128(high),
                                      _mm256_extracti128_si256(high, 1));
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

INLINE void read_fp8(const uint8_t *from, element *to, long count) {
    for (long i = 0; i < count; i += LANES) {
        elements whole = from_fp8(load_bytes(from + i, count - i)), part = whole;
        if (count - i >= LANES) memcpy(to + i, &whole, sizeof whole);
        else memcpy(to + i, &part, (count - i) * sizeof *to);
    }
}

INLINE void write_fp8(const element *from, uint8_t *to, long count, float factor) {
    for (long i = 0; i < count; i += LANES) {
        bytes whole = to_fp8(load(from + i, count - i) * factor), part = whole;
        if (count - i >= LANES) memcpy(to + i, &whole, sizeof whole);
        else memcpy(to + i, &part, count - i);
    }
}
