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

static void rotate_task(const void *argument, long task) {
    const struct rotate_job *job = argument;
    long size = job->head_size, end = min((task + 1) * ROTATE_TASK_TOKENS, job->tokens);
    for (long token = task * ROTATE_TASK_TOKENS; token < end; token++) {
        element *heads = (element *)job->x + token * job->token_stride;
        for (long head = 0; head < job->heads; head++)
            rotate_head(heads + head * size, job->rope + job->positions[token] * size, size / 2);
    }
}

static void rotate(const struct rotate_job *job) {
    pool_run(rotate_task, job, ceil_div(job->tokens, ROTATE_TASK_TOKENS), true);
}
