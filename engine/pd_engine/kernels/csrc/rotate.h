// Rotary position embedding, in place.
#pragma once

#include "kernels.h"
#include "pool.h"
#include "vector.h"

enum { ROTATE_TASK_TOKENS = 8 };

INLINE void rotate_head(element *head, const float *rope, long half) {
    for (long i = 0; i < half; i += LANES) {
        floats cos = load_floats(rope + i, half - i), sin = load_floats(rope + half + i, half - i);
        floats low = load(head + i, half - i), high = load(head + half + i, half - i);
        store(head + i, half - i, low * cos - high * sin);
        store(head + half + i, half - i, high * cos + low * sin);
    }
}

// The same where each pair is two neighbours. Each lane also takes the other feature of its pair.
INLINE void rotate_interleaved(element *head, const float *rope, long half) {
    const words lanes = __builtin_convertvector(LANE_NUMBERS, words);
    for (long i = 0; i < 2 * half; i += LANES) {
        long pair = i / 2;
        floats cos = permute(load_floats(rope + pair, half - pair), lanes / 2);
        floats sin = permute(load_floats(rope + half + pair, half - pair), lanes / 2);
        floats own = load(head + i, 2 * half - i), other = permute(own, lanes ^ 1);
        floats negated_if_even = (floats)((words)other ^ ~lanes << 31);
        store(head + i, 2 * half - i, own * cos + negated_if_even * sin);
    }
}

static void rotate_task(const void *argument, long task) {
    const struct rotate_job *job = argument;
    long size = job->head_size, end = min((task + 1) * ROTATE_TASK_TOKENS, job->tokens);
    for (long token = task * ROTATE_TASK_TOKENS; token < end; token++) {
        element *heads = (element *)job->x + token * job->token_stride;
        const float *rope = job->rope + job->positions[token] * size;
        for (long head = 0; head < job->heads; head++) {
            if (job->interleaved)
                rotate_interleaved(heads + head * job->head_stride, rope, size / 2);
            else rotate_head(heads + head * job->head_stride, rope, size / 2);
        }
    }
}

static void rotate(const struct rotate_job *job) {
    pool_run(rotate_task, job, ceil_div(job->tokens, ROTATE_TASK_TOKENS), true);
}
