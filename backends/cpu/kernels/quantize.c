// Repacks float panels, at load, into INT8 or BFLOAT16_PAIRS.
#include <math.h>

#include "panels.h"

typedef struct {
    Panels from, to;
} Quantize;

static int64_t quantize_tasks(const Quantize *op, int threads) { return ceiling(op->from.outputs, PANEL); }

static Floats byte_scales(const Panels from, int64_t panel, int half) {
    Floats largest = splat(1e-30f), longest = {0};
    for (int64_t first = 0; first < from.inputs; first += GROUP / 2) {
        Floats squares = {0};
        for (int64_t input = first; input < first + GROUP / 2; input++) {
            Floats weights = weights_at(&from, panel, input, half);
            largest = larger(largest, magnitude(weights)), squares += weights * weights;
        }
        longest = larger(longest, squares);
    }
    for (int lane = 0; lane < LANES; lane++) longest[lane] = sqrtf(longest[lane]);
    return larger(largest / 127, longest / WEIGHT_NORM);
}

static void quantize(const Quantize *op, int64_t panel, int64_t tasks) {
    const Panels from = op->from;
    for (int half = 0; half < 2; half++) {
        Floats scales = op->to.format == INT8 ? byte_scales(from, panel, half) : splat(1), inverse = 1 / scales;
        if (op->to.format == INT8) store(op->to.scales + panel * PANEL + half * LANES, scales);
        char *to = op->to.data + panel * bytes_per_panel(&op->to) + half * 4 * LANES;
        for (int64_t word = 0, words = words_per_row(&from) / inputs_per_word(op->to.format); word < words; word++) {
            Words packed = {0};
            if (op->to.format == INT8)
                UNROLLED for (int byte = 0; byte < 4; byte++) {
                    int64_t input = word / GROUP_WORDS * GROUP + byte * GROUP_WORDS + word % GROUP_WORDS;
                    Words rounded = (Words)(weights_at(&from, panel, input, half) * inverse + TO_INTEGER);
                    packed |= ((rounded + WEIGHT_ZERO) & 0xFF) << 8 * byte;
                }
            else
                UNROLLED for (int part = 0; part < 2; part++)
                    packed |= to_bfloats(weights_at(&from, panel, 2 * word + part, half)) << 16 * part;
            store(to + word * 4 * PANEL, (Floats)packed);
        }
    }
}

KERNEL(quantize, Quantize);
