// Rounds a checkpoint's floats, at load, to panels of INT8 or BFLOAT16_PAIRS.
#include <math.h>

#include "panels.h"
#include "source.h"

typedef struct {
    FloatRows from;
    Panels to;
} Quantize;

static int64_t quantize_tasks(const Quantize *op, int threads) { return ceiling(op->from.rows.count, PANEL); }

static Floats byte_scales(const FloatRows *from, int64_t first, int64_t groups) {
    Floats largest = splat(1e-30f), longest = {0}, weights[GROUP];
    for (int64_t group = 0; group < groups; group++) {
        load_weights(from, first, group, weights);
        UNROLLED for (int start = 0; start < GROUP; start += GROUP / 2) {
            Floats squares = {0};
            UNROLLED for (int i = start; i < start + GROUP / 2; i++)
                largest = larger(largest, magnitude(weights[i])), squares += weights[i] * weights[i];
            longest = larger(longest, squares);
        }
    }
    for (int lane = 0; lane < LANES; lane++) longest[lane] = sqrtf(longest[lane]);
    return larger(largest / 127, longest / WEIGHT_NORM);
}

static void quantize(const Quantize *op, int64_t task, int64_t tasks) {
    const FloatRows from = op->from;
    const bool is_int8 = op->to.format == INT8;
    int64_t panel = from.first_panel + task, groups = ceiling(op->to.inputs, GROUP);
    for (int half = 0; half < 2; half++) {
        int64_t first = task * PANEL + half * LANES;
        Floats scales = is_int8 ? byte_scales(&from, first, groups) : splat(1), inverse = 1 / scales, weights[GROUP];
        if (is_int8) store(op->to.scales + panel * PANEL + half * LANES, scales);
        char *to = op->to.data + panel * bytes_per_panel(&op->to) + half * 4 * LANES;
        for (int64_t group = 0; group < groups; group++) {
            load_weights(&from, first, group, weights);
            if (is_int8)
                UNROLLED for (int word = 0; word < GROUP_WORDS; word++, to += 4 * PANEL) {
                    Words packed = {0};
                    UNROLLED for (int byte = 0; byte < 4; byte++) {
                        Words rounded = (Words)(weights[byte * GROUP_WORDS + word] * inverse + TO_INTEGER);
                        packed |= ((rounded + WEIGHT_ZERO) & 0xFF) << 8 * byte;
                    }
                    store(to, (Floats)packed);
                }
            else
                for (int i = 0; i < GROUP; i += 2, to += 4 * PANEL)
                    store(to, (Floats)(to_bfloats(weights[i]) | to_bfloats(weights[i + 1]) << 16));
        }
    }
}

KERNEL(quantize, Quantize);
