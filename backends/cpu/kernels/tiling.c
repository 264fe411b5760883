// Gathers a matrix's rows into the tiles that matmul.c reads, in the form that its weights call for.
#include <math.h>

#include "panels.h"

typedef struct {
    Matrix in;
    Panels weights;
    float *tiles;   // [tile][chunk][row][CHUNK], with rows shared evenly between tiles
    float *scales;  // for each row, where they become integers
} TileRows;

static int64_t tile_rows_tasks(const TileRows *op, int threads) {
    return least(row_tasks(&op->in, threads), count_tiles(&op->in));
}

// As fine as 16 bits allow, unless the row's sums with 8-bit weights could then overflow 32 bits.
// It depends on the row alone, which keeps a result independent of the batch.
static float integer_scale(const float *row, int64_t width) {
    Floats largest = {0}, total = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        Floats size = magnitude(load_some(row + i, width - i));
        largest = larger(size, largest), total += size;
    }
    float bound = lane_sum(total) * 127 / (2.1e9f - 64.0f * width);
    return isfinite(bound) ? fmaxf(fmaxf(lane_max(largest) / 32767, bound), 1e-30f) : NAN;
}

INLINE void tile_row(const TileRows *op, int64_t row, float *to, int64_t rows, Format format) {
    const float *from = row_of(&op->in, row);
    int64_t width = op->in.width, per_word = is_paired(format) ? 2 : 1;
    float inverse = format == INT8 ? 1 / (op->scales[row] = integer_scale(from, width)) : 1;
    for (int64_t first = 0; first < width; first += CHUNK * per_word, to += rows * CHUNK)
        UNROLLED for (int64_t i = 0; i < CHUNK * per_word; i += LANES) {
            Floats values = load_some(from + first + i, width - first - i);
            if (format == INT8) store_low_halves(to + i / 2, to_integers(values * inverse));
            else if (format == BFLOAT16_PAIRS) store_low_halves(to + i / 2, to_bfloats(values));
            else store(to + i, values);
        }
}

static void tile_rows(const TileRows *op, int64_t task, int64_t tasks) {
    int64_t tiles = count_tiles(&op->in), words = words_per_row(&op->weights);
    for (Range mine = share(tiles, task, tasks); mine.start < mine.end; mine.start++) {
        Range rows = share(*op->in.rows, mine.start, tiles);
        for (int64_t row = rows.start, count = rows.end - rows.start; row < rows.end; row++) {
            float *to = op->tiles + rows.start * words + (row - rows.start) * CHUNK;
            if (op->weights.format == INT8) tile_row(op, row, to, count, INT8);
            else if (op->weights.format == BFLOAT16_PAIRS) tile_row(op, row, to, count, BFLOAT16_PAIRS);
            else tile_row(op, row, to, count, FLOAT32);
        }
    }
}

KERNEL(tile_rows, TileRows);
