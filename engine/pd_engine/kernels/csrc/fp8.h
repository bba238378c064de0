// The numbers of an FP8 cache, which are E4M3: a sign, four bits of exponent and three of fraction.
#pragma once

#include "vector.h"

typedef uint8_t bytes __attribute__((vector_size(LANES)));

// Codes are read 32 at a time with either instruction set.
enum { FP8_RUN = 32, FP8_REBIAS = (127 - 7) << 23 };
typedef uint8_t fp8_run __attribute__((vector_size(FP8_RUN)));

DEFINE_LOAD(load_fp8_run, fp8_run, uint8_t)

// For a magnitude below 8, that byte of `table`. For any other, zero.
INLINE fp8_run if_subnormal(fp8_run magnitude, long long table) {
    return (fp8_run)_mm256_shuffle_epi8(_mm256_set1_epi64x(table), (__m256i)(magnitude + 0x78));
}

// Every FP8 number is exactly a bfloat16, whose two bytes are worked out apart. The tables hold the
// bits in which a subnormal differs from a normal number with the same code.
INLINE void from_fp8(fp8_run codes, element to[FP8_RUN]) {
    codes = (fp8_run)_mm256_permute4x64_epi64((__m256i)codes, 0xd8);  // The unpacking undoes this.
    fp8_run magnitude = codes & 0x7f, nan = (fp8_run)(magnitude == 0x7f);
    fp8_run low = (fp8_run)_mm256_slli_epi16((__m256i)codes, 4) & 0xf0;
    low ^= if_subnormal(magnitude, 0x10207040f0a01000);
    fp8_run high = ((magnitude >> 4) + 0x3c) ^ if_subnormal(magnitude, 0x0707073c);
    high |= (codes & 0x80) | nan;
    __m256i halves[2] = {_mm256_unpacklo_epi8((__m256i)low, (__m256i)high),
                         _mm256_unpackhi_epi8((__m256i)low, (__m256i)high)};
    UNROLLED_FOR (int i = 0; i < 2; i++) {
#ifdef BFLOAT16
        _mm256_storeu_si256((__m256i *)to + i, halves[i]);
#else
        __m256i first = _mm256_cvtepu16_epi32(_mm256_castsi256_si128(halves[i]));
        __m256i second = _mm256_cvtepu16_epi32(_mm256_extracti128_si256(halves[i], 1));
        _mm256_storeu_si256((__m256i *)to + 2 * i, _mm256_slli_epi32(first, 16));
        _mm256_storeu_si256((__m256i *)to + 2 * i + 1, _mm256_slli_epi32(second, 16));
#endif
    }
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
