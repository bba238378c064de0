// The one matrix multiplication, which linear layers and both halves of attention are made of.
//
// A *panel* is PANEL rows of a matrix, transposed word by word. Multiplying by it reads memory
// once, front to back, and needs no sum across lanes, so one layout suits a batch of 1 and of
// 1,000. Each sum runs in the same order whatever the batch, so it has the same bits.
#pragma once

#include <stdbool.h>

#include "vector.h"

enum { PANEL = 2 * LANES };

// One word of each of a panel's rows.
typedef struct {
    words low, high;
} slice;

INLINE void pack_panel(const element *const rows[PANEL], long width, slice *panel) {
    for (int half = 0; half < 2; half++) {
        for (long at = 0; at < width; at += LANES * PER_WORD) {
            words square[LANES];
            UNROLLED_FOR (int i = 0; i < LANES; i++)
                square[i] = load_words(rows[half * LANES + i] + at, width - at);
            transpose(square);
            slice *to = panel + at / PER_WORD;
            UNROLLED_FOR (int i = 0; i < LANES; i++)
                if (at + i * PER_WORD < width) *(half ? &to[i].high : &to[i].low) = square[i];
        }
    }
}

// `sums[row * sums_stride + {0, 1}]` becomes, or grows by, that row of `x` times the panel.
struct product {
    const operand *x;
    long x_stride;
    const slice *panel;
    long depth;  // in words
    floats *sums;
    long sums_stride;
    bool accumulate;
    // Memory to fetch meanwhile, at `ahead_step` bytes for each slice multiplied.
    const char *ahead;
    long ahead_step;
};

// A `widened` panel holds operands, as `x` does, and so takes one pass.
INLINE void multiply_rows(const struct product *p, const int rows, const bool widened) {
    const int passes = widened ? 1 : PASSES, step = PER_WORD / PASSES * passes;
    floats low[TILE], high[TILE];
    UNROLLED_FOR (int row = 0; row < rows; row++) {
        low[row] = p->accumulate ? p->sums[row * p->sums_stride] : splat(0);
        high[row] = p->accumulate ? p->sums[row * p->sums_stride + 1] : splat(0);
    }
    const operand *x = p->x;
    const char *ahead = p->ahead;
    for (const slice *at = p->panel, *end = at + p->depth; at < end; at++, x += step) {
        prefetch(ahead);
        if (sizeof(slice) > 64) prefetch(ahead + 64);
        ahead += p->ahead_step;
        UNROLLED_FOR (int pass = 0; pass < passes; pass++) {
            slice right = {operands_of(at->low, pass), operands_of(at->high, pass)};
            if (widened) right = *at;
            UNROLLED_FOR (int row = 0; row < rows; row++) {
                words left = splat_word(x + row * p->x_stride + pass);
                low[row] = dot(low[row], right.low, left);
                high[row] = dot(high[row], right.high, left);
            }
        }
    }
    floats *sums = p->sums;
    long stride = p->sums_stride;
    UNROLLED_FOR (int row = 0; row < rows; row++) {
        sums[row * stride] = low[row];
        sums[row * stride + 1] = high[row];
    }
}

// The sums stay in registers only in a loop compiled for their exact number, from 1 to TILE.
INLINE void multiply_any_rows(const struct product *p, long rows, const bool widened) {
#define ROWS(n)                                                 \
    case n:                                                     \
        if (n <= TILE) multiply_rows(p, min(n, TILE), widened); \
        break;
    switch (rows) {
        ROWS(1)
        ROWS(2)
        ROWS(3)
        ROWS(4)
        ROWS(5)
        ROWS(6)
        ROWS(7)
        ROWS(8)
        ROWS(9)
        ROWS(10)
        ROWS(11)
        ROWS(12)
    }
#undef ROWS
}

static __attribute__((noinline)) void multiply(const struct product *p, long rows) {
    multiply_any_rows(p, rows, false);
}

static __attribute__((noinline)) void multiply_widened(const struct product *p, long rows) {
    if (PASSES == 1) multiply(p, rows);
    else multiply_any_rows(p, rows, true);
}
