// Gathers a matrix's rows into the tiles that matmul.c reads, in the form that its weights call for.
// Each row is rounded by itself, which keeps its result independent of the batch.
#include "panels.h"
#include "rounding.h"

typedef struct {
    Matrix in;
    Panels weights;
    float *tiles;  // [tile][chunk or group][row], with rows shared evenly between tiles
} TileRows;

static int64_t tile_rows_tasks(const TileRows *op, int threads) {
    return least(row_tasks(&op->in, threads), count_tiles(&op->in));
}

INLINE void copy_row(const float *from, int64_t width, float *to, int64_t rows, Format format) {
    int64_t per_chunk = CHUNK * inputs_per_word(format);
    for (int64_t first = 0; first < width; first += per_chunk, to += rows * CHUNK)
        UNROLLED for (int64_t i = 0; i < per_chunk; i += LANES) {
            Floats values = load_some(from + first + i, width - first - i);
            if (format == BFLOAT16_PAIRS) store_low_halves(to + i / 2, to_bfloats(values));
            else store(to + i, values);
        }
}

static void tile_rows(const TileRows *op, int64_t task, int64_t tasks) {
    int64_t tiles = count_tiles(&op->in), width = op->in.width;
    for (Range mine = share(tiles, task, tasks); mine.start < mine.end; mine.start++) {
        Range rows = share(*op->in.rows, mine.start, tiles);
        float *tile = op->tiles + rows.start * tile_words_per_row(&op->weights);
        for (int64_t row = 0, count = rows.end - rows.start; row < count; row++) {
            const float *from = row_of(&op->in, rows.start + row);
            if (op->weights.format == INT8) round_row(from, width, (Group *)tile + row, count);
            else if (op->weights.format == BFLOAT16_PAIRS)
                copy_row(from, width, tile + row * CHUNK, count, BFLOAT16_PAIRS);
            else copy_row(from, width, tile + row * CHUNK, count, FLOAT32);
        }
    }
}

KERNEL(tile_rows, TileRows);
