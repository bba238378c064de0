// What module.c asks of each build of kernels.c. A `void *` points at elements of that build's
// dtype, and sizes and strides count elements.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Attention keeps its scratch space on the stack.
enum { MAX_HEAD_SIZE = 1024 };
// So do routing and the experts. expert_options.py has the same figure.
enum { MAX_EXPERTS = 1024 };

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
    bool gelu;       // the gate's activation, in place of SiLU
    bool quantized;  // then `packed` is a `struct quantized`
    bool float_out;  // `out` is float32, whatever the dtype
};

struct look_up_job {
    const int32_t *ids;
    const void *packed;
    void *out;  // [tokens, width]
    long tokens, rows, width;
    bool quantized;
};

// `x`, `residual` and `out` are [tokens, heads, width], with the same token stride.
struct norm_job {
    const void *x;
    void *residual;  // or NULL
    const void *weight;
    void *out;  // may be `x`
    long tokens, heads, width, token_stride;
    float eps;
    bool float_weight;  // the weight is float32, whatever the dtype
};

struct add_job {
    const void *x;  // [tokens, width]
    void *residual;
    long tokens, width;
};

struct heads_job {
    const void *x;  // [tokens, heads, size]
    const void *packed;
    void *out;  // [tokens, heads, outputs + size - inputs], contiguous
    long tokens, heads, size, token_stride, outputs, inputs;
};

struct rotate_job {
    void *x;  // [tokens, heads, head_size]
    const int32_t *positions;
    const float *rope;  // [rope_positions, head_size]
    long tokens, heads, head_size, token_stride, head_stride, rope_positions;
    bool interleaved;
};

// One layer's view of the KV cache.
struct cache {
    void *data;
    long blocks, kv_heads, block_size, head_size;
    long block_stride, head_stride, value_offset;  // a latent's values are at offset 0
    long fp8;
};

struct store_job {
    const void *keys, *values;  // [tokens, kv_heads, head_size]; a latent has no values
    const int32_t *slots;
    long tokens, key_stride, value_stride;
    float key_factor, value_factor;  // for an FP8 cache
    struct cache cache;
};

// What attention reads of interface.py's `Batch`.
struct batch {
    const int32_t *query_starts, *lengths, *block_tables;
    long tokens, sequences, table_width;
};

struct attend_job {
    const void *queries;  // [tokens, heads, head_size]
    void *out;            // [tokens, heads, value_size], contiguous
    // The rest are those of attention_options.py, and are zero or NULL if they are unset.
    const float *sinks, *query_scales;
    long heads, token_stride, value_size, window, scaled_positions;
    bool chunked;
    float scale, soft_cap, value_scale;
    struct cache cache;
    struct batch batch;
};

struct router_job {
    const void *x;       // [tokens, width]
    const void *weight;  // [experts, width]
    const void *bias;    // or NULL
    float *logits;       // [tokens, experts]
    long tokens, experts, width;
};

// expert_options.py's `Routing` explains the options.
struct route_job {
    const float *logits;          // [tokens, experts]
    const float *selection_bias;  // or NULL
    int32_t *numbers;             // [tokens, chosen]
    float *weights;               // the same
    long tokens, experts, chosen, groups, chosen_groups, group_leaders;
    bool sigmoid, normalized;
    float scale;
};

// The experts that a rank holds of one layer. native_experts.py lays it out.
struct expert_layer {
    long first, count, hidden, width;
    long weighs_inputs;  // and the rest of expert_options.py's `Gating`
    float sharpness, offset, limit;
    struct {
        const void *packed, *bias;
        long quantized;
    } matrices[][2];  // each expert's gate above its up, and its down
};

struct experts_job {
    const void *x;           // [tokens, hidden]
    const int32_t *numbers;  // [tokens, chosen]
    const float *weights;    // the same
    const struct expert_layer *layer;
    void *out;  // as `x`
    // Scratch, for each choice: an index, and a row of any matrix's inputs and of its outputs.
    void *rows, *inputs, *outputs;
    long tokens, chosen;
};

struct kernels {
    int panel;  // rows of a weight that are packed together
    int element_bytes;
    void (*pack)(const struct pack_job *);
    void (*linear)(const struct linear_job *);
    void (*norm)(const struct norm_job *);
    void (*add)(const struct add_job *);
    void (*rotate)(const struct rotate_job *);
    void (*store)(const struct store_job *);
    void (*attend)(const struct attend_job *);
    void (*router_logits)(const struct router_job *);
    void (*route)(const struct route_job *);
    void (*experts)(const struct experts_job *);
    void (*linear_heads)(const struct heads_job *);
    void (*look_up)(const struct look_up_job *);
};
