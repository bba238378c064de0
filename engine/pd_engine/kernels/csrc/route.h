// The router of a mixture of experts: each token's logits, and the experts that it chooses.
#pragma once

#include <math.h>

#include "kernels.h"
#include "linear.h"
#include "pool.h"
#include "vector.h"

enum { ROUTER_TASK_TOKENS = 16, ROUTER_TASK_EXPERTS = 8 };

// A router is a small share of a layer's weights, so it is multiplied as it is stored.
static void router_task(const void *argument, long task) {
    const struct router_job *job = argument;
    long columns = ceil_div(job->experts, ROUTER_TASK_EXPERTS), width = job->width;
    long first = task % columns * ROUTER_TASK_EXPERTS, start = task / columns * ROUTER_TASK_TOKENS;
    const element *rows[ROUTER_TASK_EXPERTS];
    for (int i = 0; i < ROUTER_TASK_EXPERTS; i++)
        rows[i] = (const element *)job->weight + min(first + i, job->experts - 1) * width;

    for (long token = start; token < min(start + ROUTER_TASK_TOKENS, job->tokens); token++) {
        floats sums[ROUTER_TASK_EXPERTS] = {0};
        for (long at = 0; at < width; at += LANES) {
            floats x = load((const element *)job->x + token * width + at, width - at);
            UNROLLED_FOR (int i = 0; i < ROUTER_TASK_EXPERTS; i++)
                sums[i] += x * load(rows[i] + at, width - at);
        }
        for (long i = 0; i < min(ROUTER_TASK_EXPERTS, job->experts - first); i++) {
            float bias = job->bias ? load((const element *)job->bias + first + i, 1)[0] : 0;
            job->logits[token * job->experts + first + i] = lane_sum(sums[i]) + bias;
        }
    }
}

static void router_logits(const struct router_job *job) {
    long tasks =
        ceil_div(job->tokens, ROUTER_TASK_TOKENS) * ceil_div(job->experts, ROUTER_TASK_EXPERTS);
    pool_run(router_task, job, tasks, job->tokens * job->experts * job->width >= SHARED_PRODUCTS);
}

// Closes the open entry of the highest rank, and returns it. It finds one even among NaNs.
static long take_best(const float *ranks, bool *open, long count) {
    long best = -1;
    for (long i = 0; i < count; i++)
        if (open[i] && (best < 0 || ranks[i] > ranks[best])) best = i;
    open[best] = false;
    return best;
}

// `scores` has room for a whole number of vectors.
static void score(const struct route_job *job, const float *logits, float *scores) {
    float highest = -INFINITY, total = 0;
    for (long i = 0; i < job->experts; i++) highest = logits[i] > highest ? logits[i] : highest;
    for (long i = 0; i < job->experts; i += LANES) {
        floats v = load_floats(logits + i, job->experts - i);
        v = job->sigmoid ? 1 / (1 + exponential(-v)) : exponential(v - highest);
        memcpy(scores + i, &v, sizeof v);
    }
    if (job->sigmoid) return;
    for (long i = 0; i < job->experts; i++) total += scores[i];
    for (long i = 0; i < job->experts; i++) scores[i] /= total;
}

// Leaves open only the experts of the best groups.
static void close_groups(const struct route_job *job, const float *ranks, bool *open) {
    long size = job->experts / job->groups;
    float group_ranks[MAX_EXPERTS];
    bool left_out[MAX_EXPERTS];
    for (long group = 0; group < job->groups; group++) {
        const float *own = ranks + group * size;
        group_ranks[group] = 0;
        left_out[group] = true;
        for (long i = 0; i < job->group_leaders; i++)
            group_ranks[group] += own[take_best(own, open + group * size, size)];
    }
    for (long i = 0; i < job->chosen_groups; i++) take_best(group_ranks, left_out, job->groups);
    for (long group = 0; group < job->groups; group++)
        memset(open + group * size, !left_out[group], size);
}

static void route_token(const struct route_job *job, long token) {
    const float *logits = job->logits + token * job->experts;
    float scores[MAX_EXPERTS], ranks[MAX_EXPERTS];
    bool open[MAX_EXPERTS];
    score(job, logits, scores);
    for (long i = 0; i < job->experts; i++) {
        ranks[i] = job->selection_bias ? scores[i] + job->selection_bias[i] : logits[i];
        open[i] = true;
    }
    if (job->chosen_groups < job->groups) close_groups(job, ranks, open);

    int32_t *numbers = job->numbers + token * job->chosen;
    float total = 0;
    for (long i = 0; i < job->chosen; i++) {
        numbers[i] = take_best(ranks, open, job->experts);
        total += scores[numbers[i]];
    }
    float divisor = job->normalized ? total + 1e-20f : 1;
    for (long i = 0; i < job->chosen; i++)
        job->weights[token * job->chosen + i] = scores[numbers[i]] / divisor * job->scale;
}

static void route_task(const void *argument, long task) {
    const struct route_job *job = argument;
    long end = min((task + 1) * ROUTER_TASK_TOKENS, job->tokens);
    for (long token = task * ROUTER_TASK_TOKENS; token < end; token++) route_token(job, token);
}

static void route(const struct route_job *job) {
    pool_run(route_task, job, ceil_div(job->tokens, ROUTER_TASK_TOKENS), true);
}
