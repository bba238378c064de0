// The model's dtype in vectors. The kernels are written once, on these and on lanes.h.
//
// A *word* is the 32 bits that one lane multiplies at a time: one float32, or two bfloat16.
#pragma once

#include "lanes.h"

#ifdef BFLOAT16
typedef uint16_t element;
#else
typedef float element;
#endif

// What the left side of a product is made of. Most CPUs cannot multiply bfloat16, so that side is
// widened beforehand, and each word of the right side is multiplied in two *passes*.
#ifdef DOT_BFLOAT16
typedef element operand;
#else
typedef float operand;
#endif

enum { PER_WORD = 4 / sizeof(element), PASSES = sizeof(operand) / sizeof(element) };

typedef element elements __attribute__((vector_size(sizeof(element) * LANES)));

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }

INLINE floats to_floats(words v) { return __builtin_convertvector((integers)v, floats); }

// Asks for a line of memory in the level 2 cache.
INLINE void prefetch(const void *line) { __builtin_prefetch(line, 0, 2); }

#ifndef BFLOAT16

INLINE floats widen(elements v) { return v; }
INLINE elements narrow(floats v) { return v; }

#else

INLINE floats widen(elements v) { return (floats)(from_halves(&v) << 16); }

INLINE elements narrow(floats v) {
#ifdef DOT_BFLOAT16
    return (elements)_mm512_cvtneps_pbh(v);
#else
    words ties_to_even = (words)v >> 16 & 1;
    return to_halves((integers)((words)v + 0x7fff + ties_to_even) >> 16);
#endif
}

#endif

// The operands that one pass takes from each word.
INLINE words operands_of(words v, int pass) {
    return PASSES == 1 ? v : pass ? v & 0xffff0000 : v << 16;
}

// Adds to each lane of `sum` the products of the operands in that lane.
INLINE floats dot(floats sum, words a, words b) {
#ifdef DOT_BFLOAT16
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    return multiply_add((floats)a, (floats)b, sum);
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

INLINE void store_floats(float *to, long count, floats whole) {
    floats part = whole;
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
