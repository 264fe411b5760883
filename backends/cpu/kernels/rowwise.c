// Kernels that treat each row alone: norms, rotary embedding, activations, sums and products.
#include <math.h>

#include "kernel.h"
#include "logistic.h"

typedef struct {
    Matrix in;
    const float *weights, *bias;  // with a bias it is a layer norm, and without one an RMS norm
    int64_t size;  // of each run of features that is normalised together
    double eps;
    Matrix out;
} Norm;

static int64_t norm_tasks(const Norm *op, int threads) { return row_tasks(&op->in, threads); }

static void norm(const Norm *op, int64_t task, int64_t tasks) {
    int64_t size = op->size;
    FOR_ROWS(row, op->in) for (int64_t first = 0; first < op->in.width; first += size) {
        const float *in = row_of(&op->in, row) + first;
        float *out = row_of(&op->out, row) + first;
        Floats sum = {0}, squares = {0};
        for (int64_t i = 0; op->bias && i < size; i += LANES) sum += load_some(in + i, size - i);
        float mean = lane_sum(sum) / size;
        for (int64_t i = 0; i < size; i += LANES) {
            Floats values = load_padded(in + i, size - i, mean) - mean;
            squares = multiply_add(values, values, squares);
        }
        float scale = 1 / sqrtf(lane_sum(squares) / size + (float)op->eps);
        for (int64_t i = 0, left = size; left > 0; i += LANES, left -= LANES) {
            Floats scaled = (load_some(in + i, left) - mean) * scale * load_some(op->weights + i, left);
            store_some(out + i, op->bias ? scaled + load_some(op->bias + i, left) : scaled, left);
        }
    }
}

KERNEL(norm, Norm);

typedef struct {
    const Step *step;
    const float *table;  // [position][cosines, sines]
    int64_t pairs, head_size;
    Matrix queries, keys;  // turned in place
} Rotate;

static int64_t rotate_tasks(const Rotate *op, int threads) { return row_tasks(&op->queries, threads); }

static void rotate_heads(const Rotate *op, const Matrix *heads, int64_t row) {
    int64_t pairs = op->pairs;
    const float *angles = op->table + op->step->positions[row] * 2 * pairs;
    for (float *head = row_of(heads, row), *end = head + heads->width; head < end; head += op->head_size)
        for (int64_t i = 0, left = pairs; left > 0; i += LANES, left -= LANES) {
            Floats cosine = load_some(angles + i, left), sine = load_some(angles + pairs + i, left);
            Floats first = load_some(head + i, left), second = load_some(head + pairs + i, left);
            store_some(head + i, first * cosine - second * sine, left);
            store_some(head + pairs + i, second * cosine + first * sine, left);
        }
}

static void rotate(const Rotate *op, int64_t task, int64_t tasks) {
    FOR_ROWS(row, op->queries) rotate_heads(op, &op->queries, row), rotate_heads(op, &op->keys, row);
}

KERNEL(rotate, Rotate);

typedef struct {
    Matrix gate, up;  // where `up` has no data, the result is the activation alone
    double linear, cubic;  // the activation is x * sigmoid(linear * x + cubic * x**3)
    Matrix out;
} Gate;

static int64_t gate_tasks(const Gate *op, int threads) { return row_tasks(&op->out, threads); }

static void gate(const Gate *op, int64_t task, int64_t tasks) {
    Floats linear = splat(op->linear), cubic = splat(op->cubic);
    FOR_ROWS(row, op->out) {
        const float *gates = row_of(&op->gate, row), *ups = op->up.data ? row_of(&op->up, row) : NULL;
        float *out = row_of(&op->out, row);
        for (int64_t i = 0, left = op->out.width; left > 0; i += LANES, left -= LANES) {
            Floats x = load_some(gates + i, left), sigmoid = logistic(x * multiply_add(x * cubic, x, linear));
            store_some(out + i, ups ? x * sigmoid * load_some(ups + i, left) : x * sigmoid, left);
        }
    }
}

