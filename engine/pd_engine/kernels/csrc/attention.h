// Causal attention over the paged cache.
//
// A task takes one KV head and a run of one sequence's query *rows*: a row is one token's query
// for one of the heads that share that KV head. It packs the context into panels, a *span* at a
// time, and keeps a running softmax. Spans end at fixed positions and a decode is only a short
// run of rows, so a token's result does not depend on how its sequence was cut into steps.
#pragma once

#include <math.h>

#include "cache.h"
#include "kernels.h"
#include "panel.h"
#include "pool.h"

enum { TASK_ROWS = 16 * TILE };

// A row sees the positions from `first` up to `end`. Both rise with the row.
struct row {
    long first, end;
    float scale, sink;
    element *out;
};

// A row's softmax so far: its highest score, and the sum of its weights relative to that.
struct softmax {
    floats total;
    float peak;
};

// Where the peak starts. It is finite, so that a span of which a row sees nothing changes nothing.
static const float NO_PEAK = -1e30f;

INLINE floats only_where(words seen, floats scores) {
    return (floats)(((words)scores & seen) | ((words)splat(-INFINITY) & ~seen));
}

// Turns `count` scores, of which the row may see those from `first` up to `end`, into weights.
// Returns the factor by which the weights of earlier spans shrink.
INLINE floats weigh(struct softmax *s, floats *scores, long count, long first, long end,
                    float scale, operand *weights) {
    long vectors = ceil_div(count, LANES);
    for (long i = 0; i < vectors && i * LANES < first; i++)
        scores[i] = only_where((words)(LANE_NUMBERS >= (float)(first - i * LANES)), scores[i]);
    for (long i = max(end, 0) / LANES; i < vectors; i++)
        scores[i] = only_where((words)(LANE_NUMBERS < (float)(end - i * LANES)), scores[i]);
    floats peaks = splat(s->peak);
    for (long i = 0; i < vectors; i++) peaks = larger(peaks, scores[i]);
    float peak = lane_max(peaks);
    floats shrink = exponential(splat((s->peak - peak) * scale)), total = splat(0);
    for (long i = 0; i < vectors; i++) {
        floats weight = exponential((scores[i] - peak) * scale);
        store_operands(weights + i * LANES, weight);
        total += weight;
    }
    *s = (struct softmax){s->total * shrink + total, peak};
    return shrink;
}

// Leaves the hyperbolic tangent of each score times `factor`.
INLINE void squash(floats *scores, long count, float factor) {
    for (long i = 0; i * LANES < count; i++)
        scores[i] = 1 - 2 / (exponential(scores[i] * (2 * factor)) + 1);
}

INLINE void attend(const struct attend_job *job, const struct context *c,
                   const struct context *next, struct head_format f, long count_of_rows,
                   const struct row *rows, const operand *queries) {
    long depth = f.size / PER_WORD, vectors = 2 * ceil_div(f.value_size, PANEL);
    slice key_panels[SPAN / PANEL * depth], value_panels[vectors / 2 * SPAN / PER_WORD];
    floats sums[count_of_rows][vectors], scores[TILE][SPAN / LANES];
    _Alignas(64) operand weights[TILE][SPAN];
    struct softmax softmax[count_of_rows];
    float cap = job->soft_cap;
    memset(sums, 0, sizeof sums);
    for (long row = 0; row < count_of_rows; row++)
        softmax[row] = (struct softmax){splat(0), NO_PEAK};

    for (long start = c->first / PANEL * PANEL, end; start < c->length; start = end) {
        end = start / SPAN * SPAN + SPAN;
        struct lookahead ahead;
        look_ahead(&ahead, c, next, f, end);
        pack_span(c, f, start, end, key_panels, value_panels, &ahead);
        for (long first = 0; first < count_of_rows && rows[first].first < end; first += TILE) {
            long tile = min(TILE, count_of_rows - first);
            long count = min(end, rows[first + tile - 1].end) - start;
            if (count <= 0) continue;

            struct product p = {.x = queries + first * f.size,
                                .x_stride = f.size,
                                .panel = key_panels,
                                .depth = depth,
                                .sums = scores[0],
                                .sums_stride = SPAN / LANES,
                                .ahead = (const char *)scores};
            for (long at = 0; at < count; at += PANEL, p.panel += depth, p.sums += 2) {
                fetch(&ahead, BURST, f);
                multiply(&p, tile);
            }

            for (long i = 0, row = first; i < tile; i++, row++) {
                const struct row *r = rows + row;
                if (cap) squash(scores[i], count, r->scale / cap);
                floats shrink = weigh(&softmax[row], scores[i], count, r->first - start,
                                      r->end - start, cap ? cap : r->scale, weights[i]);
                for (long at = 0; at < vectors; at++) sums[row][at] *= shrink;
            }

            p = (struct product){.x = weights[0],
                                 .x_stride = SPAN,
                                 .panel = value_panels,
                                 .depth = ceil_div(count, PER_WORD),
                                 .sums = sums[first],
                                 .sums_stride = vectors,
                                 .accumulate = true,
                                 .ahead = (const char *)scores};
            for (long at = 0; at < f.value_size;
                 at += PANEL, p.panel += SPAN / PER_WORD, p.sums += 2) {
                fetch(&ahead, 2 * BURST, f);
                multiply(&p, tile);
            }
        }
        fetch(&ahead, SPAN, f);
    }
    for (long row = 0; row < count_of_rows; row++) {
        const struct row *r = rows + row;
        float total = lane_sum(softmax[row].total), scale = cap ? cap : r->scale;
        if (job->sinks) total += exponential(splat(r->sink - softmax[row].peak * scale))[0];
        float inverse = c->length ? job->value_scale / total : 0;
        for (long at = 0; at < f.value_size; at += LANES)
            store(r->out + at, f.value_size - at, sums[row][at / LANES] * inverse);
    }
}

