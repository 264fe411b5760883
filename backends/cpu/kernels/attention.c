// Attention over the paged cache, with one routine for prefill and decoding.
//
// A row is one query head of one token. The softmax is updated a span at a time, spans start at fixed positions,
// and a position that a row cannot see adds exactly nothing. So a row's result does not depend on its neighbours.
#include <math.h>

#include "cache.h"

#define SPAN STREAMS       // blocks
#define PIECE 8            // features or positions that are read from one block before turning to the next
#define TILES_PER_TASK 4   // they share each span's keys and values while those are near the core
#define UNSEEN (-3e38f)

typedef struct {
    const Step *step;
    Matrix queries;
    Cache cache;
    double scale;
    int64_t window;  // a token sees this many tokens, itself included
    int64_t sinks;   // and this many at the start
    int64_t causal;
    Matrix out;
} Attend;

typedef struct {
    int64_t rows, sinks, first_seen[TILE], last_seen[TILE];
    float best[TILE];                        // each row's highest score so far
    Floats total[TILE];                      // and its sum of exp(score - best), lane by lane
    float queries[MAX_HEAD_SIZE * TILE];     // [chunk][row][CHUNK]
    Floats mixed[MAX_HEAD_SIZE / PANEL][TILE][2];
} Tile;

// Where one sequence's keys and values lie, for one KV head.
typedef struct {
    const Cache *cache;
    const int32_t *table;
    int64_t kv_head, blocks;
} Pages;

typedef float Scores[TILE * CHUNK] __attribute__((aligned(64)));  // one block's, [row][position]

// The blocks of one span that a tile can see.
typedef struct {
    int64_t count, blocks[SPAN];
    const char *keys[SPAN];
    Scores scores[SPAN];
} Span;

// A short tile waits on memory, so it moves between the blocks every few features, which makes a stream of each.
INLINE void score_span(const Tile *tile, Span *span, int64_t size, int rows, Format format) {
    int64_t input_bytes = PANEL * element_bytes(format), piece = rows < TILE ? PIECE : CHUNK;
    for (int64_t first = 0; first < BLOCK; first += PANEL)
        for (int64_t feature = 0; feature < size; feature += piece)
            for (int64_t i = 0; i < span->count; i++) {
                Floats sums[TILE][2];
                float *scores = span->scores[i] + first;
                UNROLLED for (int sum = 0; sum < 2 * rows; sum++)
                    sums[sum / 2][sum % 2] = feature ? load(scores + sum / 2 * CHUNK + sum % 2 * LANES) : splat(0);
                const float *queries = tile->queries + (uint64_t)feature / CHUNK * CHUNK * rows + (uint64_t)feature % CHUNK;
                accumulate(sums, queries, piece, span->keys[i] + (first / PANEL * size + feature) * input_bytes, 0, NULL, rows, 1, format);
                UNROLLED for (int sum = 0; sum < 2 * rows; sum++) store(scores + sum / 2 * CHUNK + sum % 2 * LANES, sums[sum / 2][sum % 2]);
            }
}

static void hide_unseen(const Tile *tile, int64_t block, Scores scores) {
    if (block * BLOCK >= tile->first_seen[tile->rows - 1] && (block + 1) * BLOCK - 1 <= tile->last_seen[0]) return;
    for (int64_t row = 0; row < tile->rows; row++)
        for (int64_t i = 0; i < BLOCK; i += LANES) {
            Ints position = lane_numbers() + (int32_t)(block * BLOCK + i);
            Ints near = (position >= (int32_t)tile->first_seen[row]) | (position < (int32_t)tile->sinks);
            Ints seen = near & (position <= (int32_t)tile->last_seen[row]);
            store(scores + row * CHUNK + i, choose(seen, load(scores + row * CHUNK + i), splat(UNSEEN)));
        }
}

