// What module.c asks of each build of kernels.c. A `void *` points at elements of that build's
// dtype, and sizes and strides count elements.
#pragma once

#include <stdint.h>

// Attention keeps its scratch space on the stack.
enum { MAX_HEAD_SIZE = 512 };

struct pack_job {
    const void *weight;  // [outputs, inputs]
    const void *up;      // the same, when `weight` is the gate of a gated linear; else NULL
    void *packed;
    long outputs, inputs;
};

struct linear_job {
    const void *x;  // [tokens, inputs], where a row is a whole number of 32-bit words
    const void *packed;
    const void *bias;  // or NULL
    void *out;
    float *scratch;  // [tokens, inputs]
    long tokens, outputs, inputs;
    int gated;
};

struct norm_job {
    const void *x;
    void *residual;  // or NULL
    const void *weight;
    void *out;
    long rows, width;
    float eps;
};

// The fields of interface.py's `Batch`.
struct batch {
    const int32_t *positions, *slots, *query_starts, *lengths, *block_tables;
    long tokens, sequences, table_width;
};

struct cache {
    void *data;
    long blocks, kv_heads, block_size, head_size;
    long block_stride, head_stride, value_offset;
};

struct attention_job {
    void *qkv;
    const float *rope;
    void *out;
    long heads, rope_positions;
    struct cache cache;
    struct batch batch;
};

// The fields of interface.py's `Layer`. What it lacks is NULL.
struct layer {
    const void *attention_norm, *qkv, *qkv_bias, *query_norm, *key_norm, *output, *output_bias;
    const void *mlp_norm, *gate_up, *down;
};

struct layers_job {
    const struct layer *layers;
    long count, width, inner_width, cache_stride;
    float eps;
    void *residual, *x;              // [tokens, width]
    void *inner;                     // [tokens, inner_width]
    float *scratch;                  // [tokens, the most inputs of any weight]
    struct attention_job attention;  // the first layer's
};

struct kernels {
    int panel;  // rows of a weight that are packed together
    void (*pack)(const struct pack_job *);
    void (*linear)(const struct linear_job *);
    void (*norm)(const struct norm_job *);
    void (*attention)(const struct attention_job *);
    void (*layers)(const struct layers_job *);
};

extern const struct kernels avx512_bfloat16, avx512_float32, avx2_bfloat16, avx2_float32;
