// Linear layers. A weight is a run of panels; in a gated one, each panel is half gate, half up.
#pragma once

#include "integer.h"
#include "kernels.h"
#include "panel.h"
#include "pool.h"
#include "quantized.h"

enum {
    // A band of `x` stays in the level 2 cache while the panels stream past it.
    BAND_BYTES = 256 << 10,
    PREFETCH_BYTES = 2 << 10,
    // Less than this is done sooner than a helper can be told of it.
    SHARED_PRODUCTS = 64 << 10,
    // Claiming a task stalls the stream of weights, so a task has at least this much work.
    TASK_PRODUCTS = 32 << 10,
    PREPARE_TASK_ELEMENTS = 8 << 10,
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
    if (job->float_out) {
        float *wide = (float *)job->out + token * job->outputs + output;
        store_floats(wide, left, low);
        store_floats(wide + LANES, left - LANES, high);
        return;
    }
    if (job->bias) {
        low += load((const element *)job->bias + output, left);
        high += load((const element *)job->bias + output + LANES, left - LANES);
    }
    store(out, left, low);
    store(out + LANES, left - LANES, high);
}

// Returns the weight if it multiplies rounded activations, or else NULL.
INLINE const struct quantized *integer_weight(const void *packed, bool quantized) {
    return quantized && ((const struct quantized *)packed)->activation_bits ? packed : NULL;
}

// A token's inputs are *prepared* once for all panels: rounded to blocks, or made into operands.
INLINE long prepared_bytes(const struct quantized *integer, long inputs) {
    if (integer) return inputs / BLOCK * block_bytes(widths_of(integer) == W8A16);
    return inputs * sizeof(operand);
}

INLINE void prepare(const struct quantized *integer, const element *from, char *to, long inputs) {
    if (integer) round_row(from, to, inputs, widths_of(integer) == W8A16);
    else to_operands(from, (operand *)to, inputs);
}

struct linear_plan {
    struct linear_job job;
    const struct quantized *integer;
    const char *x;  // prepared
    long x_stride;  // in bytes
    long panels, task_panels, band_tokens;
};

INLINE long prepare_task_tokens(const struct linear_job *job) {
    return ceil_div(PREPARE_TASK_ELEMENTS, max(job->inputs, 1));
}

static void prepare_task(const void *argument, long task) {
    const struct linear_plan *plan = argument;
    const struct linear_job *job = &plan->job;
    long count = prepare_task_tokens(job), end = min((task + 1) * count, job->tokens);
    for (long token = task * count; token < end; token++)
        prepare(plan->integer, (const element *)job->x + token * job->inputs,
                (char *)job->scratch + token * plan->x_stride, job->inputs);
}

INLINE void store_rows(const struct linear_job *job, long panel, long token, long rows,
                       const floats *sums) {
    for (long row = 0; row < rows; row++)
        store_sums(job, token + row, panel * panel_outputs(job->gated), sums[2 * row],
                   sums[2 * row + 1]);
}

// Only the first tile would wait for memory, so several tiles share out fetching the next panel.
INLINE const char *first_to_fetch(const void *panel, long panel_bytes, long tiles) {
    return (const char *)panel + (tiles == 1 ? PREFETCH_BYTES : panel_bytes);
}

static void plain_band(const struct linear_plan *plan, long panel, long token, long end) {
    const struct linear_job *job = &plan->job;
    long tiles = ceil_div(end - token, TILE);
    floats sums[2 * TILE];
    struct product p = {.x_stride = plan->x_stride / sizeof(operand),
                        .depth = job->inputs / PER_WORD,
                        .sums = sums,
                        .sums_stride = 2,
                        .ahead_step = ceil_div(sizeof(slice), tiles)};
    p.panel = (const slice *)job->packed + panel * p.depth;
    p.ahead = first_to_fetch(p.panel, p.depth * sizeof(slice), tiles);
    for (long rows; tiles; tiles--, token += rows, p.ahead += p.depth * p.ahead_step) {
        rows = ceil_div(end - token, tiles);
        p.x = (const operand *)(plan->x + token * plan->x_stride);
        multiply(&p, rows);
        store_rows(job, panel, token, rows, sums);
    }
}

