// Writes a step's keys and values into the cache.
#include "cache.h"

typedef struct {
    const Step *step;
    Matrix keys, values;
    Cache cache;
} Remember;

// Scattered writes miss the processor's cache, so even a few rows are worth sharing out.
static int64_t remember_tasks(const Remember *op, int threads) { return least(ceiling(*op->keys.rows, 4), threads); }

static void remember(const Remember *op, int64_t task, int64_t tasks) {
    const Cache *cache = &op->cache;
    int64_t size = cache->head_size, padded = padded_head_size(cache);
    FOR_ROWS(row, op->keys) {
        int64_t position = op->step->positions[row], offset = position % BLOCK;
        int64_t block = block_table(cache, op->step, op->step->token_sequences[row])[position / BLOCK];
        for (int64_t head = 0; head < cache->kv_heads; head++) {
            const float *key = row_of(&op->keys, row) + head * size, *value = row_of(&op->values, row) + head * size;
            float *keys = (float *)keys_of(cache, block, head), *values = keys + BLOCK * padded;
            keys += offset / PANEL * padded * PANEL + offset % PANEL;
            for (int64_t feature = 0; feature < size; feature++) keys[feature * PANEL] = key[feature];
            for (int64_t feature = 0; feature < size; feature += LANES)
                store(values + (feature / PANEL * BLOCK + offset) * PANEL + feature % PANEL,
                      load_some(value + feature, size - feature));
        }
    }
}

KERNEL(remember, Remember);
