// The chosen experts of a layer, in one call. The weights of the others are never read.
//
// A *pair* is a token and one of its choices. Each pair whose expert this rank holds gets a *row*,
// and the rows of one expert are consecutive. So an expert is two ordinary linear layers on its
// rows, and the threads share the tasks of all the experts at once.
#pragma once

#include "kernels.h"
#include "linear.h"
#include "pool.h"

enum { EXPERT_TASK_TOKENS = 4 };

struct experts_plan {
    const struct experts_job *job;
    int32_t *rows;                 // of each pair, or -1
    char *inputs;                  // of the first linear layer, and later of the second
    element *outputs;              // likewise
    long starts[MAX_EXPERTS + 1];  // each held expert's first row
};

INLINE long whole_words(long elements) { return ceil_div(elements, PER_WORD) * PER_WORD; }

static void assign_rows(struct experts_plan *plan) {
    const struct experts_job *job = plan->job;
    long pairs = job->tokens * job->chosen, count = job->layer->count;
    memset(plan->starts, 0, (count + 1) * sizeof *plan->starts);
    for (long pair = 0; pair < pairs; pair++) {
        long own = job->numbers[pair] - job->layer->first;
        plan->rows[pair] = own >= 0 && own < count ? plan->starts[own + 1]++ : -1;
    }
    for (long own = 0; own < count; own++) plan->starts[own + 1] += plan->starts[own];
    for (long pair = 0; pair < pairs; pair++)
        if (plan->rows[pair] >= 0)
            plan->rows[pair] += plan->starts[job->numbers[pair] - job->layer->first];
}

// Each expert has room for its rows as floats, which is the most that any prepared row takes.
INLINE char *inputs_of(const struct experts_plan *plan, long own, long width) {
    return plan->inputs + plan->starts[own] * whole_words(width) * sizeof(float);
}

// Prepares a pair's row for the first or the second of its expert's matrices.
INLINE void set_input(const struct experts_plan *plan, long pair, int matrix, const element *from,
                      long width) {
    const struct expert_layer *layer = plan->job->layer;
    long own = plan->job->numbers[pair] - layer->first, row = plan->rows[pair] - plan->starts[own];
    const struct quantized *integer =
        integer_weight(layer->matrices[own][matrix].packed, layer->matrices[own][matrix].quantized);
    char *to = inputs_of(plan, own, width) + row * prepared_bytes(integer, whole_words(width));
    prepare(integer, from, to, width);
    if (width % PER_WORD) ((operand *)to)[width] = 0;
}

INLINE long first_pair(const struct experts_job *job, long task) {
    return min(task * EXPERT_TASK_TOKENS, job->tokens) * job->chosen;
}

static void gather_task(const void *argument, long task) {
    const struct experts_plan *plan = argument;
    const struct experts_job *job = plan->job;
    long hidden = job->layer->hidden;
    for (long pair = first_pair(job, task); pair < first_pair(job, task + 1); pair++) {
        const element *x = (const element *)job->x + pair / job->chosen * hidden;
        if (plan->rows[pair] >= 0) set_input(plan, pair, 0, x, hidden);
    }
}

static void gating_task(const void *argument, long task) {
    const struct experts_plan *plan = argument;
    const struct experts_job *job = plan->job;
    const struct expert_layer *layer = job->layer;
    long width = layer->width;
    floats limit = splat(layer->limit);
    for (long pair = first_pair(job, task); pair < first_pair(job, task + 1); pair++) {
        if (plan->rows[pair] < 0) continue;
        element *row = plan->outputs + plan->rows[pair] * 2 * width;
        float weight = layer->weighs_inputs ? job->weights[pair] : 1;
        for (long i = 0; i < width; i += LANES) {
            floats gate = smaller(limit, load(row + i, width - i) * weight);
            floats up = larger(-limit, smaller(limit, load(row + width + i, width - i) * weight));
            floats sigmoid = 1 / (1 + exponential(gate * -layer->sharpness));
            store(row + i, width - i, gate * sigmoid * (up + layer->offset));
        }
        set_input(plan, pair, 1, row, width);
    }
}

// A token's results are added in the order of its own choices, so the batch changes no bit.
static void combine_task(const void *argument, long task) {
    const struct experts_plan *plan = argument;
    const struct experts_job *job = plan->job;
    long hidden = job->layer->hidden, end = min((task + 1) * EXPERT_TASK_TOKENS, job->tokens);
    for (long token = task * EXPERT_TASK_TOKENS; token < end; token++) {
        for (long i = 0; i < hidden; i += LANES) {
            floats sum = splat(0);
            for (long pair = token * job->chosen; pair < (token + 1) * job->chosen; pair++)
                if (plan->rows[pair] >= 0)
                    sum += load(plan->outputs + plan->rows[pair] * hidden + i, hidden - i) *
                           (job->layer->weighs_inputs ? 1 : job->weights[pair]);
            store((element *)job->out + token * hidden + i, hidden - i, sum);
        }
    }
}

struct grouped_plan {
    long count;
    long first_tasks[MAX_EXPERTS + 1];
    struct linear_plan linears[MAX_EXPERTS];
};

static void grouped_task(const void *argument, long task) {
    const struct grouped_plan *plan = argument;
    long low = 0;
    for (long high = plan->count; high - low > 1;) {
        long middle = (low + high) / 2;
        *(plan->first_tasks[middle] <= task ? &low : &high) = middle;
    }
    linear_task(&plan->linears[low], task - plan->first_tasks[low]);
}

// Multiplies each expert's rows by the first or the second of its matrices.
static void grouped_linear(const struct experts_plan *plan, int matrix, long outputs, long inputs) {
    const struct expert_layer *layer = plan->job->layer;
    struct grouped_plan group;
    group.count = group.first_tasks[0] = 0;
    inputs = whole_words(inputs);
    for (long own = 0; own < layer->count; own++) {
        long row = plan->starts[own], rows = plan->starts[own + 1] - row;
        if (!rows) continue;
        struct linear_job job = {.packed = layer->matrices[own][matrix].packed,
                                 .quantized = layer->matrices[own][matrix].quantized,
                                 .bias = layer->matrices[own][matrix].bias,
                                 .out = plan->outputs + row * outputs,
                                 .tokens = rows,
                                 .outputs = outputs,
                                 .inputs = inputs};
        struct linear_plan *linear = &group.linears[group.count++];
        *linear = plan_linear(&job, inputs_of(plan, own, inputs));
        group.first_tasks[group.count] = group.first_tasks[group.count - 1] + linear_tasks(linear);
    }
    pool_run(grouped_task, &group, group.first_tasks[group.count],
             plan->starts[layer->count] * outputs * inputs >= SHARED_PRODUCTS);
}

static void experts(const struct experts_job *job) {
    long hidden = job->layer->hidden, width = job->layer->width;
    long tasks = ceil_div(job->tokens, EXPERT_TASK_TOKENS);
    struct experts_plan plan;
    plan.job = job;
    plan.rows = job->rows;
    plan.inputs = job->inputs;
    plan.outputs = job->outputs;
    assign_rows(&plan);
    pool_run(gather_task, &plan, tasks, true);
    grouped_linear(&plan, 0, 2 * width, hidden);
    pool_run(gating_task, &plan, tasks, true);
    grouped_linear(&plan, 1, hidden, width);
    pool_run(combine_task, &plan, tasks, true);
}
