// RMS norm and the sum into the residual, apart or in one pass.
#pragma once

#include <math.h>

#include "kernels.h"
#include "pool.h"
#include "vector.h"

enum { NORM_TASK_ROWS = 16 };

// `out` may be `x`.
INLINE void normalize(const struct norm_job *job, const element *x, element *out) {
    long width = job->width;
    floats squares = splat(0);
    for (long i = 0; i < width; i += LANES) {
        floats v = load(x + i, width - i);
        squares += v * v;
    }
    float scale = 1 / sqrtf(lane_sum(squares) / width + job->eps);
    for (long i = 0; i < width; i += LANES) {
        floats weight = job->float_weight ? load_floats((const float *)job->weight + i, width - i)
                                          : load((const element *)job->weight + i, width - i);
        store(out + i, width - i, load(x + i, width - i) * scale * weight);
    }
}

INLINE void accumulate(const element *x, element *sum, long width) {
    for (long i = 0; i < width; i += LANES)
        store(sum + i, width - i, load(sum + i, width - i) + load(x + i, width - i));
}

static void norm_task(const void *argument, long task) {
    const struct norm_job *job = argument;
    long width = job->width, end = min((task + 1) * NORM_TASK_ROWS, job->tokens * job->heads);
    for (long row = task * NORM_TASK_ROWS; row < end; row++) {
        long at = row / job->heads * job->token_stride + row % job->heads * width;
        const element *x = (const element *)job->x + at;
        if (job->residual) {
            element *sum = (element *)job->residual + at;
            accumulate(x, sum, width);
            x = sum;
        }
        normalize(job, x, (element *)job->out + at);
    }
}

static void norm(const struct norm_job *job) {
    pool_run(norm_task, job, ceil_div(job->tokens * job->heads, NORM_TASK_ROWS), true);
}

static void add_task(const void *argument, long task) {
    const struct add_job *job = argument;
    long first = task * NORM_TASK_ROWS, at = first * job->width;
    accumulate((const element *)job->x + at, (element *)job->residual + at,
               min(NORM_TASK_ROWS, job->tokens - first) * job->width);
}

static void add(const struct add_job *job) {
    pool_run(add_task, job, ceil_div(job->tokens, NORM_TASK_ROWS), true);
}
