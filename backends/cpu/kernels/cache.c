// Writes a step's keys and values into the cache.
#include "cache.h"

typedef struct {
    const Step *step;
    Matrix keys, values;
    Cache cache;
} StoreKv;

// Scattered writes miss the processor's cache, so even a few rows are worth sharing out.
static int64_t store_kv_tasks(const StoreKv *op, int threads) { return least(ceiling(*op->keys.rows, 4), threads); }

INLINE void store_head(const Cache *cache, char *page, int64_t offset, const float *key, const float *value, Format format) {
    int64_t size = cache->head_size, bytes = element_bytes(format);
    char *keys = page + (offset / PANEL * padded_head_size(cache) * PANEL + offset % PANEL) * bytes;
    for (int64_t feature = 0; feature < size; feature += LANES) {
        if (value) {
            Floats part = load_some(value + feature, size - feature);
            char *values = page + page_bytes(cache) + ((feature / PANEL * BLOCK + offset) * PANEL + feature % PANEL) * bytes;
            if (format == FLOAT16) store_low_halves(values, to_halves(part));
            else store(values, part);
        }
        Floats key_part = load_some(key + feature, size - feature);
        if (format == FLOAT16) key_part = (Floats)to_halves(key_part);
        UNROLLED for (int lane = 0; lane < LANES; lane++)  // little-endian, so a half is the start of its lane
            memcpy(keys + (feature + lane) * PANEL * bytes, (char *)&key_part + 4 * lane, bytes);
    }
}

static void store_kv(const StoreKv *op, int64_t task, int64_t tasks) {
    const Cache cache = op->cache;
    FOR_ROWS(row, op->keys) {
        int64_t position = op->step->positions[row];
        int64_t block = block_table(&cache, op->step, op->step->token_sequences[row])[position / BLOCK];
        for (int64_t head = 0; head < cache.kv_heads; head++) {
            const float *key = row_of(&op->keys, row) + head * cache.head_size;
            const float *value = cache.value_size ? NULL : row_of(&op->values, row) + head * cache.head_size;
            char *page = keys_of(&cache, block, head);
            if (cache.format == FLOAT16) store_head(&cache, page, position % BLOCK, key, value, FLOAT16);
            else store_head(&cache, page, position % BLOCK, key, value, FLOAT32);
        }
    }
}

KERNEL(store_kv, StoreKv);
