// One layer's paged KV cache. Keys and values both lie as panels, so attention multiplies by them as by weights.
#pragma once

#include "kernel.h"
#include "tile.h"

#define BLOCK CHUNK  // tokens
#define MAX_HEAD_SIZE 576

// `[block][kv head]`, then keys as `[BLOCK / PANEL][feature][PANEL]` and values as `[feature / PANEL][BLOCK][PANEL]`.
// Features are padded with zeros to whole chunks.
typedef struct {
    char *data;
    int64_t block_stride, kv_heads, head_size, format, group;
    int64_t value_size;  // if not 0, only keys are stored, and the values are this many of their last features
} Cache;

INLINE int64_t padded_head_size(const Cache *cache) { return ceiling(cache->head_size, CHUNK) * CHUNK; }

INLINE int64_t output_size(const Cache *cache) { return cache->value_size ? cache->value_size : cache->head_size; }

INLINE int64_t output_panels(const Cache *cache) { return ceiling(output_size(cache), CHUNK) * CHUNK / PANEL; }

// The size of one head's keys in one block, and the distance from them to its values.
INLINE int64_t page_bytes(const Cache *cache) { return BLOCK * padded_head_size(cache) * element_bytes(cache->format); }

INLINE const int32_t *block_table(const Cache *cache, const Step *step, int64_t sequence) {
    return step->block_tables + (cache->group * step->sequences + sequence) * step->table_width;
}

INLINE char *keys_of(const Cache *cache, int64_t block, int64_t kv_head) {
    return cache->data + block * cache->block_stride + kv_head * (cache->value_size ? 1 : 2) * page_bytes(cache);
}
