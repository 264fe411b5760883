// Attention over the paged cache: how a batch is cut into tasks. The arithmetic is in softmax.h.
//
// A unit of work is a few tiles of one sequence and one KV head. It reads the context a segment at a time, and merges
// the segments in order. Where units are too few to fill the threads, each segment is a task, with the same result.
#include <stdatomic.h>

#include "softmax.h"

#define SEGMENT 512         // positions: a whole number of spans
#define TILES_PER_UNIT 4    // they share each span's keys and values while those are near the core
#define UNITS_PER_THREAD 4  // with this many, the threads are even enough

typedef struct {
    _Atomic int64_t finished;  // segments of the unit, in the unit's first; back to 0 when the kernel ends
    Softmax softmax[TILES_PER_UNIT];
} Partial;

typedef struct {
    const Step *step;
    Matrix queries;
    Cache cache;
    double scale, soft_cap;
    const float *sink_logits;  // for each head, or none
    const float *biases;       // `bias_count` for each head, or none; see `add_biases`
    int64_t bias_count;
    int64_t window;  // a token sees this many tokens, itself included, and as many ahead unless it is causal
    int64_t sink_tokens;   // and this many at the start
    int64_t causal;
    Partial *partials;  // one for each task, where segments are tasks
    int64_t partial_bytes;
    Matrix out;
} Attend;

typedef struct {
    Pages pages;
    int64_t first_row, count, panels;
    Range seen;  // the positions that its rows see, apart from the sink tokens
    Tile tiles[TILES_PER_UNIT];
} Unit;

INLINE int64_t heads_per_kv(const Attend *op) { return op->queries.width / op->cache.head_size / op->cache.kv_heads; }

// Rows are numbered through the batch: every query head of the KV head, token by token.
INLINE int64_t head_of(const Attend *op, int64_t kv_head, int64_t row) {
    return kv_head * heads_per_kv(op) + row % heads_per_kv(op);
}

INLINE float *head_at(const Attend *op, const Matrix *matrix, int64_t size, int64_t kv_head, int64_t row) {
    return row_of(matrix, row / heads_per_kv(op)) + head_of(op, kv_head, row) * size;
}

// Where an image's tokens see each other, the last position that a token sees. Otherwise 0.
INLINE int64_t seen_ahead(const Attend *op, int64_t token) {
    const Step *step = op->step;
    return step->last_seen ? step->last_seen[op->cache.group * step->starts[step->sequences] + token] : 0;
}

static void start_tile(const Attend *op, Tile *tile, int64_t kv_head, int64_t first_row, int64_t rows) {
    int64_t size = op->cache.head_size, padded = padded_head_size(&op->cache);
    tile->rows = rows, tile->sink_tokens = op->sink_tokens, tile->soft_cap = op->soft_cap;
    tile->bias_count = op->bias_count;
    for (int64_t row = 0; row < rows; row++) {
        int64_t token = (first_row + row) / heads_per_kv(op);
        int64_t last = op->causal ? token : op->step->starts[op->step->token_sequences[token] + 1] - 1;
        int64_t position = tile->positions[row] = op->step->positions[token];
        tile->last_seen[row] = most(least(op->step->positions[last], position + op->window - 1), seen_ahead(op, token));
        tile->first_seen[row] = most(position - op->window + 1, 0);
        if (op->biases) tile->biases[row] = op->biases + head_of(op, kv_head, first_row + row) * op->bias_count;
        const float *query = head_at(op, &op->queries, size, kv_head, first_row + row);
        for (int64_t i = 0; i < padded; i += LANES) {
            float *to = tile->queries + (i / CHUNK * rows + row) * CHUNK + i % CHUNK;
            store(to, load_some(query + i, size - i) * (float)op->scale);
        }
    }
}

INLINE Range rows_of_sequence(const Attend *op, int64_t sequence, int64_t heads) {
    return (Range){op->step->starts[sequence] * heads, op->step->starts[sequence + 1] * heads};
}

INLINE int64_t units_for(Range rows) { return ceiling(rows.end - rows.start, TILES_PER_UNIT * TILE); }

static int64_t count_units(const Attend *op) {
    int64_t units = 0;
    for (int64_t sequence = 0, heads = heads_per_kv(op); sequence < op->step->sequences; sequence++)
        units += units_for(rows_of_sequence(op, sequence, heads));
    return units * op->cache.kv_heads;
}

static void start_unit(const Attend *op, Unit *unit, int64_t number, int64_t units) {
    int64_t per_head = units / op->cache.kv_heads, kv_head = number / per_head, part = number % per_head;
    int64_t heads = heads_per_kv(op), sequence = 0;
    Range rows;
    for (; part >= units_for(rows = rows_of_sequence(op, sequence, heads)); sequence++) part -= units_for(rows);
    rows.start += part * TILES_PER_UNIT * TILE;

    unit->pages = (Pages){&op->cache, block_table(&op->cache, op->step, sequence), kv_head};
    unit->first_row = rows.start, unit->panels = output_panels(&op->cache);
    unit->count = 0;
    do start_tile(op, &unit->tiles[unit->count], kv_head, rows.start, least(TILE, rows.end - rows.start));
    while (++unit->count < TILES_PER_UNIT && (rows.start += TILE) < rows.end);
    const Tile *last = &unit->tiles[unit->count - 1];
    unit->seen = (Range){unit->tiles[0].first_seen[0], last->last_seen[last->rows - 1] + 1};
}

