// The vector types, and the primitives that each instruction set defines on them.
//
// setup.py defines one of AVX2, AVX512 and NEON. An x86 build may add VNNI, which multiplies
// integers faster, and DOT_BFLOAT16, which multiplies bfloat16 without widening it.
#pragma once

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 16") for

// The tiles are the numbers of tokens whose sums fit in registers at once.
#if defined(AVX512)
enum { LANES = 16, TILE = 12, INTEGER_TILE = 8 };
#elif defined(AVX2)
enum { LANES = 8, TILE = 6, INTEGER_TILE = 6 };
#else
enum { LANES = 4, TILE = 12, INTEGER_TILE = 5 };
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint16_t word_halves __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(LANES)));

enum { FP8_RUN = 32 };
typedef uint8_t fp8_run __attribute__((vector_size(FP8_RUN)));

INLINE floats splat(float value);
INLINE words splat_word(const void *from);
// `a * b + c`, rounded once.
INLINE floats multiply_add(floats a, floats b, floats c);
// These two return `b` where either is NaN.
INLINE floats larger(floats a, floats b);
INLINE floats smaller(floats a, floats b);
INLINE float lane_sum(floats v);
INLINE float lane_max(floats v);
INLINE floats permute(floats v, words lanes);
INLINE void transpose(words square[LANES]);
// Interleaves the halves of the lanes of `a` and `b`.
INLINE void zip_halves(words a, words b, words *low, words *high);
// These two read one unsigned number of 8 or of 16 bits for each lane.
INLINE words from_bytes(const void *from);
INLINE words from_halves(const void *from);
// These two keep the low bits of each lane, which must fit as a signed number.
INLINE bytes to_bytes(integers v);
INLINE halves to_halves(integers v);
// Every E4M3 number is exactly a bfloat16.
INLINE void fp8_to_bfloat16(fp8_run codes, uint16_t to[FP8_RUN]);

// Sums of integer products, in whatever form the instructions leave them. They start as zeros.
typedef struct dots dots;
// Adds the products of each lane's two signed halves.
INLINE dots dot_halves(dots sum, words codes, words x);
INLINE integers total_of_halves(dots sum);
#ifdef VNNI
enum { LARGEST_DOT_CODE = 255 };
#else
enum { LARGEST_DOT_CODE = 15 };
#endif
// Adds the products of each lane's four bytes, at most eight times. `codes` are from 0 to
// LARGEST_DOT_CODE, and `x` from -127 to 127.
INLINE dots dot_bytes(dots sum, words codes, words x);
INLINE integers total_of_bytes(dots sum);

#ifdef NEON
#include "lanes_neon.h"
#else
#include "lanes_x86.h"
#endif
