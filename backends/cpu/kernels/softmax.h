// Attention's arithmetic, for one tile of rows. A row is one query head of one token.
//
// The softmax is updated a span at a time, spans start at fixed positions, and a position that a row cannot see adds
// exactly nothing. So a row's result does not depend on its neighbours, and prefill and decoding agree to the bit.
#pragma once

#include "latent.h"
#include "logistic.h"

#define SPAN 4   // blocks, and so streams of reads
#define PIECE 8  // features or positions that are read from one block before turning to the next
#define UNSEEN (-3e38f)

typedef struct {
    int64_t rows, sink_tokens, first_seen[TILE], last_seen[TILE];
    float soft_cap;                       // of the scores, or 0
    float queries[MAX_HEAD_SIZE * TILE];  // [chunk][row][CHUNK]
    int64_t positions[TILE], bias_count;
    const float *biases[TILE];            // of each row's head, unless `bias_count` is 0
} Tile;

// What a tile has gathered from some of the positions.
typedef struct {
    float best[TILE];    // each row's highest score
    Floats total[TILE];  // and its sum of exp(score - best), lane by lane
    Floats mixed[MAX_HEAD_SIZE / PANEL][TILE][2];
} Softmax;

// Where one sequence's keys and values lie, for one KV head.
typedef struct {
    const Cache *cache;
    const int32_t *table;
    int64_t kv_head;
} Pages;

typedef float Scores[TILE * CHUNK] __attribute__((aligned(64)));  // one block's, [row][position]

// The blocks of one span that a tile can see.
typedef struct {
    int64_t count, blocks[SPAN];
    const char *keys[SPAN], *values[SPAN];
    Scores scores[SPAN];
} Span;

static void clear_softmax(Softmax *softmax, int64_t panels) {
    for (int row = 0; row < TILE; row++) softmax->best[row] = UNSEEN / 2, softmax->total[row] = splat(0);
    memset(softmax->mixed, 0, panels * sizeof softmax->mixed[0]);
}

static void merge_softmax(Softmax *into, const Softmax *later, int64_t rows, int64_t panels) {
    for (int64_t row = 0; row < rows; row++) {
        Floats ours = splat(into->best[row]), theirs = splat(later->best[row]), best = larger(ours, theirs);
        ours = exp_nonpositive(ours - best), theirs = exp_nonpositive(theirs - best);
        into->best[row] = best[0], into->total[row] = into->total[row] * ours + later->total[row] * theirs;
        for (int64_t panel = 0; panel < panels; panel++)
            for (int half = 0; half < 2; half++) {
                Floats *mixed = &into->mixed[panel][row][half];
                *mixed = *mixed * ours + later->mixed[panel][row][half] * theirs;
            }
    }
}

// A short tile waits on memory, so it turns between the blocks every few features, which makes a stream of each.
INLINE void score_span(const Tile *tile, Span *span, int64_t size, int rows, Format format) {
    int64_t input_bytes = PANEL * element_bytes(format), piece = rows < TILE ? PIECE : CHUNK;
    for (int64_t first = 0; first < BLOCK; first += PANEL)
        for (uint64_t feature = 0; feature < size; feature += piece)
            for (int64_t i = 0; i < span->count; i++) {
                const float *queries = tile->queries + feature / CHUNK * CHUNK * rows + feature % CHUNK;
                const char *keys = span->keys[i] + (first / PANEL * size + feature) * input_bytes;
                float *scores = span->scores[i] + first;
                Floats sums[TILE][2];
                UNROLLED for (int row = 0; row < rows; row++)
                    UNROLLED for (int half = 0; half < 2; half++)
                        sums[row][half] = feature ? load(scores + row * CHUNK + half * LANES) : splat(0);
                accumulate(sums, queries, piece, keys, 0, NULL, rows, 1, format);
                UNROLLED for (int row = 0; row < rows; row++)
                    UNROLLED for (int half = 0; half < 2; half++)
                        store(scores + row * CHUNK + half * LANES, sums[row][half]);
            }
}

static void cap_scores(const Tile *tile, Scores scores) {
    float cap = tile->soft_cap, inverse = 1 / cap;
    for (int64_t i = 0; i < tile->rows * CHUNK; i += LANES)
        store(scores + i, hyperbolic_tangent(load(scores + i) * inverse) * cap);
}

// A head's biases go by how far the key lies after the query, with 0 in the middle. A block at each end is level.
static void add_biases(const Tile *tile, int64_t block, Scores scores) {
    for (int64_t row = 0; row < tile->rows; row++) {
        int64_t first = tile->bias_count / 2 + block * BLOCK - tile->positions[row];
        const float *biases = tile->biases[row] + least(most(first, 0), tile->bias_count - BLOCK);
        UNROLLED for (int i = 0; i < BLOCK; i += LANES)
            store(scores + row * CHUNK + i, load(scores + row * CHUNK + i) + load(biases + i));
    }
}

