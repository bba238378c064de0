// Multiplies by a panel of integer codes without widening them to floats.
//
// Each *block* of 32 activations is rounded to integers that share a scale. A block's sum is exact,
// and blocks are added in order, so a token's result has the same bits in any batch.
#pragma once

#include "quantized.h"

enum { BLOCK = 32 };

struct block {
    float scale;
    float offset;  // what a zero point of 1 adds: minus the sum of the rounded activations
    // With 16 bits, each four activations are in the order 0, 2, 1, 3.
    uint32_t words[];
};

// The bits of a weight's codes, by those of the activations.
enum widths { W4A8, W8A8, W8A16 };

INLINE enum widths widths_of(const struct quantized *weight) {
    if (weight->code == INT4) return W4A8;
    return weight->activation_bits == 8 && LARGEST_DOT_CODE == 255 ? W8A8 : W8A16;
}

INLINE long block_bytes(bool wide) { return sizeof(struct block) + BLOCK * (wide ? 2 : 1); }

// A block that holds a NaN or an infinity gets an `offset` of NaN, which reaches every result.
INLINE void round_block(const element *from, struct block *to, const bool wide) {
    const float top = wide ? 32767 : 127, rounder = 0x1.8p23f;
    const words lanes = __builtin_convertvector(LANE_NUMBERS, words);
    floats x[BLOCK / LANES], peaks = splat(0x1p-100f), sums = splat(0);
    UNROLLED_FOR (int i = 0; i < BLOCK / LANES; i++) {
        x[i] = load(from + i * LANES, LANES);
        peaks = larger(peaks, (floats)((words)x[i] & 0x7fffffff));
    }
    float peak = lane_max(peaks);
    UNROLLED_FOR (int i = 0; i < BLOCK / LANES; i++) {
        if (wide) x[i] = permute(x[i], lanes ^ ((lanes ^ lanes >> 1) & 1) * 3);
        floats biased = multiply_add(x[i], splat(top / peak), splat(rounder));
        integers rounded = (integers)biased - (integers)splat(rounder);
        sums += biased - rounder;
        halves in_16 = to_halves(rounded);
        bytes in_8 = to_bytes(rounded);
        if (wide) memcpy((char *)to->words + i * sizeof in_16, &in_16, sizeof in_16);
        else memcpy((char *)to->words + i * sizeof in_8, &in_8, sizeof in_8);
    }
    to->scale = peak * (1 / top);
    to->offset = -lane_sum(sums);
}

static void round_row(const element *from, char *to, long inputs, bool wide) {
    for (long at = 0; at < inputs; at += BLOCK, to += block_bytes(wide)) {
        if (wide) round_block(from + at, (struct block *)to, true);
        else round_block(from + at, (struct block *)to, false);
    }
}

// `sums[2 * row + {0, 1}]` becomes that row of `x` times the panel.
struct integer_product {
    const struct quantized *weight;
    const char *panel;
    const char *x;
    long x_stride;  // in bytes
    floats *sums;
    // Memory to fetch meanwhile, at `ahead_step` bytes for each block multiplied.
    const char *ahead;
    long ahead_step;
};

// The codes of a word that go with one word of activations.
INLINE words codes_of(words word, int part, const enum widths widths) {
    if (widths == W8A8) return word;
    if (widths == W4A8) return (part ? word >> 4 : word) & 0x0f0f0f0f;
    return part ? (words)((word_halves)word >> 8) : word & 0x00ff00ff;
}

INLINE void multiply_blocks(const struct integer_product *p, const int rows,
                            const enum widths widths) {
    const struct quantized weight = *p->weight;
    const enum code code = widths == W4A8 ? INT4 : INT8;
    const bool wide = widths == W8A16;
    const int slices = BLOCK / codes_per_word(code), parts = widths == W8A8 ? 1 : 2;
    const slice *codes = (const slice *)(p->panel + weight.codes_at);
    const char *x = p->x, *ahead = p->ahead;
    const long stride = p->x_stride;
    floats sums[2 * INTEGER_TILE] = {0};

    for (long at = 0, group = 0; at < weight.depth; at += slices, x += block_bytes(wide)) {
        for (long line = 0; line < p->ahead_step; line += 64) prefetch(ahead + line);
        ahead += p->ahead_step;

        dots totals[2 * INTEGER_TILE] = {0};
        UNROLLED_FOR (int i = 0; i < parts * slices; i++) {
            slice word = codes[at + i / parts];
            words right[2] = {codes_of(word.low, i % parts, widths),
                              codes_of(word.high, i % parts, widths)};
            UNROLLED_FOR (int row = 0; row < rows; row++) {
                words left = splat_word(((const struct block *)(x + row * stride))->words + i);
                UNROLLED_FOR (int half = 0; half < 2; half++) {
                    dots *total = &totals[2 * row + half];
                    *total = wide ? dot_halves(*total, right[half], left)
                                  : dot_bytes(*total, right[half], left);
                }
            }
        }

        while (weight.group_ends[group] <= at) group++;
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            struct group g = load_group(&weight, p->panel, group, half, code);
            UNROLLED_FOR (int row = 0; row < rows; row++) {
                const struct block *block = (const struct block *)(x + row * stride);
                const int i = 2 * row + half;
                integers total = wide ? total_of_halves(totals[i]) : total_of_bytes(totals[i]);
                floats centered =
                    multiply_add(g.zeros, splat(block->offset), to_floats((words)total));
                sums[i] = multiply_add(centered, g.scales * block->scale, sums[i]);
            }
        }
    }
    UNROLLED_FOR (int i = 0; i < 2 * rows; i++) p->sums[i] = sums[i];
}

INLINE void multiply_any_blocks(const struct integer_product *p, long rows,
                                const enum widths widths) {
#define ROWS(n)                                                                  \
    case n:                                                                      \
        if (n <= INTEGER_TILE) multiply_blocks(p, min(n, INTEGER_TILE), widths); \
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
    }
#undef ROWS
}

static __attribute__((noinline)) void multiply_integers(const struct integer_product *p,
                                                        long rows) {
    switch (widths_of(p->weight)) {
        case W4A8: return multiply_any_blocks(p, rows, W4A8);
        case W8A8: return multiply_any_blocks(p, rows, W8A8);
        case W8A16: return multiply_any_blocks(p, rows, W8A16);
    }
}
