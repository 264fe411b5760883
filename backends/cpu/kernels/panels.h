// A weight matrix, laid out as tile.h reads it.
#pragma once

#include "bytes.h"
#include "kernel.h"

// `[panel][input][PANEL]`, padded with zeros to whole chunks of inputs and whole panels.
typedef struct {
    char *data;
    int64_t outputs, inputs, format;
    float *scales;  // of each output's integers, for INT8
} Panels;

INLINE int64_t words_per_row(const Panels *panels) {
    if (panels->format == INT8) return ceiling(panels->inputs, GROUP) * GROUP_WORDS;
    return ceiling(panels->inputs, CHUNK * inputs_per_word(panels->format)) * CHUNK;
}

INLINE int64_t tile_words_per_row(const Panels *panels) {
    return panels->format == INT8 ? ceiling(panels->inputs, GROUP) * (int64_t)sizeof(Group) / 4 : words_per_row(panels);
}

INLINE int64_t bytes_per_panel(const Panels *panels) {
    return words_per_row(panels) * PANEL * element_bytes(panels->format);
}

INLINE int64_t count_tiles(const Matrix *matrix) { return ceiling(*matrix->rows, TILE); }

// What a table's rows are looked up by.
INLINE const int32_t *keys_by(const Step *step, int64_t by) {
    return by == 0 ? step->tokens : by == 1 ? step->positions : by == 2 ? step->adapters : step->token_types;
}
