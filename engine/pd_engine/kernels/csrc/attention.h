// Storing keys and values in the paged cache, and causal attention over it.
//
// A task takes one KV head and a run of one sequence's query *rows*: a row is one token's query
// for one of the heads that share that KV head. It packs the context into panels, a *span* at a
// time, and keeps a running softmax. Spans start at fixed positions and a decode is only a short
// run of rows, so a token's result does not depend on how its sequence was cut into steps.
#pragma once

#include <math.h>

#include "kernels.h"
#include "panel.h"
#include "pool.h"

enum {
    SPAN = 128,
    TASK_ROWS = 16 * TILE,
    STORE_TASK_TOKENS = 8,
    // Positions to fetch before each of the four things that are done to a panel.
    BURST = PANEL / 4,
};

static const element ZEROS[MAX_HEAD_SIZE];

INLINE element *key_at(const struct cache *cache, long block, long kv_head, long offset) {
    return (element *)cache->data + block * cache->block_stride + kv_head * cache->head_stride +
           offset * cache->head_size;
}

static void store_task(const void *argument, long task) {
    const struct store_job *job = argument;
    const struct cache *cache = &job->cache;
    long size = cache->head_size, end = min((task + 1) * STORE_TASK_TOKENS, job->tokens);
    for (long token = task * STORE_TASK_TOKENS; token < end; token++) {
        long slot = job->slots[token];
        const element *keys = (const element *)job->keys + token * job->key_stride;
        const element *values = (const element *)job->values + token * job->value_stride;
        for (long head = 0; slot >= 0 && head < cache->kv_heads; head++) {
            element *key = key_at(cache, slot / cache->block_size, head, slot % cache->block_size);
            memcpy(key, keys + head * size, size * sizeof(element));
            memcpy(key + cache->value_offset, values + head * size, size * sizeof(element));
        }
    }
}

static void store_kv(const struct store_job *job) {
    pool_run(store_task, job, ceil_div(job->tokens, STORE_TASK_TOKENS), true);
}

// One KV head of one sequence, as far as a task may read it.
struct context {
    const struct cache *cache;
    const int32_t *table;
    long kv_head, length;
};

// Finds the keys of `count` positions, and returns how many of them the context has.
static long locate(const struct context *c, long start, long count, const element **keys) {
    const struct cache *cache = c->cache;
    long size = cache->head_size, block = start / cache->block_size;
    long offset = start % cache->block_size, found = max(0, min(count, c->length - start));
    for (long i = 0; i < found; block++, offset = 0) {
        const element *key = key_at(cache, c->table[block], c->kv_head, offset);
        for (long end = min(found, i + cache->block_size - offset); i < end; i++, key += size)
            keys[i] = key;
    }
    return found;
}

// Blocks are scattered, so the hardware cannot guess the next one. While a span is worked on, the
// following one is fetched: a few positions at a time, since a long burst stalls the core.
struct lookahead {
    const element *keys[SPAN];
    long value_offset, count, fetched;
};

// Past the end of a context follows the `next` task's.
INLINE void look_ahead(struct lookahead *a, const struct context *c, const struct context *next,
                       long start) {
    long count = min(SPAN, c->length - start), own = locate(c, start + SPAN, count, a->keys);
    a->count = own + locate(next, max(0, start + SPAN - c->length), count - own, a->keys + own);
    a->value_offset = c->cache->value_offset;
    a->fetched = 0;
}

INLINE void fetch(struct lookahead *a, long positions, long size) {
    for (long end = min(a->fetched + positions, a->count); a->fetched < end; a->fetched++) {
        for (long i = 0; i < size; i += 64 / sizeof(element)) {
            _mm_prefetch(a->keys[a->fetched] + i, _MM_HINT_T1);
            _mm_prefetch(a->keys[a->fetched] + a->value_offset + i, _MM_HINT_T1);
        }
    }
}

// Values are summed over positions, so here a word holds PER_WORD consecutive positions.
INLINE slice value_slice(const element *const *values, long at, long size) {
    slice s = {load_words(values[0] + at, size - at)};
    if (PER_WORD == 1) s.high = load_words(values[0] + at + LANES, size - at - LANES);
    else zip_halves(s.low, load_words(values[1] + at, size - at), &s.low, &s.high);
    return s;
}

// Keys become panels of PANEL positions, and values panels of PANEL features.
INLINE void pack_span(const struct context *c, long size, long start, slice *key_panels,
                      slice *value_panels, struct lookahead *ahead) {
    const element *keys[SPAN], *values[SPAN];
    long count = locate(c, start, SPAN, keys);
    for (long i = 0; i < count; i++) values[i] = keys[i] + c->cache->value_offset;
    // Never whatever the block holds past the context, since a weight of zero does not hide a NaN.
    for (long i = count; i % PANEL; i++) keys[i] = values[i] = ZEROS;

    for (long first = 0; first < count; first += PANEL) {
        fetch(ahead, BURST, size);
        pack_panel(keys + first, size, key_panels + first / PANEL * (size / PER_WORD));
        fetch(ahead, BURST, size);
        for (long i = first; i < first + PANEL; i += PER_WORD)
            for (long at = 0; at < size; at += PANEL)
                value_panels[(at / PANEL * SPAN + i) / PER_WORD] =
                    value_slice(values + i, at, size);
    }
}