KERNEL(gate, Gate);

typedef struct {
    Matrix in, out;
} Gelu;

static int64_t gelu_tasks(const Gelu *op, int threads) { return row_tasks(&op->out, threads); }

// The error function is formula 7.1.26 of Abramowitz and Stegun, which is good to 1.5e-7.
static void gelu(const Gelu *op, int64_t task, int64_t tasks) {
    static const float terms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    FOR_ROWS(row, op->out) for (int64_t i = 0, left = op->out.width; left > 0; i += LANES, left -= LANES) {
        Floats x = load_some(row_of(&op->in, row) + i, left), size = magnitude(x) * 0.70710678f;
        Floats t = 1 / multiply_add(size, splat(0.3275911f), splat(1)), sum = splat(terms[0]);
        UNROLLED for (int term = 1; term < 5; term++) sum = multiply_add(sum, t, splat(terms[term]));
        Floats tail = 0.5f * sum * t * exp_nonpositive(-size * size);
        store_some(row_of(&op->out, row) + i, x * choose(x < 0, tail, 1 - tail), left);
    }
}

KERNEL(gelu, Gelu);

typedef struct {
    Matrix in;
    int64_t is_tanh;  // or else the sigmoid
    Matrix out;
} Squash;

static int64_t squash_tasks(const Squash *op, int threads) { return row_tasks(&op->out, threads); }

static void squash(const Squash *op, int64_t task, int64_t tasks) {
    FOR_ROWS(row, op->out) for (int64_t i = 0, left = op->out.width; left > 0; i += LANES, left -= LANES) {
        Floats x = load_some(row_of(&op->in, row) + i, left);
        store_some(row_of(&op->out, row) + i, op->is_tanh ? hyperbolic_tangent(x) : logistic(x), left);
    }
}

KERNEL(squash, Squash);

typedef struct {
    Matrix left, right;  // `right` may be a single column
    int64_t product;  // or else the sum
    Matrix out;
} Combine;

static int64_t combine_tasks(const Combine *op, int threads) { return row_tasks(&op->out, threads); }

static void combine(const Combine *op, int64_t task, int64_t tasks) {
    bool product = op->product, is_column = op->right.width == 1;
    FOR_ROWS(row, op->out) {
        const float *lefts = row_of(&op->left, row), *rights = row_of(&op->right, row);
        float *out = row_of(&op->out, row);
        for (int64_t i = 0, left = op->out.width; left > 0; i += LANES, left -= LANES) {
            Floats a = load_some(lefts + i, left), b = is_column ? splat(*rights) : load_some(rights + i, left);
            store_some(out + i, product ? a * b : a + b, left);
        }
    }
}

KERNEL(combine, Combine);

typedef struct {
    Matrix in;
    double factor;
    Matrix out;
} Scale;

static int64_t scale_tasks(const Scale *op, int threads) { return row_tasks(&op->out, threads); }

static void scale(const Scale *op, int64_t task, int64_t tasks) {
    Floats factor = splat(op->factor);
    FOR_ROWS(row, op->out) for (int64_t i = 0, left = op->out.width; left > 0; i += LANES, left -= LANES)
        store_some(row_of(&op->out, row) + i, load_some(row_of(&op->in, row) + i, left) * factor, left);
}

KERNEL(scale, Scale);

typedef struct {
    Matrix in;
    double low, high;
    Matrix out;
} Clamp;

static int64_t clamp_tasks(const Clamp *op, int threads) { return row_tasks(&op->out, threads); }

static void clamp(const Clamp *op, int64_t task, int64_t tasks) {
    Floats low = splat(op->low), high = splat(op->high);
    FOR_ROWS(row, op->out) for (int64_t i = 0, left = op->out.width; left > 0; i += LANES, left -= LANES) {
        Floats x = load_some(row_of(&op->in, row) + i, left);
        store_some(row_of(&op->out, row) + i, choose(x < low, low, choose(x > high, high, x)), left);
    }
}

KERNEL(clamp, Clamp);
