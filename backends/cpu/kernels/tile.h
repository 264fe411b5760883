// The one inner loop, shared by matmul and attention.
//
// Weights lie in panels: for each input, the weights of PANEL outputs side by side. Each output is a single chain
// of multiply-adds in input order, so neither the batch, the tiling nor the thread count can change a bit of it.
#pragma once

#include "narrow.h"

#define PANEL (2 * LANES)
#define CHUNK 32                       // inputs lie in chunks, [row][CHUNK], so that one pointer reaches every row
#define TILE (LANES == 16 ? 12 : 6)    // as many rows as the registers can hold sums for

// In the last two, several inputs share a 32-bit word, which then counts as one "input" below. INT8 is in bytes.h.
typedef enum { FLOAT32, FLOAT16, BFLOAT16, INT8, BFLOAT16_PAIRS } Format;

INLINE int64_t inputs_per_word(Format format) { return format == INT8 ? 4 : format == BFLOAT16_PAIRS ? 2 : 1; }

INLINE int64_t element_bytes(Format format) { return format == FLOAT16 || format == BFLOAT16 ? 2 : 4; }

// In bfloat16, outputs i and LANES + i share a 32-bit lane, so that a shift and a mask widen them.
INLINE int64_t place_in_panel(int64_t output, Format format) {
    return format == BFLOAT16 ? output % LANES * 2 + output / LANES : output;
}

INLINE void widen(const char *weights, Format format, Floats wide[2]) {
    if (format == BFLOAT16) {
        Words pairs = (Words)load(weights);
        wide[0] = (Floats)(pairs << 16), wide[1] = (Floats)(pairs & 0xFFFF0000);
    } else if (format == FLOAT16) {
        wide[0] = load_halves(weights), wide[1] = load_halves(weights + 2 * LANES);
    } else {
        wide[0] = load(weights), wide[1] = load(weights + 4 * LANES);
    }
}

INLINE Floats add_products(Floats sums, const float *input, Floats weights, Format format) {
    if (format != BFLOAT16_PAIRS) return multiply_add(splat(*input), weights, sums);
    uint32_t word;
    memcpy(&word, input, sizeof word);
    Words pairs = word + (Words){0};
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sums, (__m512bh)pairs, (__m512bh)weights);
#else
    sums = multiply_add((Floats)(pairs & 0xFFFF0000), (Floats)((Words)weights & 0xFFFF0000), sums);
    return multiply_add((Floats)(pairs << 16), (Floats)((Words)weights << 16), sums);
#endif
}

#define STREAMS 4  // a core reads memory about 1.5 times as fast from this many places at once as from one
#define LEAD 6144  // bytes of weights that are on their way from memory, in all streams together
#define NEAR 512   // bytes, for reads that may soon end

// Memory to fetch while computing, `step` bytes for each input.
typedef struct {
    const char *next;
    int64_t step;
} Ahead;

// With no `ahead`, the weights are a stream: one of several `panels`, or alone a short page of the cache.
INLINE void fetch(Ahead *ahead, const char *weights, int panels) {
    if (ahead) __builtin_prefetch(ahead->next, 0, 2), ahead->next += ahead->step;
    else __builtin_prefetch(weights + (panels > 1 ? LEAD / panels : NEAR), 0, 3);
}

// Adds `count` inputs of one chunk to `sums[panel * rows + row]`. `rows`, `panels` and `format` must be constants.
INLINE void accumulate(Floats sums[][2], const float *chunk, int64_t count, const char *weights, int64_t panel_stride,
                       Ahead *ahead, int rows, int panels, Format format) {
    _Pragma("GCC unroll 2") for (int64_t input = 0; input < count; input++)
        UNROLLED for (int panel = 0; panel < panels; panel++) {
            const char *from = weights + panel * panel_stride + input * PANEL * element_bytes(format);
            Floats wide[2];
            widen(from, format, wide);
            fetch(ahead, from, panels);
            UNROLLED for (int row = 0; row < rows; row++) {
                Floats *sum = sums[panel * rows + row];
                UNROLLED for (int half = 0; half < 2; half++)
                    sum[half] = add_products(sum[half], chunk + row * CHUNK + input, wide[half], format);
            }
        }
}

// Runs `CALL(n)` with `rows` as the constant n.
#define ROWS_CASE(n, CALL) \
    case n:                \
        if (n <= TILE) CALL((n <= TILE ? n : 1)); \
        break;
#define WITH_CONSTANT_ROWS(rows, CALL)                                                    \
    switch (rows) {                                                                       \
        ROWS_CASE(1, CALL) ROWS_CASE(2, CALL) ROWS_CASE(3, CALL) ROWS_CASE(4, CALL)       \
        ROWS_CASE(5, CALL) ROWS_CASE(6, CALL) ROWS_CASE(7, CALL) ROWS_CASE(8, CALL)       \
        ROWS_CASE(9, CALL) ROWS_CASE(10, CALL) ROWS_CASE(11, CALL) ROWS_CASE(12, CALL)    \
    }