typedef void attend_fn(const struct attend_job *, const struct context *, const struct context *,
                       long, const struct row *, const operand *);

#define DEFINE_ATTEND(name, ...)                                                       \
    static void name(const struct attend_job *job, const struct context *c,            \
                     const struct context *next, long count, const struct row *rows,   \
                     const operand *queries) {                                         \
        attend(job, c, next, (struct head_format){__VA_ARGS__}, count, rows, queries); \
    }

// The usual head sizes get code of their own, with no checks for a partial vector.
DEFINE_ATTEND(attend_64, 64, 64, false)
DEFINE_ATTEND(attend_128, 128, 128, false)
DEFINE_ATTEND(attend_64_fp8, 64, 64, true)
DEFINE_ATTEND(attend_128_fp8, 128, 128, true)
DEFINE_ATTEND(attend_any, job->cache.head_size, job->value_size, job->cache.fp8)

// Where the window begins, for a token whose view ends at `end`.
INLINE long first_seen(const struct attend_job *job, long end) {
    if (!job->window || end <= job->window) return 0;
    return job->chunked ? (end - 1) / job->window * job->window : end - job->window;
}

// Runs are numbered so that each sequence's first follows from its start, with no table to build.
// A few numbers name no rows.
INLINE long first_run(const struct attend_job *job, long sequence) {
    return job->batch.query_starts[sequence] * (job->heads / job->cache.kv_heads) / TASK_ROWS +
           sequence;
}

struct run {
    struct context context;
    long first, rows;
    long shift;  // from a token's place in the batch to the length of what it sees
};

static struct run run_of(const struct attend_job *job, long task) {
    const struct batch *batch = &job->batch;
    long kv_head = task % job->cache.kv_heads, run = task / job->cache.kv_heads, sequence = 0;
    for (long end = batch->sequences; end - sequence > 1;) {
        long middle = (sequence + end) / 2;
        if (first_run(job, middle) <= run) sequence = middle;
        else end = middle;
    }
    long group = job->heads / job->cache.kv_heads, end_token = batch->query_starts[sequence + 1];
    long first =
        batch->query_starts[sequence] * group + (run - first_run(job, sequence)) * TASK_ROWS;
    long rows = min(TASK_ROWS, end_token * group - first);
    long shift = batch->lengths[sequence] - (end_token - 1);
    long length = rows > 0 ? (first + rows - 1) / group + shift : 0;
    const int32_t *table = batch->block_tables + sequence * batch->table_width;
    long seen = rows > 0 ? first_seen(job, first / group + shift) : 0;
    return (struct run){{&job->cache, table, kv_head, seen, length}, first, rows, shift};
}

static void attention_task(const void *argument, long task) {
    const struct attend_job *job = argument;
    struct run run = run_of(job, task), next = run_of(job, task + 1);
    long group = job->heads / job->cache.kv_heads, size = job->cache.head_size;
    if (run.rows <= 0) return;

    _Alignas(64) operand queries[run.rows * size];
    struct row rows[TASK_ROWS];
    for (long row = 0; row < run.rows; row++) {
        long token = (run.first + row) / group, end = token + run.shift;
        long head = run.context.kv_head * group + (run.first + row) % group;
        const element *query = (const element *)job->queries + token * job->token_stride;
        to_operands(query + head * size, queries + row * size, size);
        rows[row] = (struct row){
            .first = first_seen(job, end),
            .end = end,
            .scale =
                job->query_scales && end ? job->scale * job->query_scales[end - 1] : job->scale,
            .sink = job->sinks ? job->sinks[head] : 0,
            .out = (element *)job->out + (token * job->heads + head) * job->value_size};
    }
    bool fp8 = job->cache.fp8, latent = job->value_size != size;
    attend_fn *attend = attend_any;
    if (size == 64 && !latent) attend = fp8 ? attend_64_fp8 : attend_64;
    if (size == 128 && !latent) attend = fp8 ? attend_128_fp8 : attend_128;
    attend(job, &run.context, &next.context, run.rows, rows, queries);
}

static void attention(const struct attend_job *job) {
    pool_run(attention_task, job, first_run(job, job->batch.sequences) * job->cache.kv_heads, true);
}