static void hide_unseen(const Tile *tile, int64_t block, Scores scores) {
    if (block * BLOCK >= tile->first_seen[tile->rows - 1] && (block + 1) * BLOCK - 1 <= tile->last_seen[0]) return;
    for (int64_t row = 0; row < tile->rows; row++)
        for (int64_t i = 0; i < BLOCK; i += LANES) {
            Ints position = lane_numbers() + (int32_t)(block * BLOCK + i);
            Ints near = (position >= (int32_t)tile->first_seen[row]) | (position < (int32_t)tile->sink_tokens);
            Ints seen = near & (position <= (int32_t)tile->last_seen[row]);
            store(scores + row * CHUNK + i, choose(seen, load(scores + row * CHUNK + i), splat(UNSEEN)));
        }
}

// Turns a span's scores into weights, and rescales what earlier spans gave where the best score has risen.
static void weigh_span(const Tile *tile, Softmax *softmax, Scores scores[], int64_t blocks, int64_t panels) {
    float best[TILE];
    for (int64_t row = 0; row < tile->rows; row++) {
        Floats highest = splat(softmax->best[row]);
        for (int64_t block = 0; block < blocks; block++)
            UNROLLED for (int i = 0; i < BLOCK; i += LANES)
                highest = larger(load(scores[block] + row * CHUNK + i), highest);
        best[row] = lane_max(highest);
    }
    for (int64_t row = 0; row < tile->rows; row++) {
        Floats shrink = exp_nonpositive(splat(softmax->best[row] - best[row])), total = softmax->total[row] * shrink;
        for (int64_t panel = 0; panel < panels; panel++)
            softmax->mixed[panel][row][0] *= shrink, softmax->mixed[panel][row][1] *= shrink;
        for (int64_t block = 0; block < blocks; block++)
            UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
                Floats weights = exp_nonpositive(load(scores[block] + row * CHUNK + i) - best[row]);
                store(scores[block] + row * CHUNK + i, weights);
                total += weights;
            }
        softmax->best[row] = best[row], softmax->total[row] = total;
    }
}

// The values are added a piece of each block at a time, in every tile, since this order decides the rounding.
INLINE void mix_span(const Tile *tile, Softmax *softmax, const Span *span, int64_t panels, int rows, Format format) {
    int64_t input_bytes = PANEL * element_bytes(format), last = span->count - 1;
    // Past the last token lie an earlier sequence's values, and a NaN among them would survive a weight of 0.
    int64_t in_last = tile->last_seen[rows - 1] + 1 - span->blocks[last] * BLOCK;
    for (int64_t panel = 0; panel < panels; panel++) {
        Floats sums[TILE][2], (*mixed)[2] = softmax->mixed[panel];
        UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = mixed[row][0], sums[row][1] = mixed[row][1];
        for (int64_t first = 0; first < BLOCK; first += PIECE) {
            int64_t offset = (panel * BLOCK + first) * input_bytes;
            int64_t whole = last + (in_last >= first + PIECE);
            for (int64_t i = 0; i < whole; i++)
                accumulate(sums, span->scores[i] + first, PIECE, span->values[i] + offset, 0, NULL, rows, 1, format);
            int64_t rest = whole == last ? in_last - first : 0;
            accumulate(sums, span->scores[last] + first, rest, span->values[last] + offset, 0, NULL, rows, 1, format);
        }
        UNROLLED for (int row = 0; row < rows; row++) mixed[row][0] = sums[row][0], mixed[row][1] = sums[row][1];
    }
}

INLINE bool sees_block(Range seen, int64_t sink_tokens, int64_t block) {
    return block * BLOCK < seen.end && (block >= seen.start / BLOCK || block * BLOCK < sink_tokens);
}

// `values` has each of the span's blocks, where the cache holds none of its own.
static void attend_span(const Tile *tile, Softmax *softmax, const Pages *pages, int64_t number, const Values values[]) {
    const Cache *cache = pages->cache;
    Range seen = {tile->first_seen[0], tile->last_seen[tile->rows - 1] + 1};
    Span span;
    span.count = 0;
    for (int64_t block = number * SPAN; block < (number + 1) * SPAN; block++)
        if (sees_block(seen, tile->sink_tokens, block)) {
            const char *keys = keys_of(cache, pages->table[block], pages->kv_head);
            span.blocks[span.count] = block, span.keys[span.count] = keys;
            span.values[span.count++] = values ? (const char *)values[block % SPAN] : keys + page_bytes(cache);
        }
    if (!span.count) return;
    int64_t size = padded_head_size(cache), panels = output_panels(cache);
    bool halves = cache->format == FLOAT16;
#define SCORE(n) halves ? score_span(tile, &span, size, n, FLOAT16) : score_span(tile, &span, size, n, FLOAT32)
    WITH_CONSTANT_ROWS(tile->rows, SCORE)
    for (int64_t i = 0; i < span.count; i++) {
        if (tile->soft_cap) cap_scores(tile, span.scores[i]);
        if (tile->bias_count) add_biases(tile, span.blocks[i], span.scores[i]);
        hide_unseen(tile, span.blocks[i], span.scores[i]);
    }
    weigh_span(tile, softmax, span.scores, span.count, panels);
#define MIX_IN(n, format) mix_span(tile, softmax, &span, panels, n, format)
#define MIX(n) halves && !values ? MIX_IN(n, FLOAT16) : MIX_IN(n, FLOAT32)
    WITH_CONSTANT_ROWS(tile->rows, MIX)
}
