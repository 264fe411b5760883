// A linear layer: each tile of rows, as tiling.c laid them out, meets each panel of weights.
#include "panels.h"

#define TILES_PER_TASK (192 / TILE)  // bounds the rows that must stay in cache while panels stream past
#define FEW_ROWS 2                   // these take a whole group of panels at once

typedef struct {
    const float *tiles;
    Panels weights;
    const float *bias;  // padded like the panels, or NULL
    Matrix out;         // padded likewise
} Matmul;

INLINE void multiply(const Matmul *op, int64_t first_row, int64_t first_panel, Ahead ahead, int rows, int panels,
                     Format format) {
    int64_t panel_bytes = bytes_per_panel(&op->weights);
    const float *chunk = op->tiles + first_row * tile_words_per_row(&op->weights);
    const char *weights = op->weights.data + first_panel * panel_bytes, *end = weights + panel_bytes;
    Floats sums[TILE][2];
    UNROLLED for (int sum = 0; sum < rows * panels; sum++) sums[sum][0] = sums[sum][1] = splat(0);
    if (format == INT8)
        for (const Group *groups = (const Group *)chunk; weights < end; groups += rows, weights += GROUP * PANEL)
            accumulate_group(sums, groups, weights, panel_bytes, &ahead, rows, panels);
    else
        for (; weights < end; chunk += rows * CHUNK, weights += CHUNK * PANEL * element_bytes(format))
            accumulate(sums, chunk, CHUNK, weights, panel_bytes, &ahead, rows, panels, format);
    UNROLLED for (int panel = 0; panel < panels; panel++)
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int half = 0; half < 2; half++) {
                int64_t column = (first_panel + panel) * PANEL + half * LANES;
                Floats sum = sums[panel * rows + row][half];
                if (format == INT8) sum *= load(op->weights.scales + column);
                store(row_of(&op->out, first_row + row) + column, op->bias ? sum + load(op->bias + column) : sum);
            }
}

INLINE void multiply_group(const Matmul *op, Range tiles, int64_t group, Format format) {
    int64_t panel_bytes = bytes_per_panel(&op->weights), input_bytes = PANEL * element_bytes(format);
    int64_t rows = *op->out.rows, count = tiles.end - tiles.start;
    int at_once = rows <= FEW_ROWS ? PANEL_GROUP : 1;  // rows are shared evenly, so no tile of several is this short
    for (int64_t panel = group * PANEL_GROUP; panel < (group + 1) * PANEL_GROUP; panel += at_once) {
        // The tiles fetch the next panel between them, so that memory is busy all the while.
        Ahead ahead = {op->weights.data + (panel + at_once) * panel_bytes, ceiling(input_bytes, count)};
        for (int64_t tile = tiles.start; tile < tiles.end; tile++) {
            Range range = share(rows, tile, count_tiles(&op->out));
#define CALL(n) multiply(op, range.start, panel, ahead, n, n <= FEW_ROWS ? PANEL_GROUP : 1, format)
            WITH_CONSTANT_ROWS(range.end - range.start, CALL)
#undef CALL
            ahead.next += panel_bytes / input_bytes * ahead.step;
        }
    }
}

INLINE int64_t count_groups(const Matmul *op) { return ceiling(op->weights.outputs, PANEL_GROUP * PANEL); }

static int64_t matmul_tasks(const Matmul *op, int threads) {
    return count_groups(op) * ceiling(count_tiles(&op->out), TILES_PER_TASK);
}

static void matmul(const Matmul *op, int64_t task, int64_t tasks) {
    int64_t groups = count_groups(op);
    Range tiles = share(count_tiles(&op->out), task / groups, tasks / groups);
    if (op->weights.format == BFLOAT16) multiply_group(op, tiles, task % groups, BFLOAT16);
    else if (op->weights.format == FLOAT16) multiply_group(op, tiles, task % groups, FLOAT16);
    else if (op->weights.format == INT8) multiply_group(op, tiles, task % groups, INT8);
    else if (op->weights.format == BFLOAT16_PAIRS) multiply_group(op, tiles, task % groups, BFLOAT16_PAIRS);
    else multiply_group(op, tiles, task % groups, FLOAT32);
}

KERNEL(matmul, Matmul);
