// The paged cache: storing keys and values in it, and packing them into panels for attention.
#pragma once

#include "fp8.h"
#include "kernels.h"
#include "panel.h"
#include "pool.h"

enum {
    SPAN = 128,
    STORE_TASK_TOKENS = 8,
    // Positions to fetch before each of the four things that are done to a panel.
    BURST = PANEL / 4,
};

static const element ZEROS[MAX_HEAD_SIZE];

INLINE long item_bytes(const struct cache *cache) { return cache->fp8 ? 1 : sizeof(element); }

INLINE char *key_at(const struct cache *cache, long block, long kv_head, long offset) {
    long items =
        block * cache->block_stride + kv_head * cache->head_stride + offset * cache->head_size;
    return (char *)cache->data + items * item_bytes(cache);
}

INLINE void store_head(const struct cache *cache, const element *from, char *to, float factor) {
    if (cache->fp8) write_fp8(from, (uint8_t *)to, cache->head_size, factor);
    else memcpy(to, from, cache->head_size * sizeof(element));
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
            char *key = key_at(cache, slot / cache->block_size, head, slot % cache->block_size);
            char *value = key + cache->value_offset * item_bytes(cache);
            store_head(cache, keys + head * size, key, job->key_factor);
            if (job->values) store_head(cache, values + head * size, value, job->value_factor);
        }
    }
}

static void store_kv(const struct store_job *job) {
    pool_run(store_task, job, ceil_div(job->tokens, STORE_TASK_TOKENS), true);
}

// One KV head of one sequence. A task reads its positions from `first` up to `length`.
struct context {
    const struct cache *cache;
    const int32_t *table;
    long kv_head, first, length;
};

// What attention is compiled for, where it is constant.
struct head_format {
    long size, value_size;
    bool fp8;
};

INLINE long bytes_of(struct head_format f, long items) {
    return items * (f.fp8 ? 1 : sizeof(element));
}

// Finds the keys of `count` positions, and returns how many of them the context has.
INLINE long locate(const struct context *c, struct head_format f, long start, long count,
                   const element **keys) {
    const struct cache *cache = c->cache;
    long block = start / cache->block_size, offset = start % cache->block_size;
    long found = max(0, min(count, c->length - start));
    for (long i = 0; i < found; block++, offset = 0) {
        long items = c->table[block] * cache->block_stride + c->kv_head * cache->head_stride;
        const char *key = (const char *)cache->data + bytes_of(f, items + offset * f.size);
        for (long end = min(found, i + cache->block_size - offset); i < end; i++) {
            keys[i] = (const element *)key;
            key += bytes_of(f, f.size);
        }
    }
    return found;
}

// Blocks are scattered, so the hardware cannot guess the next one. While a span is worked on, the
// following one is fetched: a few positions at a time, since a long burst stalls the core.
struct lookahead {
    const element *keys[SPAN];
    long value_offset, count, fetched;
};

// `end` is that of the current span. Past the end of a context follows the `next` task's.
INLINE void look_ahead(struct lookahead *a, const struct context *c, const struct context *next,
                       struct head_format f, long end) {
    long count = min(SPAN, c->length - (end - SPAN)), own = locate(c, f, end, count, a->keys);
    long start = next->first + max(0, end - c->length);
    a->count = own + locate(next, f, start, count - own, a->keys + own);
    a->value_offset = bytes_of(f, c->cache->value_offset);
    a->fetched = 0;
}

INLINE void fetch(struct lookahead *a, long positions, struct head_format f) {
    for (long end = min(a->fetched + positions, a->count); a->fetched < end; a->fetched++) {
        const char *key = (const char *)a->keys[a->fetched];
        for (long i = 0; i < bytes_of(f, f.size); i += 64) {
            prefetch(key + i);
            prefetch(key + a->value_offset + i);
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
INLINE void pack_span(const struct context *c, struct head_format f, long start, long end,
                      slice *key_panels, slice *value_panels, struct lookahead *ahead) {
    const element *keys[SPAN], *values[SPAN];
    long skipped = max(0, c->first - start), value_offset = c->cache->value_offset;
    long count = skipped + locate(c, f, start + skipped, end - start - skipped, keys + skipped);
    for (long i = skipped; !f.fp8 && i < count; i++) values[i] = keys[i] + value_offset;
    // Never whatever a block holds outside the context, since a weight of zero does not hide a NaN.
    for (long i = 0; i < skipped; i++) keys[i] = values[i] = ZEROS;
    for (long i = count; i % PANEL; i++) keys[i] = values[i] = ZEROS;

    _Alignas(64) element widened[f.fp8 ? PANEL : 1][2][ceil_div(f.size, FP8_RUN) * FP8_RUN];
    for (long first = 0; first < count; first += PANEL) {
        for (long i = max(first, skipped); f.fp8 && i < min(first + PANEL, count); i++) {
            element *key = widened[i - first][0], *value = widened[i - first][value_offset != 0];
            read_fp8((const uint8_t *)keys[i], key, f.size);
            if (value_offset) read_fp8((const uint8_t *)keys[i] + value_offset, value, f.size);
            keys[i] = key, values[i] = value;
        }
        fetch(ahead, BURST, f);
        pack_panel(keys + first, f.size, key_panels + first / PANEL * (f.size / PER_WORD));
        fetch(ahead, BURST, f);
        for (long i = first; i < first + PANEL; i += PER_WORD)
            for (long at = 0; at < f.value_size; at += PANEL)
                value_panels[(at / PANEL * SPAN + i) / PER_WORD] =
                    value_slice(values + i, at, f.value_size);
    }
}
