// Reads rows back from a packed weight, so that an embedding can share the output head's memory.
#pragma once

#include "kernels.h"
#include "panel.h"
#include "pool.h"
#include "quantized.h"

enum { LOOK_UP_TASK_TOKENS = 8 };

static void plain_row(const slice *panel, long row, long width, element *out) {
    for (long at = 0; at < width; at++)
        out[at] = ((const element *)(panel + at / PER_WORD))[row * PER_WORD + at % PER_WORD];
}

static void quantized_row(const struct quantized *weight, const char *panel, long row,
                          element *out) {
    const slice *codes = (const slice *)(panel + weight->codes_at);
    long half = row / LANES, per_word = codes_per_word(weight->code);
    for (long at = 0, group = 0; at < weight->depth; group++) {
        struct group g = load_group(weight, panel, group, half, weight->code);
        for (; at < weight->group_ends[group]; at++) {
            for (long i = 0, place = at * per_word; i < per_word; i++, place++) {
                long column = weight->columns ? weight->columns[place] : place;
                floats all = weights_at(half ? codes[at].high : codes[at].low, i, g, weight->code);
                if (column >= 0) out[column] = narrow(all)[row % LANES];
            }
        }
    }
}

static void look_up_task(const void *argument, long task) {
    const struct look_up_job *job = argument;
    const struct quantized *weight = job->packed;
    long end = min((task + 1) * LOOK_UP_TASK_TOKENS, job->tokens);
    for (long token = task * LOOK_UP_TASK_TOKENS; token < end; token++) {
        long panel = job->ids[token] / PANEL, row = job->ids[token] % PANEL, width = job->width;
        element *out = (element *)job->out + token * width;
        if (job->quantized)
            quantized_row(weight, weight->panels + panel * weight->panel_bytes, row, out);
        else
            plain_row((const slice *)job->packed + panel * ceil_div(width, PER_WORD), row, width,
                      out);
    }
}

static void look_up(const struct look_up_job *job) {
    pool_run(look_up_task, job, ceil_div(job->tokens, LOOK_UP_TASK_TOKENS), true);
}
