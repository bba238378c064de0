// All of a stage's layers in one call. It is the loop of model/transformer.py, bit for bit.
#pragma once

#include "attention.h"
#include "kernels.h"
#include "linear.h"
#include "norm.h"
#include "pool.h"

struct head_norm_job {
    const struct layers_job *job;
    const struct layer *layer;
};

static void head_norm_task(const void *argument, long token) {
    const struct head_norm_job *norms = argument;
    const struct attention_job *job = &norms->job->attention;
    for (long head = 0; head < job->heads + job->cache.kv_heads; head++) {
        element *x = qkv_head(job, token, head);
        normalize(x, head < job->heads ? norms->layer->query_norm : norms->layer->key_norm, x,
                  job->cache.head_size, norms->job->eps);
    }
}

static void layers(const struct layers_job *job) {
    struct attention_job heads = job->attention;
    long tokens = heads.batch.tokens, width = job->width, inner_width = job->inner_width;
    long heads_width = heads.heads * heads.cache.head_size;
    long qkv_width = heads_width + 2 * heads.cache.kv_heads * heads.cache.head_size;
    void *x = job->x, *residual = job->residual;
    float *scratch = job->scratch;

    for (const struct layer *layer = job->layers; layer < job->layers + job->count; layer++) {
        bool first = layer == job->layers;
        norm(&(struct norm_job){first ? residual : x, first ? NULL : residual,
                                layer->attention_norm, x, tokens, width, job->eps});
        linear(&(struct linear_job){x, layer->qkv, layer->qkv_bias, heads.qkv, scratch, tokens,
                                    qkv_width, width});
        if (layer->query_norm)
            pool_run(head_norm_task, &(struct head_norm_job){job, layer}, tokens, true);
        attention(&heads);
        heads.cache.data = (element *)heads.cache.data + job->cache_stride;
        linear(&(struct linear_job){heads.out, layer->output, layer->output_bias, x, scratch,
                                    tokens, width, heads_width});

        norm(&(struct norm_job){x, residual, layer->mlp_norm, x, tokens, width, job->eps});
        linear(&(struct linear_job){x, layer->gate_up, NULL, job->inner, scratch, tokens,
                                    inner_width, width, .gated = true});
        linear(&(struct linear_job){job->inner, layer->down, NULL, x, scratch, tokens, width,
                                    inner_width});
    }
}
