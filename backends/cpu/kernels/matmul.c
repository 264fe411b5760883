// A linear layer: each tile of rows, as tiling.c laid them out, meets each panel of weights.
#include "panels.h"

#define TILES_PER_TASK (192 / TILE)  // bounds the rows that must stay in cache while panels stream past

typedef struct {
    const float *tiles;
    Panels weights;
    const float *bias;  // padded like the panels, or NULL
    Matrix out;         // padded likewise
} Matmul;

INLINE void multiply(const Matmul *op, int64_t first_row, int64_t first_panel, int64_t spacing, Ahead *ahead, int rows,
                     int panels, Format format) {
    int64_t panel_bytes = bytes_per_panel(&op->weights);
    const float *chunk = op->tiles + first_row * tile_words_per_row(&op->weights);
    const char *weights = op->weights.data + first_panel * panel_bytes, *end = weights + panel_bytes;
    Floats sums[TILE][2];
    UNROLLED for (int sum = 0; sum < rows * panels; sum++) sums[sum][0] = sums[sum][1] = splat(0);
    if (format == INT8)
        for (const Group *groups = (const Group *)chunk; weights < end; groups += rows, weights += GROUP * PANEL)
            accumulate_group(sums, groups, weights, spacing * panel_bytes, ahead, rows, panels);
    else
        for (; weights < end; chunk += rows * CHUNK, weights += CHUNK * PANEL * element_bytes(format))
            accumulate(sums, chunk, CHUNK, weights, spacing * panel_bytes, ahead, rows, panels, format);
    UNROLLED for (int panel = 0; panel < panels; panel++)
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int half = 0; half < 2; half++) {
                int64_t column = (first_panel + panel * spacing) * PANEL + half * LANES;
                Floats sum = sums[panel * rows + row][half];
                if (format == INT8) sum *= load(op->weights.scales + column);
                store(row_of(&op->out, first_row + row) + column, op->bias ? sum + load(op->bias + column) : sum);
            }
}

INLINE int64_t count_panels(const Matmul *op) { return ceiling(op->weights.outputs, PANEL); }

// How many panels a few rows take at once. Each further panel costs registers beside its sums.
INLINE int most_streams(int64_t rows) { return most(least(STREAMS, TILE * 2 / 3 / rows), 1); }

// One tile meets every `spacing`th panel from `first`, so that each stream of reads carries on into the next task.
INLINE void multiply_streams(const Matmul *op, int64_t first, int64_t spacing, Format format) {
    int64_t streams = ceiling(count_panels(op) - first, spacing);
    _Static_assert(STREAMS == 4, "each count of streams has its call below");
#define CALL_WITH(n, panels)                                     \
    if (most_streams(n) >= most(panels, 2) && streams == panels) \
        multiply(op, 0, first, spacing, NULL, n, panels, format);
#define CALL(n) { CALL_WITH(n, 1) CALL_WITH(n, 2) CALL_WITH(n, 3) CALL_WITH(n, 4) }
    WITH_CONSTANT_ROWS(*op->out.rows, CALL)
#undef CALL
#undef CALL_WITH
}

// The tiles fetch the next panel between them, so that memory is busy all the while.
INLINE void multiply_tiles(const Matmul *op, Range tiles, int64_t panel, Format format) {
    int64_t panel_bytes = bytes_per_panel(&op->weights), input_bytes = PANEL * element_bytes(format);
    Ahead ahead = {op->weights.data + (panel + 1) * panel_bytes, ceiling(input_bytes, tiles.end - tiles.start)};
    int64_t rows = *op->out.rows, count = count_tiles(&op->out);
    for (int64_t tile = tiles.start; tile < tiles.end; tile++) {
        Range range = share(rows, tile, count);
        // Rows are shared evenly, so no tile of several is short enough to stream.
#define CALL(n) if (most_streams(n) == 1) multiply(op, range.start, panel, 0, &ahead, n, 1, format)
        WITH_CONSTANT_ROWS(range.end - range.start, CALL)
#undef CALL
    }
}

static int64_t matmul_tasks(const Matmul *op, int threads) {
    int64_t rows = *op->out.rows, panels = count_panels(op);
    if (!rows) return 0;
    if (most_streams(rows) > 1) return least(ceiling(panels, most_streams(rows) * threads) * threads, panels);
    return panels * ceiling(count_tiles(&op->out), TILES_PER_TASK);
}

INLINE void matmul_in(const Matmul *shared, int64_t task, int64_t tasks, Format format) {
    Matmul own = *shared, *op = &own;  // no store can change a copy, so what follows from it is worked out once
    own.weights.format = format;
    int64_t panels = count_panels(op);
    if (most_streams(*op->out.rows) > 1) multiply_streams(op, task, tasks, format);
    else multiply_tiles(op, share(count_tiles(&op->out), task / panels, tasks / panels), task % panels, format);
}

static void matmul(const Matmul *op, int64_t task, int64_t tasks) {
    if (op->weights.format == BFLOAT16) matmul_in(op, task, tasks, BFLOAT16);
    else if (op->weights.format == FLOAT16) matmul_in(op, task, tasks, FLOAT16);
    else if (op->weights.format == INT8) matmul_in(op, task, tasks, INT8);
    else if (op->weights.format == BFLOAT16_PAIRS) matmul_in(op, task, tasks, BFLOAT16_PAIRS);
    else matmul_in(op, task, tasks, FLOAT32);
}

KERNEL(matmul, Matmul);