static void integer_band(const struct linear_plan *plan, long panel, long token, long end) {
    const struct quantized *weight = plan->integer;
    long tiles = ceil_div(end - token, INTEGER_TILE), blocks = plan->job.inputs / BLOCK;
    floats sums[2 * INTEGER_TILE];
    struct integer_product p = {.weight = weight,
                                .panel = weight->panels + panel * weight->panel_bytes,
                                .x_stride = plan->x_stride,
                                .sums = sums,
                                .ahead_step = ceil_div(weight->panel_bytes, tiles * blocks)};
    p.ahead = first_to_fetch(p.panel + (tiles == 1) * weight->codes_at, weight->panel_bytes, tiles);
    for (long rows; tiles; tiles--, token += rows, p.ahead += blocks * p.ahead_step) {
        rows = ceil_div(end - token, tiles);
        p.x = plan->x + token * plan->x_stride;
        multiply_integers(&p, rows);
        store_rows(&plan->job, panel, token, rows, sums);
    }
}

static void widened_band(const struct linear_plan *plan, long panel, long token, long end) {
    floats sums[2 * QUANTIZED_TOKENS];
    for (long rows, parts = ceil_div(end - token, QUANTIZED_TOKENS); parts;
         parts--, token += rows) {
        rows = ceil_div(end - token, parts);
        const operand *x = (const operand *)(plan->x + token * plan->x_stride);
        multiply_quantized(plan->job.packed, panel, x, plan->x_stride / sizeof *x, rows, sums);
        store_rows(&plan->job, panel, token, rows, sums);
    }
}

// Multiplies one band of tokens by a few panels.
static void linear_task(const void *argument, long task) {
    const struct linear_plan *plan = argument;
    long runs = ceil_div(plan->panels, plan->task_panels), first = task % runs * plan->task_panels;
    long token = task / runs * plan->band_tokens;
    long end = min(token + plan->band_tokens, plan->job.tokens);
    for (long panel = first; panel < min(first + plan->task_panels, plan->panels); panel++) {
        if (plan->integer) integer_band(plan, panel, token, end);
        else if (plan->job.quantized) widened_band(plan, panel, token, end);
        else plain_band(plan, panel, token, end);
    }
}

// `x` is where the job's tokens, of which there is at least one, will be once they are prepared.
static struct linear_plan plan_linear(const struct linear_job *job, const void *x) {
    const struct quantized *integer = integer_weight(job->packed, job->quantized);
    long stride = prepared_bytes(integer, job->inputs), tile = integer ? INTEGER_TILE : TILE;
    long fitting = max(BAND_BYTES / max(stride, 1), 4 * tile);
    long even = ceil_div(job->tokens, ceil_div(job->tokens, fitting));
    return (struct linear_plan){
        .job = *job,
        .integer = integer,
        .x = x,
        .x_stride = stride,
        .panels = ceil_div(job->outputs, panel_outputs(job->gated)),
        .task_panels = ceil_div(TASK_PRODUCTS, PANEL * max(job->inputs, 1) * even),
        .band_tokens = ceil_div(even, tile) * tile};
}

INLINE long linear_tasks(const struct linear_plan *plan) {
    return ceil_div(plan->panels, plan->task_panels) *
           ceil_div(plan->job.tokens, plan->band_tokens);
}

static void linear(const struct linear_job *job) {
    if (!job->tokens) return;
    struct linear_plan plan = plan_linear(job, job->scratch);
    if (PASSES == 1 && !plan.integer) plan.x = job->x;
    else pool_run(prepare_task, &plan, ceil_div(job->tokens, prepare_task_tokens(job)), true);
    pool_run(linear_task, &plan, linear_tasks(&plan),
             job->tokens * job->outputs * job->inputs >= SHARED_PRODUCTS);
}