// A row's softmax so far: its highest score, and the sum of its weights relative to that.
struct softmax {
    floats total;
    float peak;
};

// Turns `count` scores, of which the row may see the first `visible`, into weights. Returns the
// factor by which the weights of earlier spans shrink.
INLINE floats weigh(struct softmax *s, floats *scores, long count, long visible, float scale,
                    operand *weights) {
    long vectors = ceil_div(count, LANES);
    for (long i = max(visible, 0) / LANES; i < vectors; i++) {
        words seen = (words)(LANE_NUMBERS < (float)(visible - i * LANES));
        scores[i] = (floats)(((words)scores[i] & seen) | ((words)splat(-INFINITY) & ~seen));
    }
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

// `visible` rises with the row, and is where each one's view of the context ends.
INLINE void attend(const struct context *c, const struct context *next, long size, long rows,
                   float scale, const operand *queries, const long *visible, element **outs) {
    long depth = size / PER_WORD, vectors = 2 * ceil_div(size, PANEL);
    slice key_panels[SPAN / PANEL * depth], value_panels[vectors / 2 * SPAN / PER_WORD];
    floats sums[rows][vectors], scores[TILE][SPAN / LANES];
    _Alignas(64) operand weights[TILE][SPAN];
    struct softmax softmax[rows];
    memset(sums, 0, sizeof sums);
    for (long row = 0; row < rows; row++) softmax[row] = (struct softmax){splat(0), -INFINITY};

    for (long start = 0; start < c->length; start += SPAN) {
        struct lookahead ahead;
        look_ahead(&ahead, c, next, start);
        pack_span(c, size, start, key_panels, value_panels, &ahead);
        for (long first = 0; first < rows; first += TILE) {
            long tile = min(TILE, rows - first),
                 count = min(SPAN, visible[first + tile - 1] - start);
            if (count <= 0) continue;

            struct product p = {
                queries + first * size,       size, key_panels, depth, scores[0], SPAN / LANES,
                .ahead = (const char *)scores};
            for (long at = 0; at < count; at += PANEL, p.panel += depth, p.sums += 2) {
                fetch(&ahead, BURST, size);
                multiply(&p, tile);
            }

            for (long i = 0, row = first; i < tile; i++, row++) {
                floats shrink =
                    weigh(&softmax[row], scores[i], count, visible[row] - start, scale, weights[i]);
                for (long at = 0; at < vectors; at++) sums[row][at] *= shrink;
            }

            p = (struct product){weights[0],  SPAN,    value_panels, ceil_div(count, PER_WORD),
                                 sums[first], vectors, true,         .ahead = (const char *)scores};
            for (long at = 0; at < size; at += PANEL, p.panel += SPAN / PER_WORD, p.sums += 2) {
                fetch(&ahead, 2 * BURST, size);
                multiply(&p, tile);
            }
        }
        fetch(&ahead, SPAN, size);
    }
    for (long row = 0; row < rows; row++) {
        float inverse = c->length ? 1 / lane_sum(softmax[row].total) : 0;
        for (long at = 0; at < size; at += LANES)
            store(outs[row] + at, size - at, sums[row][at / LANES] * inverse);
    }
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
    return (struct run){{&job->cache, table, kv_head, length}, first, rows, shift};
}

static void attention_task(const void *argument, long task) {
    const struct attend_job *job = argument;
    struct run run = run_of(job, task), next = run_of(job, task + 1);
    long group = job->heads / job->cache.kv_heads, size = job->cache.head_size, rows = run.rows;
    if (rows <= 0) return;

    _Alignas(64) operand queries[rows * size];
    element *outs[TASK_ROWS];
    long visible[TASK_ROWS];
    for (long row = 0; row < rows; row++) {
        long token = (run.first + row) / group;
        long head = run.context.kv_head * group + (run.first + row) % group;
        const element *query = (const element *)job->queries + token * job->token_stride;
        to_operands(query + head * size, queries + row * size, size);
        outs[row] = (element *)job->out + (token * job->heads + head) * size;
        visible[row] = token + run.shift;
    }
    float scale = job->scale;
    // The usual head sizes get code of their own, with no checks for a partial vector.
    if (size == 64) attend(&run.context, &next.context, 64, rows, scale, queries, visible, outs);
    else if (size == 128)
        attend(&run.context, &next.context, 128, rows, scale, queries, visible, outs);
    else attend(&run.context, &next.context, size, rows, scale, queries, visible, outs);
}

static void attention(const struct attend_job *job) {
    pool_run(attention_task, job, first_run(job, job->batch.sequences) * job->cache.kv_heads, true);
}
