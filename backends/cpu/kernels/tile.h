// The one inner loop, shared by matmul and attention.
//
// Weights lie in panels: for each input, the weights of PANEL outputs side by side. Each output is a single chain
// of multiply-adds in input order, so neither the batch, the tiling nor the thread count can change a bit of it.
#pragma once

#include "pairs.h"

#define PANEL (2 * LANES)
#define CHUNK 32                       // inputs lie in chunks, [row][CHUNK], so that one pointer reaches every row
#define TILE (LANES == 16 ? 12 : 6)    // as many rows as the registers can hold sums for

// The last two are paired: an "input" below is then two neighbouring ones, as 16 bits each in one word.
// INT8 weights meet rows of 16-bit integers, and their sums are exact.
typedef enum { FLOAT32, FLOAT16, BFLOAT16, INT8, BFLOAT16_PAIRS } Format;

INLINE bool is_paired(Format format) { return format >= INT8; }

INLINE int64_t element_bytes(Format format) { return format == FLOAT32 || format == BFLOAT16_PAIRS ? 4 : 2; }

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
    } else if (format == INT8) {
        wide[0] = load_bytes_as_shorts(weights), wide[1] = load_bytes_as_shorts(weights + 2 * LANES);
    } else {
        wide[0] = load(weights), wide[1] = load(weights + 4 * LANES);
    }
}

INLINE void add_products(Floats sums[2], const float *input, const Floats weights[2], Format format) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // This needs all 16 registers, and left to itself the compiler spills the sums.
    if (format == INT8) {
        Floats low = sums[0], high = sums[1];
        __asm__("vbroadcastss %4, %%ymm14\n\t"
                "vpmaddwd %2, %%ymm14, %%ymm15\n\tvpaddd %%ymm15, %0, %0\n\t"
                "vpmaddwd %3, %%ymm14, %%ymm14\n\tvpaddd %%ymm14, %1, %1"
                : "+x"(low), "+x"(high) : "x"(weights[0]), "x"(weights[1]), "m"(*input) : "xmm14", "xmm15");
        sums[0] = low, sums[1] = high;
        return;
    }
#endif
    uint32_t word;
    memcpy(&word, input, sizeof word);
    Floats inputs = (Floats)(word + (Words){0});
    UNROLLED for (int half = 0; half < 2; half++)
        sums[half] = format == INT8             ? add_short_products(inputs, weights[half], sums[half])
                     : format == BFLOAT16_PAIRS ? add_bfloat_products(inputs, weights[half], sums[half])
                                                : multiply_add(inputs, weights[half], sums[half]);
}

// Memory to fetch while computing, `step` bytes for each input.
typedef struct {
    const char *next;
    int64_t step;
} Ahead;

// Adds `count` inputs of one chunk to `sums[panel * rows + row]`. `rows`, `panels` and `format` must be constants.
INLINE void accumulate(Floats sums[][2], const float *chunk, int64_t count, const char *weights, int64_t panel_bytes,
                       Ahead *ahead, int rows, int panels, Format format) {
    _Pragma("GCC unroll 2") for (int64_t input = 0; input < count; input++) {
        UNROLLED for (int panel = 0; panel < panels; panel++) {
            Floats wide[2];
            widen(weights + panel * panel_bytes + input * PANEL * element_bytes(format), format, wide);
            __builtin_prefetch(ahead->next + panel * panel_bytes, 0, 2);
            UNROLLED for (int row = 0; row < rows; row++) {
                add_products(sums[panel * rows + row], chunk + row * CHUNK + input, wide, format);
            }
        }
        ahead->next += ahead->step;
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
