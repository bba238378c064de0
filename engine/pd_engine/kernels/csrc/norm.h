// RMS norm, with the residual sum before it when there is one.
#pragma once

#include <math.h>

#include "kernels.h"
#include "pool.h"
#include "vector.h"

enum { NORM_TASK_ROWS = 16 };

// `out` may be `x`.
INLINE void normalize(const element *x, const element *weight, element *out, long width,
                      float eps) {
    floats squares = splat(0);
    for (long i = 0; i < width; i += LANES) {
        floats v = load(x + i, width - i);
        squares += v * v;
    }
    float scale = 1 / sqrtf(lane_sum(squares) / width + eps);
    for (long i = 0; i < width; i += LANES)
        store(out + i, width - i, load(x + i, width - i) * scale * load(weight + i, width - i));
}

static void norm_task(const void *argument, long task) {
    const struct norm_job *job = argument;
    long width = job->width;
    for (long row = task * NORM_TASK_ROWS; row < min((task + 1) * NORM_TASK_ROWS, job->rows);
         row++) {
        const element *x = (const element *)job->x + row * width;
        if (job->residual) {
            element *sum = (element *)job->residual + row * width;
            for (long i = 0; i < width; i += LANES)
                store(sum + i, width - i, load(sum + i, width - i) + load(x + i, width - i));
            x = sum;
        }
        normalize(x, job->weight, (element *)job->out + row * width, width, job->eps);
    }
}

static void norm(const struct norm_job *job) {
    pool_run(norm_task, job, ceil_div(job->rows, NORM_TASK_ROWS), true);
}
