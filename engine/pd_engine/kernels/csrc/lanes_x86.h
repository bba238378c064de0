// The primitives of lanes.h for AVX2 and AVX-512.
#pragma once

#include <immintrin.h>

#ifdef AVX512

#define INTRINSIC(name) _mm512_##name
typedef __m512i integer_register;

static const floats LANE_NUMBERS = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE float lane_sum(floats v) { return _mm512_reduce_add_ps(v); }
INLINE float lane_max(floats v) { return _mm512_reduce_max_ps(v); }
INLINE floats permute(floats v, words lanes) { return _mm512_permutexvar_ps((__m512i)lanes, v); }

// Interleaving the two halves of the rows, once for each bit of a lane's number, transposes them.
INLINE void transpose(words square[LANES]) {
    const words order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    UNROLLED_FOR (int round = 1; round < LANES; round *= 2) {
        words zipped[LANES];
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            zipped[i] = (words)_mm512_permutex2var_epi32((__m512i)square[i / 2],
                                                         (__m512i)(order + i % 2 * 8),
                                                         (__m512i)square[i / 2 + LANES / 2]);
        UNROLLED_FOR (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
}

INLINE void zip_halves(words a, words b, words *low, words *high) {
    const words order = __builtin_convertvector(LANE_NUMBERS, words) * 0x10001 + (32 << 16);
    *low = (words)_mm512_permutex2var_epi16((__m512i)a, (__m512i)order, (__m512i)b);
    *high = (words)_mm512_permutex2var_epi16((__m512i)a, (__m512i)(order + 0x100010), (__m512i)b);
}

INLINE words from_bytes(const void *from) {
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}
INLINE words from_halves(const void *from) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE bytes to_bytes(integers v) { return __builtin_convertvector(v, bytes); }
INLINE halves to_halves(integers v) { return __builtin_convertvector(v, halves); }

#else

#define INTRINSIC(name) _mm256_##name
typedef __m256i integer_register;

static const floats LANE_NUMBERS = {0, 1, 2, 3, 4, 5, 6, 7};

INLINE floats permute(floats v, words lanes) { return _mm256_permutevar8x32_ps(v, (__m256i)lanes); }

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

// Only the first of its three rounds moves words between the halves of a register, which is slow.
INLINE void transpose(words square[LANES]) {
    __m256i rows[LANES], zipped[LANES];
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        __m256i upper = (__m256i)square[i], lower = (__m256i)square[i + 4];
        rows[i] = _mm256_inserti128_si256(upper, _mm256_castsi256_si128(lower), 1);
        rows[i + 4] = _mm256_permute2x128_si256(upper, lower, 0x31);
    }
    UNROLLED_FOR (int i = 0; i < LANES; i += 2) {
        zipped[i] = _mm256_unpacklo_epi32(rows[i], rows[i + 1]);
        zipped[i + 1] = _mm256_unpackhi_epi32(rows[i], rows[i + 1]);
    }
    UNROLLED_FOR (int i = 0; i < LANES; i += 2) {
        __m256i first = zipped[i / 4 * 4 + i % 4 / 2], second = zipped[i / 4 * 4 + i % 4 / 2 + 2];
        square[i] = (words)_mm256_unpacklo_epi64(first, second);
        square[i + 1] = (words)_mm256_unpackhi_epi64(first, second);
    }
}

INLINE void zip_halves(words a, words b, words *low, words *high) {
    __m256i first = _mm256_unpacklo_epi16((__m256i)a, (__m256i)b);
    __m256i second = _mm256_unpackhi_epi16((__m256i)a, (__m256i)b);
    *low = (words)_mm256_permute2x128_si256(first, second, 0x20);
    *high = (words)_mm256_permute2x128_si256(first, second, 0x31);
}

INLINE halves to_halves(integers v) {
    return (halves)_mm_packs_epi32(_mm256_castsi256_si128((__m256i)v),
                                   _mm256_extracti128_si256((__m256i)v, 1));
}
INLINE bytes to_bytes(integers v) {
    __m128i narrower = (__m128i)to_halves(v);
    return (bytes)_mm_cvtsi128_si64(_mm_packs_epi16(narrower, narrower));
}

#endif

INLINE floats splat(float value) { return INTRINSIC(set1_ps)(value); }
INLINE floats multiply_add(floats a, floats b, floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }
INLINE floats larger(floats a, floats b) { return INTRINSIC(max_ps)(a, b); }
INLINE floats smaller(floats a, floats b) { return INTRINSIC(min_ps)(a, b); }

INLINE words splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (words)INTRINSIC(set1_epi32)(word);
}

struct dots {
    integer_register lanes;
};

INLINE integers total_of_halves(dots sum) { return (integers)sum.lanes; }

#ifdef VNNI

INLINE dots dot_halves(dots sum, words codes, words x) {
    return (dots){INTRINSIC(dpwssd_epi32)(sum.lanes, (integer_register)codes, (integer_register)x)};
}
INLINE dots dot_bytes(dots sum, words codes, words x) {
    return (dots){INTRINSIC(dpbusd_epi32)(sum.lanes, (integer_register)codes, (integer_register)x)};
}
INLINE integers total_of_bytes(dots sum) { return (integers)sum.lanes; }

#else

// Left alone, the compiler reorders a run of integer additions into a tree, and runs out of
// registers for its leaves.
INLINE dots in_order(integer_register lanes) {
#ifndef EMULATED
    __asm__("" : "+v"(lanes));
#endif
    return (dots){lanes};
}

INLINE dots dot_halves(dots sum, words codes, words x) {
    integer_register products = INTRINSIC(madd_epi16)((integer_register)codes, (integer_register)x);
    return in_order(INTRINSIC(add_epi32)(sum.lanes, products));
}

// The sums stay in 16 bits, which hold 16 products of 15 and 127.
INLINE dots dot_bytes(dots sum, words codes, words x) {
    integer_register pairs = INTRINSIC(maddubs_epi16)((integer_register)codes, (integer_register)x);
    return in_order(INTRINSIC(add_epi16)(sum.lanes, pairs));
}
INLINE integers total_of_bytes(dots sum) {
    return (integers)INTRINSIC(madd_epi16)(sum.lanes, INTRINSIC(set1_epi16)(1));
}

#endif

// For a magnitude below 8, that byte of `table`. For any other, zero.
INLINE fp8_run if_subnormal(fp8_run magnitude, long long table) {
    return (fp8_run)_mm256_shuffle_epi8(_mm256_set1_epi64x(table), (__m256i)(magnitude + 0x78));
}

// The two bytes of each result are worked out apart. The tables hold the bits in which a subnormal
// differs from a normal number with the same code.
INLINE void fp8_to_bfloat16(fp8_run codes, uint16_t to[FP8_RUN]) {
    codes = (fp8_run)_mm256_permute4x64_epi64((__m256i)codes, 0xd8);  // The unpacking undoes this.
    fp8_run magnitude = codes & 0x7f, nan = (fp8_run)(magnitude == 0x7f);
    fp8_run low = (fp8_run)_mm256_slli_epi16((__m256i)codes, 4) & 0xf0;
    low ^= if_subnormal(magnitude, 0x10207040f0a01000);
    fp8_run high = ((magnitude >> 4) + 0x3c) ^ if_subnormal(magnitude, 0x0707073c);
    high |= (codes & 0x80) | nan;
    _mm256_storeu_si256((__m256i *)to, _mm256_unpacklo_epi8((__m256i)low, (__m256i)high));
    _mm256_storeu_si256((__m256i *)to + 1, _mm256_unpackhi_epi8((__m256i)low, (__m256i)high));
}
