// Where the values are part of the keys, the cache holds only keys. A block's values are laid out when they are needed.
#pragma once

#include "cache.h"

typedef float Values[MAX_HEAD_SIZE * BLOCK] __attribute__((aligned(64)));  // one block's, as in `Cache`

// The lanes of one half of each vector, in turns.
INLINE Floats interleave(Floats a, Floats b, int half) {
#if defined(__clang__)
    Floats both;
    UNROLLED for (int lane = 0; lane < LANES; lane++) both[lane] = (lane % 2 ? b : a)[(half * LANES + lane) / 2];
    return both;
#else
    Ints lanes = lane_numbers();
    return __builtin_shuffle(a, b, ((lanes + half * LANES) >> 1) + (lanes & 1) * LANES);
#endif
}

INLINE void transpose(Floats square[LANES]) {
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        Floats next[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) next[i] = interleave(square[i / 2], square[(LANES + i) / 2], i % 2);
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

INLINE void values_in(const Cache *cache, const char *keys, Values values, Format format) {
    int64_t size = cache->value_size, skipped = cache->head_size - size, bytes = element_bytes(format);
    for (int64_t first = 0; first < BLOCK; first += PANEL)
        for (int64_t feature = 0; feature < output_panels(cache) * PANEL; feature += LANES)
            for (int64_t token = first; token < first + PANEL; token += LANES) {
                const char *from = keys + (first * padded_head_size(cache) + (skipped + feature) * PANEL + token - first) * bytes;
                float *to = values + (feature / PANEL * BLOCK + token) * PANEL + feature % PANEL;
                Floats square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++, from += PANEL * bytes)
                    square[i] = feature + i >= size ? splat(0) : format == FLOAT16 ? load_halves(from) : load(from);
                transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++) store(to + i * PANEL, square[i]);
            }
}

static void values_of(const Cache *cache, const char *keys, Values values) {
    if (cache->format == FLOAT16) values_in(cache, keys, values, FLOAT16);
    else values_in(cache, keys, values, FLOAT32);
}
