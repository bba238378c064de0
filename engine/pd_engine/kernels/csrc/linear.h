// Linear layers. A weight is a run of panels; in a gated one, each panel is half gate, half up.
#pragma once

#include "kernels.h"
#include "panel.h"
#include "pool.h"
#include "quantized.h"

enum {
    // A band of `x` stays in the level 2 cache while the panels stream past it.
    BAND_BYTES = 256 << 10,
    PREFETCH_BYTES = 4 << 10,
    // Less than this is done sooner than a helper can be told of it.
    SHARED_PRODUCTS = 64 << 10,
    WIDEN_TASK_ELEMENTS = 32 << 10,
    // A quantized panel is widened once for this many tokens.
    QUANTIZED_TOKENS = 16 * TILE,
};

INLINE long panel_outputs(bool gated) { return gated ? LANES : PANEL; }

static void pack_task(const void *argument, long panel) {
    const struct pack_job *job = argument;
    long outputs = panel_outputs(job->up);
    const element *rows[PANEL];
    for (int i = 0; i < PANEL; i++) {
        // Past the last row, repeat it: those sums are never stored.
        long row = min(panel * outputs + i % outputs, job->outputs - 1);
        rows[i] = (const element *)(i < outputs ? job->weight : job->up) + row * job->inputs;
    }
    pack_panel(rows, job->inputs, (slice *)job->packed + panel * ceil_div(job->inputs, PER_WORD));
}

static void pack(const struct pack_job *job) {
    pool_run(pack_task, job, ceil_div(job->outputs, panel_outputs(job->up)), true);
}

INLINE void store_sums(const struct linear_job *job, long token, long output, floats low,
                       floats high) {
    element *out = (element *)job->out + token * job->outputs + output;
    long left = job->outputs - output;
    if (job->gated) {
        // GELU's tanh approximation is SiLU with a cubic in the sigmoid.
        floats inner = job->gelu ? low * (1.5957691216f + 0.0713548163f * low * low) : low;
        store(out, left, low / (1 + exponential(-inner)) * high);
        return;
    }
    if (job->bias) {
        low += load((const element *)job->bias + output, left);
        high += load((const element *)job->bias + output + LANES, left - LANES);
    }
    store(out, left, low);
    store(out + LANES, left - LANES, high);
}

static void widen_task(const void *argument, long task) {
    const struct linear_job *job = argument;
    long start = task * WIDEN_TASK_ELEMENTS;
    to_operands((const element *)job->x + start, (operand *)job->scratch + start,
                min(WIDEN_TASK_ELEMENTS, job->tokens * job->inputs - start));
}

struct linear_plan {
    struct linear_job job;
    const operand *x;
    long panels, band_tokens;
};

static void quantized_band(const struct linear_plan *plan, long panel, long token, long end) {
    const struct linear_job *job = &plan->job;
    floats sums[2 * QUANTIZED_TOKENS];
    for (long parts = ceil_div(end - token, QUANTIZED_TOKENS); parts; parts--) {
        long rows = ceil_div(end - token, parts);
        const operand *x = plan->x + token * job->inputs;
        multiply_quantized(job->packed, panel, x, job->inputs, rows, sums);
        for (long row = 0; row < rows; row++, token++)
            store_sums(job, token, panel * panel_outputs(job->gated), sums[2 * row],
                       sums[2 * row + 1]);
    }
}

// Multiplies one band of tokens by one panel.
static void linear_task(const void *argument, long task) {
    const struct linear_plan *plan = argument;
    const struct linear_job *job = &plan->job;
    long panel = task % plan->panels, token = task / plan->panels * plan->band_tokens;
    long end = min(token + plan->band_tokens, job->tokens), tiles = ceil_div(end - token, TILE);
    if (job->quantized) {
        quantized_band(plan, panel, token, end);
        return;
    }

    floats sums[2 * TILE];
    struct product p = {
        .x_stride = job->inputs, .depth = job->inputs / PER_WORD, .sums = sums, .sums_stride = 2};
    p.panel = (const slice *)job->packed + panel * p.depth;
    // Only the first tile would wait for memory, so the tiles share out fetching the next panel.
    p.ahead =
        tiles == 1 ? (const char *)p.panel + PREFETCH_BYTES : (const char *)(p.panel + p.depth);
    p.ahead_step = ceil_div(sizeof(slice), tiles);

    for (; tiles; tiles--) {
        long rows = ceil_div(end - token, tiles);
        p.x = plan->x + token * job->inputs;
        multiply(&p, rows);
        p.ahead += p.depth * p.ahead_step;
        for (long row = 0; row < rows; row++, token++)
            store_sums(job, token, panel * panel_outputs(job->gated), sums[2 * row],
                       sums[2 * row + 1]);
    }
}

// `x` holds the job's tokens, of which there is at least one, as operands.
static struct linear_plan plan_linear(const struct linear_job *job, const operand *x) {
    long fitting = max(BAND_BYTES / (max(job->inputs, 1) * sizeof(operand)), 4 * TILE);
    long even = ceil_div(job->tokens, ceil_div(job->tokens, fitting));
    return (struct linear_plan){*job, x, ceil_div(job->outputs, panel_outputs(job->gated)),
                                ceil_div(even, TILE) * TILE};
}

INLINE long linear_tasks(const struct linear_plan *plan) {
    return plan->panels * ceil_div(plan->job.tokens, plan->band_tokens);
}

static void linear(const struct linear_job *job) {
    if (!job->tokens) return;
    if (PASSES > 1)
        pool_run(widen_task, job, ceil_div(job->tokens * job->inputs, WIDEN_TASK_ELEMENTS), true);
    struct linear_plan plan = plan_linear(job, PASSES > 1 ? job->scratch : job->x);
    pool_run(linear_task, &plan, linear_tasks(&plan),
             job->tokens * job->outputs * job->inputs >= SHARED_PRODUCTS);
}
