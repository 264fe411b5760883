// Convolutions and scans, as model/recurrence.py defines them. Tokens pass in order, so chunking cannot change a bit.
#include <math.h>

#include "kernel.h"
#include "logistic.h"

#define MAX_TAPS 32  // as in model/recurrence.py
#define STRIP (LANES == 16 ? 32 : 16)  // columns; it divides `_STRIP` in cpu/recurrence.py

// One layer's part of each state.
typedef struct {
    char *data;
    int64_t stride;
} States;

INLINE float *state_at(const States *states, int64_t index) { return (float *)(states->data + index * states->stride); }

typedef struct {
    const Step *step;
    Matrix in;
    const float *weights, *bias;  // [tap][channel], and [channel]
    int64_t taps, silu;
    States states;  // [taps - 1][channel], oldest first
    Matrix out;
} Convolve;

static int64_t convolve_tasks(const Convolve *op, int threads) {
    return least(least(ceiling(*op->in.rows * op->in.width, 4096), ceiling(op->in.width, 256)), 2 * threads);
}

// A task has some channels of every sequence.
static void convolve(const Convolve *op, int64_t task, int64_t tasks) {
    const Step *step = op->step;
    int64_t width = op->in.width, taps = op->taps, held = taps - 1;
    Range vectors = share(ceiling(width, LANES), task, tasks);
    int64_t first = vectors.start * LANES, end = least(vectors.end * LANES, width);
    for (int64_t sequence = 0; sequence < step->sequences; sequence++) {
        const float *window[MAX_TAPS], *old = state_at(&op->states, step->state_sources[sequence]);
        for (int64_t tap = 0; tap < held; tap++) window[tap] = old + tap * width;
        for (int64_t row = step->starts[sequence]; row < step->starts[sequence + 1]; row++) {
            window[held] = row_of(&op->in, row);
            float *out = row_of(&op->out, row);
            for (int64_t i = first, left = end - first; left > 0; i += LANES, left -= LANES) {
                Floats sum = load_some(op->bias + i, left);
                for (int64_t tap = 0; tap < taps; tap++)
                    sum = multiply_add(load_some(window[tap] + i, left), load_some(op->weights + tap * width + i, left), sum);
                store_some(out + i, op->silu ? sum * logistic(sum) : sum, left);
            }
            for (int64_t tap = 0; tap < held; tap++) window[tap] = window[tap + 1];
        }
        // Oldest first, so that a state that is its own source is read before it is overwritten.
        float *new = state_at(&op->states, step->state_targets[sequence]);
        for (int64_t tap = 0; tap < held; tap++)
            memcpy(new + tap * width + first, window[tap] + first, (end - first) * sizeof(float));
    }
}

KERNEL(convolve, Convolve);

// For each token and head: what the state is multiplied by, and what the change to it is.
typedef struct {
    Matrix steps, strengths;  // where `strengths` has no data, the time step is the strength
    const float *rates, *bias;
    double least_step, most_step;
    Matrix out;  // [head][decay, strength]
} ScanGates;

static int64_t scan_gates_tasks(const ScanGates *op, int threads) {
    return least(least(ceiling(*op->out.rows * op->steps.width, 256), *op->out.rows), 2 * threads);
}

static void scan_gates(const ScanGates *op, int64_t task, int64_t tasks) {
    FOR_ROWS(row, op->out) for (int64_t head = 0; head < op->steps.width; head++) {
        float input = row_of(&op->steps, row)[head] + op->bias[head], *out = row_of(&op->out, row) + 2 * head;
        float step = fmaxf(input, 0) + log1pf(expf(-fabsf(input)));
        step = fminf(fmaxf(step, op->least_step), op->most_step);
        out[0] = exp_nonpositive(splat(-op->rates[head] * step))[0];
        out[1] = op->strengths.data ? logistic(splat(row_of(&op->strengths, row)[head]))[0] : step;
    }
}

KERNEL(scan_gates, ScanGates);

// A state's columns do not depend on each other. So it is kept as strips of columns, each of which stays in the
// first-level cache while a whole chunk of tokens passes it.
#define STRIP_VECTORS (STRIP / LANES)
#define EACH_VECTOR(v) UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)

