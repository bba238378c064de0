// Multiplies by a panel of integer codes without widening them to floats.
//
// Each *block* of 32 activations is rounded to integers that share a scale. They have 8 bits beside
// 4-bit weights, whose own error is far larger. Beside 8-bit weights they have 16, since 8 would
// double the error. A block's sum is exact, and blocks are added in order, so a token's result has
// the same bits in any batch.
#pragma once

#include "quantized.h"

enum { BLOCK = 32 };

struct block {
    float scale;
    float offset;  // what a zero point of 1 adds: minus the sum of the rounded activations
    // With 16 bits, each four activations are in the order 0, 2, 1, 3.
    uint32_t words[];
};

INLINE long block_bytes(enum code code) {
    return sizeof(struct block) + BLOCK * (code == INT8 ? 2 : 1);
}

// A block that holds a NaN or an infinity gets an `offset` of NaN, which reaches every result.
INLINE void round_block(const element *from, struct block *to, const enum code code) {
    const float top = code == INT8 ? 32767 : 127, rounder = 0x1.8p23f;
    const words lanes = __builtin_convertvector(LANE_NUMBERS, words);
    floats x[BLOCK / LANES], peaks = splat(0x1p-100f), sums = splat(0);
    UNROLLED_FOR (int i = 0; i < BLOCK / LANES; i++) {
        x[i] = load(from + i * LANES, LANES);
        peaks = larger(peaks, (floats)((words)x[i] & 0x7fffffff));
    }
    float peak = lane_max(peaks);
    UNROLLED_FOR (int i = 0; i < BLOCK / LANES; i++) {
        if (code == INT8) x[i] = permute(x[i], lanes ^ ((lanes ^ lanes >> 1) & 1) * 3);
        floats biased = multiply_add(x[i], splat(top / peak), splat(rounder));
        integers rounded = (integers)biased - (integers)splat(rounder);
        sums += biased - rounder;
        halves wide = to_halves(rounded);
        bytes narrow = to_bytes(rounded);
        if (code == INT8) memcpy((char *)to->words + i * sizeof wide, &wide, sizeof wide);
        else memcpy((char *)to->words + i * sizeof narrow, &narrow, sizeof narrow);
    }
    to->scale = peak * (1 / top);
    to->offset = -lane_sum(sums);
}

static void round_row(const element *from, char *to, long inputs, enum code code) {
    for (long at = 0; at < inputs; at += BLOCK, to += block_bytes(code)) {
        if (code == INT8) round_block(from + at, (struct block *)to, INT8);
        else round_block(from + at, (struct block *)to, INT4);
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

// Each word of codes goes with two words of activations.
INLINE words codes_of(words word, int part, const enum code code) {
    if (code == INT4) return (part ? word >> 4 : word) & 0x0f0f0f0f;
    return part ? (words)((word_halves)word >> 8) : word & 0x00ff00ff;
}

INLINE void multiply_blocks(const struct integer_product *p, const int rows, const enum code code) {
    const struct quantized weight = *p->weight;
    const int slices = BLOCK / codes_per_word(code);
    const slice *codes = (const slice *)(p->panel + weight.codes_at);
    const char *x = p->x, *ahead = p->ahead;
    const long stride = p->x_stride;
    floats sums[2 * INTEGER_TILE] = {0};

    for (long at = 0, group = 0; at < weight.depth; at += slices, x += block_bytes(code)) {
        for (long line = 0; line < p->ahead_step; line += 64) prefetch(ahead + line);
        ahead += p->ahead_step;

        dots totals[2 * INTEGER_TILE] = {0};
        UNROLLED_FOR (int i = 0; i < 2 * slices; i++) {
            slice word = codes[at + i / 2];
            words right[2] = {codes_of(word.low, i % 2, code), codes_of(word.high, i % 2, code)};
            UNROLLED_FOR (int row = 0; row < rows; row++) {
                words left = splat_word(((const struct block *)(x + row * stride))->words + i);
                UNROLLED_FOR (int half = 0; half < 2; half++) {
                    dots *total = &totals[2 * row + half];
                    *total = code == INT8 ? dot_halves(*total, right[half], left)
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
                integers total =
                    code == INT8 ? total_of_halves(totals[i]) : total_of_bytes(totals[i]);
                floats centered =
                    multiply_add(g.zeros, splat(block->offset), to_floats((words)total));
                sums[i] = multiply_add(centered, g.scales * block->scale, sums[i]);
            }
        }
    }
    UNROLLED_FOR (int i = 0; i < 2 * rows; i++) p->sums[i] = sums[i];
}

static __attribute__((noinline)) void multiply_integers(const struct integer_product *p,
                                                        long rows) {
#define ROWS(n)                                                                      \
    case n:                                                                          \
        if (n > INTEGER_TILE) break;                                                 \
        if (p->weight->code == INT8) multiply_blocks(p, min(n, INTEGER_TILE), INT8); \
        else multiply_blocks(p, min(n, INTEGER_TILE), INT4);                         \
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
