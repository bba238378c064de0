// All that differs between instruction sets and dtypes. The kernels are written once, on these.
//
// A *word* is the 32 bits that one lane multiplies at a time: one float32, or two bfloat16.
#pragma once

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 16") for

#ifdef AVX512
#define LANES 16
#define INTRINSIC(name) _mm512_##name
#else
#define LANES 8
#define INTRINSIC(name) _mm256_##name
#endif

#ifdef BFLOAT16
typedef uint16_t element;
#else
typedef float element;
#endif

// What the left side of a product is made of. AVX2 cannot multiply bfloat16, so that side is
// widened beforehand, and each word of the right side is multiplied in two *passes*.
#ifdef AVX512
typedef element operand;
#else
typedef float operand;
#endif

enum { PER_WORD = 4 / sizeof(element), PASSES = sizeof(operand) / sizeof(element) };

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef element elements __attribute__((vector_size(sizeof(element) * LANES)));

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }

INLINE floats splat(float value) { return INTRINSIC(set1_ps)(value); }
INLINE floats to_floats(words v) { return __builtin_convertvector((integers)v, floats); }
// These two return `b` where it is NaN.
INLINE floats larger(floats a, floats b) { return INTRINSIC(max_ps)(a, b); }
INLINE floats smaller(floats a, floats b) { return INTRINSIC(min_ps)(a, b); }

#ifdef AVX512

static const floats LANE_NUMBERS = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE float lane_sum(floats v) { return _mm512_reduce_add_ps(v); }
INLINE float lane_max(floats v) { return _mm512_reduce_max_ps(v); }

// Interleaves the lanes of `a` and `b`.
INLINE void zip(words a, words b, words *low, words *high) {
    const words order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    *low = (words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)order, (__m512i)b);
    *high = (words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(order + 8), (__m512i)b);
}

// The same for halves of lanes.
INLINE void zip_halves(words a, words b, words *low, words *high) {
    const words order = __builtin_convertvector(LANE_NUMBERS, words) * 0x10001 + (32 << 16);
    *low = (words)_mm512_permutex2var_epi16((__m512i)a, (__m512i)order, (__m512i)b);
    *high = (words)_mm512_permutex2var_epi16((__m512i)a, (__m512i)(order + 0x100010), (__m512i)b);
}

// These two read one unsigned number of 8 or of 16 bits for each lane.
INLINE words from_bytes(const void *from) {
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}
INLINE words from_halves(const void *from) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

#else

static const floats LANE_NUMBERS = {0, 1, 2, 3, 4, 5, 6, 7};

