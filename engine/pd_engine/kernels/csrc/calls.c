// Turns a call into its kernel's job. Python has checked shapes and dtypes, and the indices that
// the tensors hold are checked here.
#include "calls.h"

#include <stddef.h>

static void *tensor(const struct call *call, const struct step *step, int i) {
    return (void *)(step->buffers[call->buffers[i]] + call->offsets[i]);
}

#define TENSOR(i) tensor(call, step, i)
#define SIZE(i) call->sizes[i]
#define SCALAR(i) call->scalars[i]

static struct cache layer_cache(const struct kernels *kernels, const struct call *call,
                                const struct step *step) {
    struct cache cache = step->cache;
    long elements = call->cache_layer * step->cache_layer_stride;
    cache.data = (char *)cache.data + elements * (cache.fp8 ? 1 : kernels->element_bytes);
    return cache;
}

union job {
    struct linear_job linear;
    struct norm_job norm;
    struct add_job add;
    struct rotate_job rotate;
    struct store_job store;
    struct attend_job attend;
    struct router_job router;
    struct route_job route;
    struct experts_job experts;
    struct heads_job heads;
    struct look_up_job look_up;
};

static union job job_of(const struct kernels *kernels, const struct call *call,
                        const struct step *step) {
    long tokens = step->tokens;
    switch ((enum operation)call->operation) {
        case LINEAR:
            return (union job){.linear = {.x = TENSOR(0),
                                          .out = TENSOR(1),
                                          .scratch = TENSOR(2),
                                          .packed = TENSOR(3),
                                          .bias = TENSOR(4),
                                          .tokens = tokens,
                                          .outputs = SIZE(0),
                                          .inputs = SIZE(1),
                                          .gated = SIZE(2),
                                          .gelu = SIZE(3),
                                          .quantized = SIZE(4),
                                          .float_out = SIZE(5)}};
        case NORM:
            return (union job){.norm = {.x = TENSOR(0),
                                        .out = TENSOR(1),
                                        .residual = TENSOR(2),
                                        .weight = TENSOR(3),
                                        .tokens = tokens,
                                        .heads = SIZE(0),
                                        .width = SIZE(1),
                                        .token_stride = SIZE(2),
                                        .float_weight = SIZE(3),
                                        .eps = SCALAR(0)}};
        case ADD:
            return (union job){
                .add = {.x = TENSOR(0), .residual = TENSOR(1), .tokens = tokens, .width = SIZE(0)}};
        case ROTATE:
            return (union job){.rotate = {.x = TENSOR(0),
                                          .positions = TENSOR(1),
                                          .rope = TENSOR(2),
                                          .tokens = tokens,
                                          .heads = SIZE(0),
                                          .head_size = SIZE(1),
                                          .token_stride = SIZE(2),
                                          .head_stride = SIZE(3),
                                          .rope_positions = SIZE(4),
                                          .interleaved = SIZE(5)}};
        case STORE:
            return (union job){.store = {.keys = TENSOR(0),
                                         .values = TENSOR(1),
                                         .slots = TENSOR(2),
                                         .tokens = tokens,
                                         .key_stride = SIZE(0),
                                         .value_stride = SIZE(1),
                                         .key_factor = 1 / SCALAR(0),
                                         .value_factor = 1 / SCALAR(1),
                                         .cache = layer_cache(kernels, call, step)}};
        case ATTEND:
            // The scale's inverse is rounded first, so that the usual scale is exactly 1 /
            // sqrtf(size).
            return (union job){.attend = {.queries = TENSOR(0),
                                          .out = TENSOR(1),
                                          .sinks = TENSOR(2),
                                          .query_scales = TENSOR(3),
                                          .heads = SIZE(0),
                                          .token_stride = SIZE(1),
                                          .value_size = SIZE(2),
                                          .window = SIZE(3),
                                          .chunked = SIZE(4),
                                          .scaled_positions = SIZE(5),
                                          .soft_cap = SCALAR(1),
                                          .value_scale = SCALAR(2),
                                          .scale = 1 / (float)(1 / SCALAR(0)),
                                          .cache = layer_cache(kernels, call, step),
                                          .batch = step->batch}};
        case ROUTER:
            return (union job){.router = {.x = TENSOR(0),
                                          .logits = TENSOR(1),
                                          .weight = TENSOR(2),
                                          .bias = TENSOR(3),
                                          .tokens = tokens,
                                          .experts = SIZE(0),
                                          .width = SIZE(1)}};
        case ROUTE:
            return (union job){.route = {.logits = TENSOR(0),
                                         .numbers = TENSOR(1),
                                         .weights = TENSOR(2),
                                         .selection_bias = TENSOR(3),
                                         .tokens = tokens,
                                         .experts = SIZE(0),
                                         .chosen = SIZE(1),
                                         .groups = SIZE(2),
                                         .chosen_groups = SIZE(3),
                                         .group_leaders = SIZE(4),
                                         .sigmoid = SIZE(5),
                                         .normalized = SIZE(6),
                                         .scale = call->scalars[0]}};
        case EXPERTS:
            return (union job){.experts = {.x = TENSOR(0),
                                           .numbers = TENSOR(1),
                                           .weights = TENSOR(2),
                                           .out = TENSOR(3),
                                           .rows = TENSOR(4),
                                           .inputs = TENSOR(5),
                                           .outputs = TENSOR(6),
                                           .layer = TENSOR(7),
                                           .tokens = tokens,
                                           .chosen = SIZE(0)}};
        case LINEAR_HEADS:
            return (union job){.heads = {.x = TENSOR(0),
                                         .out = TENSOR(1),
                                         .packed = TENSOR(2),
                                         .tokens = tokens,
                                         .heads = SIZE(0),
                                         .size = SIZE(1),
                                         .token_stride = SIZE(2),
                                         .outputs = SIZE(3),
                                         .inputs = SIZE(4)}};
        case LOOK_UP:
            return (union job){.look_up = {.ids = TENSOR(0),
                                           .out = TENSOR(1),
                                           .packed = TENSOR(2),
                                           .tokens = tokens,
                                           .rows = SIZE(0),
                                           .width = SIZE(1),
                                           .quantized = SIZE(2)}};
    }
    __builtin_unreachable();
}

