// Multiplies by a panel of a quantized weight, which native_quantized.py packs, in floats.
//
// A panel holds its scales and its zero points, group by group, then its rows' factors, and then
// its codes in slices, as a plain panel holds its weights. A word has four consecutive 8-bit codes
// of one row. With 4 bits it has eight: four in the low halves of its bytes, and the next four in
// the high halves. So one mask makes a word an operand of the instructions that multiply bytes.
//
// Each weight is widened to the same number and added in the same order however many tokens there
// are, so a token's result has the same bits in any batch.
#pragma once

#include "panel.h"

// The orders are those of scheme.py's `Code` and `SCALE_DTYPES`.
enum code { INT8, INT4, FP8, FP4 };
enum scale_type { SCALE_FLOAT32, SCALE_FLOAT16, SCALE_BFLOAT16, SCALE_FP8, SCALE_EXPONENT };

struct quantized {
    long code, scale_type;
    long depth;  // slices in a panel
    // The fewest that integer.h may round activations to, or 0 if it does not multiply this weight.
    long activation_bits;
    // In bytes, within a panel. The scales come first, so 0 means that there is no such part.
    long zeros_at, factors_at, codes_at, panel_bytes;
    const char *panels;
    const int32_t *group_ends;  // in slices
    // The input that each code multiplies, or -1 for padding. NULL if they are all in order.
    const int32_t *columns;
};

enum {
    // For more tokens than this, weights are widened into the level 1 cache, a stretch at a time.
    DIRECT_ROWS = 2,
    STRETCH_COLUMNS = 128,
    OPERANDS_PER_WORD = 4 / sizeof(operand),
    CODES_AHEAD_BYTES = 4 << 10,
};

INLINE int codes_per_word(enum code code) { return code == INT8 || code == FP8 ? 4 : 8; }

// Widens the small float that is in the top bits of each lane. It makes no subnormal float32 on the
// way, since multiplying one takes some CPUs over a hundred cycles.
INLINE floats small_float(words top, const int exponent_bits, const int mantissa_bits) {
    const uint32_t bias = (1 << (exponent_bits - 1)) - 1;
    const uint32_t mask = ((1 << (exponent_bits + mantissa_bits)) - 1) << (23 - mantissa_bits);
    floats normal = (floats)((top >> (8 - exponent_bits) & mask) + ((127 - bias) << 23));
    floats subnormal = normal + normal - 1.0f / (1 << (bias - 1));
    return (floats)((words)smaller(normal, subnormal) | (top & 0x80000000));
}

// Of half a panel's rows. `index` counts such halves.
INLINE floats load_scales(const char *scales, enum scale_type type, long index) {
    switch (type) {
        case SCALE_FLOAT32: return load_floats((const float *)scales + index * LANES, LANES);
        case SCALE_FLOAT16:
            return small_float(from_halves(scales + index * 2 * LANES) << 16, 5, 10);
        case SCALE_BFLOAT16: return (floats)(from_halves(scales + index * 2 * LANES) << 16);
        case SCALE_FP8: return small_float(from_bytes(scales + index * LANES) << 24, 4, 3);
        default: return (floats)(from_bytes(scales + index * LANES) << 23);
    }
}

struct group {
    floats scales, zeros;
};

INLINE struct group load_group(const struct quantized *weight, const char *panel, long group,
                               int half, const enum code code) {
    struct group loaded = {load_scales(panel, weight->scale_type, 2 * group + half),
                           splat(code == INT8 ? 128 : 8)};
    if (weight->factors_at)
        loaded.scales *=
            load_floats((const float *)(panel + weight->factors_at) + half * LANES, LANES);
    if (weight->zeros_at)
        loaded.zeros = to_floats(from_bytes(panel + weight->zeros_at + (2 * group + half) * LANES));
    return loaded;
}

INLINE floats weights_at(words codes, int column, struct group group, const enum code code) {
    const int bits = 32 / codes_per_word(code), shift = column % 4 * 8 + column / 4 * 4;
    if (code == FP8) return small_float(codes << (24 - shift), 4, 3) * group.scales;
    if (code == FP4) return small_float(codes << (28 - shift), 2, 1) * group.scales;
    return (to_floats(codes >> shift & ((1 << bits) - 1)) - group.zeros) * group.scales;
}

INLINE words operands_at(words codes, int column, struct group group, const enum code code) {
    floats first = weights_at(codes, column, group, code);
    if (OPERANDS_PER_WORD == 1) return (words)first;
    floats second = weights_at(codes, column + 1, group, code);
    return (words)widen(narrow(first)) >> 16 | (words)widen(narrow(second));
}