INLINE words from_bytes(const void *from) {
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}
INLINE words from_halves(const void *from) {
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE float lane_sum(floats v) {
    v += _mm256_permute2f128_ps(v, v, 1);
    v += _mm256_permute_ps(v, 0x4e);
    return v[0] + v[1];
}

INLINE float lane_max(floats v) {
    v = larger(v, _mm256_permute2f128_ps(v, v, 1));
    v = larger(v, _mm256_permute_ps(v, 0x4e));
    return larger(v, _mm256_permute_ps(v, 0xb1))[0];
}

INLINE void zip(words a, words b, words *low, words *high) {
    __m256i first = _mm256_unpacklo_epi32((__m256i)a, (__m256i)b);
    __m256i second = _mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
    *low = (words)_mm256_permute2x128_si256(first, second, 0x20);
    *high = (words)_mm256_permute2x128_si256(first, second, 0x31);
}

INLINE void zip_halves(words a, words b, words *low, words *high) {
    __m256i first = _mm256_unpacklo_epi16((__m256i)a, (__m256i)b);
    __m256i second = _mm256_unpackhi_epi16((__m256i)a, (__m256i)b);
    *low = (words)_mm256_permute2x128_si256(first, second, 0x20);
    *high = (words)_mm256_permute2x128_si256(first, second, 0x31);
}

#endif

#if !defined(BFLOAT16)

INLINE floats widen(elements v) { return v; }
INLINE elements narrow(floats v) { return v; }

#elif defined(AVX512)

INLINE floats widen(elements v) { return (floats)((words)_mm512_cvtepu16_epi32((__m256i)v) << 16); }
INLINE elements narrow(floats v) { return (elements)_mm512_cvtneps_pbh(v); }

#else

INLINE floats widen(elements v) { return (floats)((words)_mm256_cvtepu16_epi32((__m128i)v) << 16); }

INLINE elements narrow(floats v) {
    words ties_to_even = (words)v >> 16 & 1;
    __m256i rounded = (__m256i)(((words)v + 0x7fff + ties_to_even) >> 16);
    return (elements)_mm_packus_epi32(_mm256_castsi256_si128(rounded),
                                      _mm256_extracti128_si256(rounded, 1));
}

#endif

// The operands that one pass takes from each word.
INLINE words operands_of(words v, int pass) {
    return PASSES == 1 ? v : pass ? v & 0xffff0000 : v << 16;
}

// Adds to each lane of `sum` the products of the operands in that lane.
INLINE floats dot(floats sum, words a, words b) {
#if defined(AVX512) && defined(BFLOAT16)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    return INTRINSIC(fmadd_ps)((floats)a, (floats)b, sum);
#endif
}

// Defines a load that touches only the `count` values that exist, and reads the rest as zero.
#define DEFINE_LOAD(name, vector, scalar)                                            \
    INLINE vector name(const scalar *from, long count) {                             \
        vector whole, part;                                                          \
        if (__builtin_expect(count * (long)sizeof *from >= (long)sizeof whole, 1)) { \
            memcpy(&whole, from, sizeof whole);                                      \
            return whole;                                                            \
        }                                                                            \
        part = (vector){0};                                                          \
        if (count > 0) memcpy(&part, from, count * sizeof *from);                    \
        return part;                                                                 \
    }

DEFINE_LOAD(load_floats, floats, float)
DEFINE_LOAD(load_words, words, element)
DEFINE_LOAD(load_elements, elements, element)

INLINE floats load(const element *from, long count) { return widen(load_elements(from, count)); }

INLINE void store(element *to, long count, floats v) {
    elements whole = narrow(v), part = whole;
    if (__builtin_expect(count >= LANES, 1)) memcpy(to, &whole, sizeof whole);
    else if (count > 0) memcpy(to, &part, count * sizeof *to);
}

INLINE void store_operands(operand *to, floats v) {
    if (PASSES == 1) store((element *)to, LANES, v);
    else memcpy(to, &v, sizeof v);
}

INLINE void to_operands(const element *from, operand *to, long count) {
    for (long i = 0; i < count; i++) {
        uint32_t bits = 0;
        memcpy(&bits, from + i, sizeof *from);
        bits <<= 16 * (PASSES - 1);
        memcpy(to + i, &bits, sizeof *to);
    }
}

INLINE words splat_operands(const operand *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (words)INTRINSIC(set1_epi32)(word);
}

INLINE void transpose(words square[LANES]) {
    UNROLLED_FOR (int round = 1; round < LANES; round *= 2) {
        words zipped[LANES];
        UNROLLED_FOR (int i = 0; i < LANES / 2; i++)
            zip(square[i], square[i + LANES / 2], &zipped[2 * i], &zipped[2 * i + 1]);
        UNROLLED_FOR (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
}

// e^x to about one part in 10^7, as 2^n * e^r with |r| <= ln(2) / 2. Exactly zero far below -87.
INLINE floats exponential(floats x) {
    const float rounder = 0x1.8p23f + 127;  // leaves n, with a float's bias, in the low bits
    x = smaller(splat(88), larger(splat(-88), x));
    floats biased = x * 1.44269504f + rounder, n = biased - rounder;
    floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    floats series = splat(1.0f / 720);
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1;
    series = series * r + 1;
    return series * (floats)((words)biased << 23);
}
