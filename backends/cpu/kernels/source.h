// Reads a checkpoint's rows as the packed layouts want them, with an output in each lane.
#pragma once

#include "bytes.h"

// Rows of any alignment. They may lie in a mapped file, so nothing past the last one's `bytes` is read.
typedef struct {
    const char *data;
    int64_t stride, count, bytes;
} Rows;

// Some plain rows of a matrix, which fill its panels from `first_panel` on.
typedef struct {
    Rows rows;
    int64_t format, first_panel;
} FloatRows;

#if LANES == 16
#define ZIPPED(n) n, n + 16, n + 1, n + 17, n + 2, n + 18, n + 3, n + 19, n + 4, n + 20, n + 5, n + 21, n + 6, n + 22, n + 7, n + 23
#elif LANES == 8
#define ZIPPED(n) n, n + 8, n + 1, n + 9, n + 2, n + 10, n + 3, n + 11
#else
#define ZIPPED(n) n, n + 4, n + 1, n + 5
#endif

// Lanes of `a` and `b` by turns, from lane `n` on.
#if defined(__clang__)
#define ZIP(a, b, n) __builtin_shufflevector(a, b, ZIPPED(n))
#else
#define ZIP(a, b, n) __builtin_shuffle(a, b, (Words){ZIPPED(n)})
#endif

INLINE void transpose(Words words[LANES]) {
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        Words zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = ZIP(words[i], words[i + LANES / 2], 0);
            zipped[2 * i + 1] = ZIP(words[i], words[i + LANES / 2], LANES / 2);
        }
        UNROLLED for (int i = 0; i < LANES; i++) words[i] = zipped[i];
    }
}

static __attribute__((noinline, unused)) void pad_rows(const Rows *rows, int64_t first, int64_t offset, Words padded[LANES]) {
    memset(padded, 0, LANES * sizeof(Words));
    for (int64_t lane = 0; lane < least(LANES, rows->count - first) && offset < rows->bytes; lane++)
        memcpy(&padded[lane], rows->data + (first + lane) * rows->stride + offset, least(sizeof(Words), rows->bytes - offset));
}

// The words from byte `offset` on, with a row in each lane. Any past the rows' edges are 0.
INLINE void load_columns(const Rows *rows, int64_t first, int64_t offset, Words words[LANES]) {
    const char *from = rows->data + first * rows->stride + offset;
    int64_t stride = rows->stride;
    Words padded[LANES];
    if (__builtin_expect(first + LANES > rows->count || offset + 4 * LANES > rows->bytes, 0))
        pad_rows(rows, first, offset, padded), from = (const char *)padded, stride = sizeof(Words);
    UNROLLED for (int lane = 0; lane < LANES; lane++) words[lane] = (Words)load(from + lane * stride);
    transpose(words);
}

// Fetches the next panel's rows in order, at the pace that these are read. The processor cannot follow so many at once.
INLINE void fetch_next_rows(const Rows *rows, int64_t first, int64_t offset, int64_t bytes) {
    const char *next = rows->data + (first + PANEL) * rows->stride + offset * LANES;
    for (int64_t line = 0; line < bytes * LANES; line += 64) __builtin_prefetch(next + line, 0, 2);
}

// A group of inputs, for a vector of outputs.
INLINE void load_weights(const FloatRows *from, int64_t first, int64_t group, Floats weights[GROUP]) {
    int64_t bytes = GROUP * element_bytes(from->format);
    fetch_next_rows(&from->rows, first, group * bytes, bytes);
    for (int64_t offset = 0; offset < bytes; offset += sizeof(Words)) {
        Words words[LANES];
        load_columns(&from->rows, first, group * bytes + offset, words);
        if (from->format == FLOAT32)
            UNROLLED for (int word = 0; word < LANES; word++) *weights++ = (Floats)words[word];
        else if (from->format == BFLOAT16)
            UNROLLED for (int word = 0; word < LANES; word++)
                *weights++ = (Floats)(words[word] << 16), *weights++ = (Floats)(words[word] & 0xFFFF0000);
        else
            UNROLLED for (int word = 0; word < LANES; word++) {
                Halves pair[2] = {__builtin_convertvector(words[word], Halves), __builtin_convertvector(words[word] >> 16, Halves)};
                *weights++ = load_halves(&pair[0]), *weights++ = load_halves(&pair[1]);
            }
    }
}
