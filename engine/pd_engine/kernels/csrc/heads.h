// A linear layer with a weight for each head. Each weight is a whole number of panels.
#pragma once

#include "kernels.h"
#include "panel.h"
#include "pool.h"

enum { HEADS_TASK_TOKENS = 8 * TILE };

// Multiplies one head of a band of tokens.
static void linear_heads_task(const void *argument, long task) {
    const struct heads_job *job = argument;
    long head = task % job->heads, first = task / job->heads * HEADS_TASK_TOKENS;
    long rows = min(HEADS_TASK_TOKENS, job->tokens - first), kept = job->size - job->inputs;
    long depth = ceil_div(job->inputs, PER_WORD), width = depth * PER_WORD;
    long out_stride = job->heads * (job->outputs + kept);
    element *out = (element *)job->out + first * out_stride + head * (job->outputs + kept);

    _Alignas(64) operand x[rows * width];
    for (long row = 0; row < rows; row++) {
        const element *from =
            (const element *)job->x + (first + row) * job->token_stride + head * job->size;
        x[row * width + width - 1] = 0;  // An odd number of inputs leaves half of a word.
        to_operands(from, x + row * width, job->inputs);
        memcpy(out + row * out_stride + job->outputs, from + job->inputs, kept * sizeof *out);
    }

    floats sums[2 * TILE];
    struct product p = {.x_stride = width, .depth = depth, .sums = sums, .sums_stride = 2};
    p.panel = (const slice *)job->packed + head * ceil_div(job->outputs, PANEL) * depth;
    p.ahead_step = sizeof(slice);
    for (long at = 0; at < job->outputs; at += PANEL, p.panel += depth) {
        p.ahead = (const char *)(p.panel + depth);
        for (long row = 0; row < rows; row += TILE) {
            long tile = min(TILE, rows - row), left = job->outputs - at;
            p.x = x + row * width;
            multiply(&p, tile);
            for (long i = 0; i < tile; i++) {
                store(out + (row + i) * out_stride + at, left, sums[2 * i]);
                store(out + (row + i) * out_stride + at + LANES, left - LANES, sums[2 * i + 1]);
            }
        }
    }
}

static void linear_heads(const struct heads_job *job) {
    pool_run(linear_heads_task, job, ceil_div(job->tokens, HEADS_TASK_TOKENS) * job->heads, true);
}