typedef struct {
    const Step *step;
    Matrix queries, keys, values, gates;
    int64_t key_heads, heads, key_size, value_size;
    const float *skip;  // [head], for the selective scan; without it, this is the delta rule
    States states;  // [head][strip][key feature][STRIP]
    Matrix out;
} Scan;

static int64_t scan_tasks(const Scan *op, int threads) {
    return least(op->heads * ceiling(op->value_size, STRIP), 4 * threads);
}

// One pass over the strip for each token updates it, reads it with the query, and reads it with the next token's key.
INLINE void scan_strip(const Scan *op, Range rows, int64_t head, int64_t column, const float *from, float *to, bool delta) {
    int64_t size = op->key_size, key_at = head / (op->heads / op->key_heads) * size;
    int64_t value_at = head * op->value_size + column, columns = op->value_size - column;
    Floats recalled[STRIP_VECTORS] = {0};
    if (delta) {
        const float *key = row_of(&op->keys, rows.start) + key_at;
        for (int64_t i = 0; i < size; i++)
            EACH_VECTOR(v) recalled[v] = multiply_add(load(from + i * STRIP + v * LANES), splat(key[i]), recalled[v]);
    }
    for (int64_t row = rows.start; row < rows.end; row++, from = to) {
        int64_t next = least(row + 1, rows.end - 1), later = least(row + 2, rows.end - 1);
        const float *query = row_of(&op->queries, row) + key_at, *key = row_of(&op->keys, row) + key_at;
        const float *next_key = row_of(&op->keys, next) + key_at, *gates = row_of(&op->gates, row) + 2 * head;
        for (int64_t i = 0; i < size; i += 16) {  // rows lie too far apart for the processor to see them coming
            __builtin_prefetch(row_of(&op->queries, next) + key_at + i);
            __builtin_prefetch(row_of(&op->keys, later) + key_at + i);
        }
        Floats decay = splat(gates[0]), changes[STRIP_VECTORS], outputs[STRIP_VECTORS];
        EACH_VECTOR(v) {
            __builtin_prefetch(row_of(&op->values, next) + value_at + v * LANES);
            Floats value = load_some(row_of(&op->values, row) + value_at + v * LANES, columns - v * LANES);
            changes[v] = gates[1] * (delta ? value - decay * recalled[v] : value);
            outputs[v] = delta ? splat(0) : value * op->skip[head];
            recalled[v] = splat(0);
        }
        for (int64_t i = 0; i < size; i++) {
            Floats own = splat(key[i]), asked = splat(query[i]), following = splat(next_key[i]);
            EACH_VECTOR(v) {
                Floats state = multiply_add(own, changes[v], decay * load(from + i * STRIP + v * LANES));
                store(to + i * STRIP + v * LANES, state);
                outputs[v] = multiply_add(state, asked, outputs[v]);
                if (delta) recalled[v] = multiply_add(state, following, recalled[v]);
            }
        }
        EACH_VECTOR(v) store_some(row_of(&op->out, row) + value_at + v * LANES, outputs[v], columns - v * LANES);
    }
}

// A task has some strips of every sequence, so tasks are even however the tokens fall.
static void scan(const Scan *op, int64_t task, int64_t tasks) {
    const Step *step = op->step;
    int64_t per_head = ceiling(op->value_size, STRIP);
    Range strips = share(op->heads * per_head, task, tasks);
    for (int64_t sequence = 0; sequence < step->sequences; sequence++)
        for (int64_t strip = strips.start; strip < strips.end; strip++) {
            Range rows = {step->starts[sequence], step->starts[sequence + 1]};
            int64_t head = strip / per_head, column = strip % per_head * STRIP, offset = strip * op->key_size * STRIP;
            const float *from = state_at(&op->states, step->state_sources[sequence]) + offset;
            float *to = state_at(&op->states, step->state_targets[sequence]) + offset;
            if (op->skip) scan_strip(op, rows, head, column, from, to, false);
            else scan_strip(op, rows, head, column, from, to, true);
        }
}

KERNEL(scan, Scan);
