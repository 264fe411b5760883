// The sampler's costly primitives. sampling/arrays.py states what each gives; these only skip what cannot matter.
#include <math.h>

#include "kernel.h"

#define MASKED (-1e30f)
#define HASH_TO_UNIT 0x1.fffffcp-33f
#define NUCLEUS_DEPTH 32.0f
#define NUCLEUS_HALVINGS 24

INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
    return _mm256_movemask_ps((__m256)mask);
#else
    return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

#define FOR_VECTORS(values, first, logits, width)         \
    for (int64_t first = 0; first < width; first += LANES) \
        for (Floats values = load_padded(logits + first, width - first, -INFINITY), *once = &values; once; once = NULL)

static float row_max(const float *logits, int64_t width) {
    Floats best[4] = {splat(-INFINITY), splat(-INFINITY), splat(-INFINITY), splat(-INFINITY)};
    for (int64_t first = 0; first < width; first += 4 * LANES)
        UNROLLED for (int i = 0; i < 4; i++)
            best[i] = larger(load_padded(logits + first + i * LANES, width - first - i * LANES, -INFINITY), best[i]);
    return lane_max(larger(larger(best[0], best[1]), larger(best[2], best[3])));
}

typedef struct {
    Matrix logits;
    const float *floors;
    const int64_t *keys;  // [row][2]
    const bool *noisy;
    int64_t *tokens;
} Draw;

static int64_t draw_tasks(const Draw *op, int threads) { return *op->logits.rows; }

INLINE Words mix(Words value) {
    value = (value ^ value >> 16) * 0x21F0AAAD;
    value = (value ^ value >> 15) * 0x735A2D97;
    return value ^ value >> 15;
}

static void draw(const Draw *op, int64_t row, int64_t tasks) {
    const float *logits = row_of(&op->logits, row);
    int64_t width = op->logits.width, winner = 0;
    uint32_t first_key = op->keys[2 * row], second_key = op->keys[2 * row + 1];
    float best = MASKED, floor = op->floors[row];
    bool noisy = op->noisy[row];
    FOR_VECTORS(values, first, logits, width) {
        if (!any(values >= floor)) break;
        Words hashes = mix(mix(((Words)lane_numbers() + (uint32_t)first) ^ first_key) + second_key);
        // A float's bits are a lower bound on its logarithm, and so give an upper bound on the noise.
        Floats roughly = __builtin_convertvector((Ints)(hashes >> 1), Floats) + 0.25f;
        Floats most_noise = __builtin_convertvector((158 << 23) - (Ints)roughly, Floats) * (0.6931472f * 0x1p-23f) + 0.01f;
        Ints could_win = (values >= floor) & ((noisy ? values + most_noise : values) > best);
        for (int lane = 0, count = any(could_win) ? LANES : 0; lane < count; lane++) {
            if (!could_win[lane]) continue;
            float score = values[lane] + (noisy ? -logf(-log1pf((hashes[lane] + 0.5f) * -HASH_TO_UNIT)) : 0);
            if (score > best) best = score, winner = first + lane;
        }
    }
    op->tokens[row] = winner;
}

KERNEL(draw, Draw);

typedef struct {
    Matrix logits;
    const float *top_p, *floors;
    Matrix scratch;
    float *cuts;
} Nucleus;

static int64_t nucleus_tasks(const Nucleus *op, int threads) { return *op->logits.rows; }

INLINE Floats weights_from(Floats values, float floor, float best) {
    return choose(values >= floor, exp_nonpositive(values - best), splat(0));
}

static void nucleus(const Nucleus *op, int64_t row, int64_t tasks) {
    const float *logits = row_of(&op->logits, row), top_p = op->top_p[row], floor = op->floors[row];
    int64_t width = op->logits.width, count = 0;
    op->cuts[row] = MASKED;
    if (top_p >= 1) return;
    float best = row_max(logits, width), *undecided = row_of(&op->scratch, row), depth = -NUCLEUS_DEPTH;
    Floats total = {0};
    FOR_VECTORS(values, first, logits, width) total += weights_from(values, floor, best);
    float wanted = top_p * lane_sum(total), kept = 0;

    // All the tokens below this, together, weigh less than half of what the nucleus leaves out.
    float negligible = fmaxf(floor, best + logf((1 - top_p) * lane_sum(total) / (2 * width)));
    FOR_VECTORS(values, first, logits, width)
        for (int lane = 0, lanes = any(values >= negligible) ? least(LANES, width - first) : 0; lane < lanes; lane++)
            undecided[count] = values[lane], count += values[lane] >= negligible;

    for (int halving = 1; halving <= NUCLEUS_HALVINGS; halving++) {
        float trial = depth + NUCLEUS_DEPTH / (1 << halving), cut = best + trial;
        Floats above = {0};
        FOR_VECTORS(values, first, undecided, count) above += weights_from(values, cut, best);
        bool enough = kept + lane_sum(above) >= wanted;
        if (enough) depth = trial;
        else kept += lane_sum(above);
        int64_t left = 0;  // only the tokens on the side where the answer lies are still in question
        for (int64_t i = 0; i < count; i++) undecided[left] = undecided[i], left += (undecided[i] >= cut) == enough;
        count = left;
    }
    op->cuts[row] = best + depth;
}

KERNEL(nucleus, Nucleus);

typedef struct {
    Matrix values;
    int64_t count;
    float *best;      // [row][count], filled with -infinity
    int64_t *places;  // likewise, with 0
} Top;

static int64_t top_tasks(const Top *op, int threads) { return *op->values.rows; }

static void top(const Top *op, int64_t row, int64_t tasks) {
    const float *logits = row_of(&op->values, row);
    int64_t width = op->values.width, last = op->count - 1, *places = op->places + row * op->count;
    float *best = op->best + row * op->count;
    FOR_VECTORS(values, first, logits, width)
        for (int lane = 0, lanes = any(values > best[last]) ? LANES : 0; lane < lanes; lane++) {
            if (!(values[lane] > best[last])) continue;
            int64_t rank = last;
            for (; rank && values[lane] > best[rank - 1]; rank--) best[rank] = best[rank - 1], places[rank] = places[rank - 1];
            best[rank] = values[lane], places[rank] = first + lane;
        }
}

KERNEL(top, Top);