// Some of a panel's slices, on their way to `staged` or straight into `sums`.
struct stretch {
    const struct quantized *weight;
    const char *panel;
    long start, end;
    long group;  // no later than that of `start`
    slice *staged;
    const operand *x;  // at the column of `start`
    long x_stride;
    floats *sums;
};

// With no rows it stages the weights.
INLINE void widen_stretch(struct stretch *s, const enum code code, const int rows) {
    const struct quantized *weight = s->weight;
    const slice *codes = (const slice *)(s->panel + weight->codes_at);
    const long step = weight->panel_bytes / weight->depth + 1, stride = s->x_stride;
    const char *ahead = s->panel + s->start * step + CODES_AHEAD_BYTES;
    const operand *x = s->x;
    slice *staged = s->staged;
    floats sums[2 * DIRECT_ROWS];
    UNROLLED_FOR (int i = 0; i < 2 * rows; i++) sums[i] = s->sums[i];

    long group = s->group;
    for (long at = s->start; at < s->end;) {
        while (weight->group_ends[group] <= at) group++;
        struct group low = load_group(weight, s->panel, group, 0, code);
        struct group high = load_group(weight, s->panel, group, 1, code);
        for (long end = min(weight->group_ends[group], s->end); at < end; at++, ahead += step) {
            for (unsigned line = 0; line <= sizeof(slice); line += 64) prefetch(ahead + line);
            slice word = codes[at];
            UNROLLED_FOR (int i = 0; i < codes_per_word(code); i += OPERANDS_PER_WORD) {
                slice right = {operands_at(word.low, i, low, code),
                               operands_at(word.high, i, high, code)};
                if (!rows) *staged++ = right;
                UNROLLED_FOR (int row = 0; row < rows; row++) {
                    words left = splat_word(x + row * stride + i);
                    sums[2 * row] = dot(sums[2 * row], right.low, left);
                    sums[2 * row + 1] = dot(sums[2 * row + 1], right.high, left);
                }
            }
            if (rows) x += codes_per_word(code);
        }
    }
    s->group = group;
    UNROLLED_FOR (int i = 0; i < 2 * rows; i++) s->sums[i] = sums[i];
}

static __attribute__((noinline)) void run_stretch(struct stretch *s, long rows) {
#define CODE(code)                                \
    case code:                                    \
        if (rows == 0) widen_stretch(s, code, 0); \
        if (rows == 1) widen_stretch(s, code, 1); \
        if (rows == 2) widen_stretch(s, code, 2); \
        break;
    switch (s->weight->code) {
        CODE(INT8)
        CODE(INT4)
        CODE(FP8)
        CODE(FP4)
    }
#undef CODE
}

// Sets two vectors of `sums` for each row of `x`.
static void multiply_quantized(const struct quantized *weight, long panel, const operand *x,
                               long x_stride, long rows, floats *sums) {
    memset(sums, 0, rows * 2 * sizeof *sums);
    slice staged[STRETCH_COLUMNS / OPERANDS_PER_WORD];
    operand gathered[TILE][STRETCH_COLUMNS];
    bool direct = rows <= DIRECT_ROWS;
    long per_word = codes_per_word(weight->code);
    long length = direct && !weight->columns ? weight->depth : STRETCH_COLUMNS / per_word;
    struct stretch s = {.weight = weight,
                        .panel = weight->panels + panel * weight->panel_bytes,
                        .staged = staged,
                        .sums = sums};

    for (; s.start < weight->depth; s.start = s.end) {
        s.end = min(s.start + length, weight->depth);
        long first = s.start * per_word, columns = (s.end - s.start) * per_word;
        if (!direct) run_stretch(&s, 0);
        for (long row = 0, tiles = ceil_div(rows, TILE); tiles; tiles--) {
            long count = ceil_div(rows - row, tiles);
            s.x = x + row * x_stride + first, s.x_stride = x_stride;
            if (weight->columns) {
                for (long i = 0; i < columns; i++) {
                    long column = weight->columns[first + i];
                    for (long j = 0; j < count; j++)
                        gathered[j][i] = column < 0 ? 0 : x[(row + j) * x_stride + column];
                }
                s.x = gathered[0], s.x_stride = STRETCH_COLUMNS;
            }
            struct product p = {.x = s.x,
                                .x_stride = s.x_stride,
                                .panel = staged,
                                .depth = columns / OPERANDS_PER_WORD,
                                .sums = sums + 2 * row,
                                .sums_stride = 2,
                                .accumulate = true,
                                .ahead = (const char *)staged};
            if (direct) run_stretch(&s, count);
            else multiply_widened(&p, count);
            row += count;
        }
    }
}