void run_call(const struct kernels *kernels, const struct call *call, const struct step *step) {
    union job job = job_of(kernels, call, step);
    switch ((enum operation)call->operation) {
        case LINEAR: kernels->linear(&job.linear); break;
        case NORM: kernels->norm(&job.norm); break;
        case ADD: kernels->add(&job.add); break;
        case ROTATE: kernels->rotate(&job.rotate); break;
        case STORE: kernels->store(&job.store); break;
        case ATTEND: kernels->attend(&job.attend); break;
        case ROUTER: kernels->router_logits(&job.router); break;
        case ROUTE: kernels->route(&job.route); break;
        case EXPERTS: kernels->experts(&job.experts); break;
        case LINEAR_HEADS: kernels->linear_heads(&job.heads); break;
        case LOOK_UP: kernels->look_up(&job.look_up); break;
    }
}

static const char *rotate_fault(const struct rotate_job *job) {
    if (job->head_size % 2) return "rotate: the head size must be even";
    for (long token = 0; token < job->tokens; token++)
        if (job->positions[token] < 0 || job->positions[token] >= job->rope_positions)
            return "rotate: a position is outside the rope table";
    return NULL;
}

static const char *store_fault(const struct store_job *job) {
    for (long token = 0; token < job->tokens; token++)
        if (job->slots[token] >= job->cache.blocks * job->cache.block_size)
            return "store: a slot is outside the cache";
    return NULL;
}

static const char *attend_fault(const struct attend_job *job) {
    const struct batch *batch = &job->batch;
    const struct cache *cache = &job->cache;
    if (cache->head_size < 2 || cache->head_size > MAX_HEAD_SIZE || cache->head_size % 2)
        return "attend: the head size must be even, from 2 to 1024";
    if (job->value_size < 1 || job->value_size > cache->head_size)
        return "attend: the value size must be from 1 to the head size";
    if (job->window < 0 || job->soft_cap < 0) return "attend: a window or a cap is below 0";
    if (cache->kv_heads < 1 || job->heads < 1 || job->heads % cache->kv_heads)
        return "attend: the heads must be a multiple of the KV heads";
    if (!(job->scale > 0)) return "attend: the scale must be above 0";
    if (batch->query_starts[0] != 0 || batch->query_starts[batch->sequences] != batch->tokens)
        return "attend: query_starts must run from 0 to the number of tokens";
    for (long sequence = 0; sequence < batch->sequences; sequence++) {
        long tokens = (long)batch->query_starts[sequence + 1] - batch->query_starts[sequence];
        long length = batch->lengths[sequence];
        bool padding = (tokens == 0 || tokens == 1) && length == 0;
        if (!padding && (tokens < 1 || tokens > length))
            return "attend: a sequence must have from one token to its length";
        if (length > batch->table_width * cache->block_size)
            return "attend: a length is beyond its block table";
        if (job->query_scales && length > job->scaled_positions)
            return "attend: a length is beyond the query scales";
        const int32_t *table = batch->block_tables + sequence * batch->table_width;
        for (long i = 0; i * cache->block_size < length; i++)
            if (table[i] < 0 || table[i] >= cache->blocks)
                return "attend: a block is outside the cache";
    }
    return NULL;
}

static const char *heads_fault(const struct heads_job *job) {
    if (job->inputs < 1 || job->inputs > job->size || job->inputs > MAX_HEAD_SIZE)
        return "linear_heads: the inputs must be from 1 to the head size, and at most 1024";
    return NULL;
}

static const char *look_up_fault(const struct look_up_job *job) {
    for (long token = 0; token < job->tokens; token++)
        if (job->ids[token] < 0 || job->ids[token] >= job->rows)
            return "look_up: a token is outside the vocabulary";
    return NULL;
}

const char *find_fault(const struct kernels *kernels, const struct call *call,
                       const struct step *step) {
    union job job = job_of(kernels, call, step);
    switch (call->operation) {
        case ROTATE: return rotate_fault(&job.rotate);
        case STORE: return store_fault(&job.store);
        case ATTEND: return attend_fault(&job.attend);
        case LINEAR_HEADS: return heads_fault(&job.heads);
        case LOOK_UP: return look_up_fault(&job.look_up);
        default: return NULL;
    }
}