// Turns a span's scores into weights, and rescales what earlier spans gave where the best score has risen.
static void weigh_span(Tile *tile, Scores scores[], int64_t blocks, int64_t panels) {
    float best[TILE];
    for (int64_t row = 0; row < tile->rows; row++) {
        Floats highest = splat(tile->best[row]);
        for (int64_t block = 0; block < blocks; block++)
            UNROLLED for (int i = 0; i < BLOCK; i += LANES) highest = larger(load(scores[block] + row * CHUNK + i), highest);
        best[row] = lane_max(highest);
    }
    for (int64_t row = 0; row < tile->rows; row++) {
        Floats shrink = exp_nonpositive(splat(tile->best[row] - best[row])), total = tile->total[row] * shrink;
        for (int64_t panel = 0; panel < panels; panel++)
            tile->mixed[panel][row][0] *= shrink, tile->mixed[panel][row][1] *= shrink;
        for (int64_t block = 0; block < blocks; block++)
            UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
                Floats weights = exp_nonpositive(load(scores[block] + row * CHUNK + i) - best[row]);
                store(scores[block] + row * CHUNK + i, weights);
                total += weights;
            }
        tile->best[row] = best[row], tile->total[row] = total;
    }
}

// The values are added a piece of each block at a time, in every tile, since this order decides the rounding.
INLINE void mix_span(Tile *tile, const Span *span, int64_t size, int rows, Format format) {
    int64_t input_bytes = PANEL * element_bytes(format), last = span->count - 1;
    // Past the last token lie an earlier sequence's values, and a NaN among them would survive a weight of 0.
    int64_t in_last = tile->last_seen[rows - 1] + 1 - span->blocks[last] * BLOCK;
    for (int64_t panel = 0; panel < size / PANEL; panel++) {
        Floats sums[TILE][2], (*mixed)[2] = tile->mixed[panel];
        UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = mixed[row][0], sums[row][1] = mixed[row][1];
        for (int64_t first = 0; first < BLOCK; first += PIECE) {
            int64_t offset = size * BLOCK * element_bytes(format) + (panel * BLOCK + first) * input_bytes;
            int64_t whole = last + (in_last >= first + PIECE);
            for (int64_t i = 0; i < whole; i++)
                accumulate(sums, span->scores[i] + first, PIECE, span->keys[i] + offset, 0, NULL, rows, 1, format);
            if (whole == last)
                accumulate(sums, span->scores[last] + first, in_last - first, span->keys[last] + offset, 0, NULL, rows, 1, format);
        }
        UNROLLED for (int row = 0; row < rows; row++) mixed[row][0] = sums[row][0], mixed[row][1] = sums[row][1];
    }
}

INLINE void attend_span(Tile *tile, const Pages *pages, int64_t number, int rows, Format format) {
    Span span;
    span.count = 0;
    for (int64_t block = number * SPAN; block < (number + 1) * SPAN && block * BLOCK <= tile->last_seen[rows - 1]; block++)
        if (block >= tile->first_seen[0] / BLOCK || block * BLOCK < tile->sinks)
            span.blocks[span.count] = block, span.keys[span.count++] = keys_of(pages->cache, pages->table[block], pages->kv_head);
    if (!span.count) return;
    int64_t size = padded_head_size(pages->cache);
    score_span(tile, &span, size, rows, format);
    for (int64_t i = 0; i < span.count; i++) hide_unseen(tile, span.blocks[i], span.scores[i]);
    weigh_span(tile, span.scores, span.count, size / PANEL);
    mix_span(tile, &span, size, rows, format);
}

INLINE int64_t heads_per_kv(const Attend *op) { return op->queries.width / op->cache.head_size / op->cache.kv_heads; }

// Rows are numbered through the batch: every query head of the KV head, token by token.
INLINE float *head_at(const Attend *op, const Matrix *matrix, int64_t kv_head, int64_t row) {
    int64_t heads = heads_per_kv(op);
    return row_of(matrix, row / heads) + (kv_head * heads + row % heads) * op->cache.head_size;
}