static void clear(const Unit *unit, Softmax softmax[]) {
    for (int64_t i = 0; i < unit->count; i++) clear_softmax(&softmax[i], unit->panels);
}

static void merge(const Unit *unit, Softmax into[], const Softmax later[]) {
    for (int64_t i = 0; i < unit->count; i++) merge_softmax(&into[i], &later[i], unit->tiles[i].rows, unit->panels);
}

// A learned sink is a first key, whose score is fixed and whose value is zero.
static void add_sinks(const Attend *op, const Unit *unit, Softmax softmax[]) {
    for (int64_t i = 0; i < unit->count; i++)
        for (int64_t row = 0; row < unit->tiles[i].rows; row++) {
            softmax[i].best[row] = op->sink_logits[head_of(op, unit->pages.kv_head, unit->first_row + i * TILE + row)];
            softmax[i].total[row][0] = 1;
        }
}

static void attend_tiles(const Unit *unit, int64_t span, Softmax softmax[], const Values values[]) {
    for (int64_t i = 0; i < unit->count; i++) attend_span(&unit->tiles[i], &softmax[i], &unit->pages, span, values);
}

// Not inlined, so that only latent attention pays for its stack.
__attribute__((noinline)) static void attend_latent(const Unit *unit, int64_t span, Softmax softmax[]) {
    const Pages *pages = &unit->pages;
    Values values[SPAN];
    for (int64_t block = span * SPAN; block < (span + 1) * SPAN; block++)
        if (sees_block(unit->seen, unit->tiles[0].sink_tokens, block))
            values_of(pages->cache, keys_of(pages->cache, pages->table[block], pages->kv_head), values[block % SPAN]);
    attend_tiles(unit, span, softmax, values);
}

static void attend_segment(const Unit *unit, int64_t segment, Softmax softmax[]) {
    clear(unit, softmax);
    int64_t end = ceiling(least(unit->seen.end, (segment + 1) * SEGMENT), SPAN * BLOCK);
    for (int64_t span = segment * SEGMENT / (SPAN * BLOCK); span < end; span++)
        if (unit->pages.cache->value_size) attend_latent(unit, span, softmax);
        else attend_tiles(unit, span, softmax, NULL);
}

static void finish_unit(const Attend *op, const Unit *unit, const Softmax softmax[]) {
    for (int64_t i = 0, size = output_size(&op->cache); i < unit->count; i++)
        for (int64_t row = 0; row < unit->tiles[i].rows; row++) {
            float *out = head_at(op, &op->out, size, unit->pages.kv_head, unit->first_row + i * TILE + row);
            float scale = 1 / lane_sum(softmax[i].total[row]);
            for (int64_t at = 0; at < size; at += LANES)
                store_some(out + at, softmax[i].mixed[at / PANEL][row][at / LANES % 2] * scale, size - at);
        }
}

static int64_t attend_tasks(const Attend *op, int threads) {
    int64_t units = count_units(op), longest = 1;
    if (threads == 1 || units >= UNITS_PER_THREAD * threads) return units;
    for (int64_t token = 0; token < *op->queries.rows; token++) longest = most(longest, op->step->positions[token] + 1);
    int64_t tasks = units * ceiling(longest, SEGMENT);
    // Behind a window, most of the segments would be empty.
    return longest <= op->window && tasks * (int64_t)sizeof(Partial) <= op->partial_bytes ? tasks : units;
}

static void attend(const Attend *op, int64_t task, int64_t tasks) {
    int64_t units = count_units(op), split = tasks / units;
    Unit unit;
    Softmax whole[TILES_PER_UNIT], part[TILES_PER_UNIT];
    start_unit(op, &unit, task / split, units);
    clear(&unit, whole);
    if (op->sink_logits) add_sinks(op, &unit, whole);
    if (split == 1) {
        for (int64_t segment = 0; segment * SEGMENT < unit.seen.end; segment++) {
            if (segment * SEGMENT >= op->sink_tokens) segment = most(segment, unit.seen.start / SEGMENT);
            attend_segment(&unit, segment, part);
            merge(&unit, whole, part);
        }
    } else {
        Partial *partials = op->partials + task / split * split;
        attend_segment(&unit, task % split, partials[task % split].softmax);
        if (++partials->finished < split) return;  // whoever is last merges them all
        partials->finished = 0;
        for (int64_t segment = 0; segment < split; segment++) merge(&unit, whole, partials[segment].softmax);
    }
    finish_unit(op, &unit, whole);
}

KERNEL(attend, Attend);