static void start_tile(const Attend *op, Tile *tile, int64_t kv_head, int64_t first_row, int64_t rows) {
    int64_t size = op->cache.head_size, padded = padded_head_size(&op->cache);
    tile->rows = rows, tile->sinks = op->sinks;
    for (int64_t row = 0; row < rows; row++) {
        int64_t token = (first_row + row) / heads_per_kv(op);
        if (!op->causal) token = op->step->starts[op->step->token_sequences[token] + 1] - 1;
        tile->last_seen[row] = op->step->positions[token];
        tile->first_seen[row] = most(tile->last_seen[row] - op->window + 1, 0);
        tile->best[row] = UNSEEN / 2, tile->total[row] = splat(0);
        const float *query = head_at(op, &op->queries, kv_head, first_row + row);
        for (int64_t i = 0; i < padded; i += LANES) {
            float *to = tile->queries + (i / CHUNK * rows + row) * CHUNK + i % CHUNK;
            store(to, load_some(query + i, size - i) * (float)op->scale);
            tile->mixed[i / PANEL][row][i / LANES % 2] = splat(0);
        }
    }
}

static void finish_tile(const Attend *op, const Tile *tile, int64_t kv_head, int64_t first_row) {
    for (int64_t row = 0, size = op->cache.head_size; row < tile->rows; row++) {
        float *out = head_at(op, &op->out, kv_head, first_row + row), scale = 1 / lane_sum(tile->total[row]);
        for (int64_t i = 0; i < size; i += LANES)
            store_some(out + i, tile->mixed[i / PANEL][row][i / LANES % 2] * scale, size - i);
    }
}

INLINE Range rows_of_sequence(const Attend *op, int64_t sequence) {
    return (Range){op->step->starts[sequence] * heads_per_kv(op), op->step->starts[sequence + 1] * heads_per_kv(op)};
}

INLINE int64_t tasks_for(Range rows) { return ceiling(rows.end - rows.start, TILES_PER_TASK * TILE); }

static int64_t attend_tasks(const Attend *op, int threads) {
    int64_t tasks = 0;
    for (int64_t sequence = 0; sequence < op->step->sequences; sequence++) tasks += tasks_for(rows_of_sequence(op, sequence));
    return tasks * op->cache.kv_heads;
}

static void attend(const Attend *op, int64_t task, int64_t tasks) {
    int64_t per_head = tasks / op->cache.kv_heads, kv_head = task / per_head, part = task % per_head, sequence = 0;
    for (int64_t heads = heads_per_kv(op);; sequence++) {
        int64_t parts = ceiling((op->step->starts[sequence + 1] - op->step->starts[sequence]) * heads, TILES_PER_TASK * TILE);
        if (part < parts) break;
        part -= parts;
    }
    Range rows = rows_of_sequence(op, sequence);
    rows.start += part * TILES_PER_TASK * TILE;

    Tile tiles[TILES_PER_TASK];
    int64_t count = least(TILES_PER_TASK, ceiling(rows.end - rows.start, TILE));
    for (int64_t i = 0; i < count; i++)
        start_tile(op, &tiles[i], kv_head, rows.start + i * TILE, least(TILE, rows.end - rows.start - i * TILE));
    int64_t blocks = tiles[count - 1].last_seen[tiles[count - 1].rows - 1] / BLOCK + 1;
    Pages pages = {&op->cache, block_table(&op->cache, op->step, sequence), kv_head, blocks};
    for (int64_t span = op->sinks ? 0 : tiles[0].first_seen[0] / BLOCK / SPAN; span * SPAN < blocks; span++)
        for (Tile *tile = tiles; tile < tiles + count; tile++) {
#define CALL(n) \
    op->cache.format == FLOAT16 ? attend_span(tile, &pages, span, n, FLOAT16) : attend_span(tile, &pages, span, n, FLOAT32)
            WITH_CONSTANT_ROWS(tile->rows, CALL)
#undef CALL
        }
    for (int64_t i = 0; i < count; i++) finish_tile(op, &tiles[i], kv_head, rows.start + i * TILE);
}

KERNEL(attend, Attend);
