// Repacks float panels, at load, into one of the formats that pair neighbouring inputs.
#include "panels.h"

typedef struct {
    Panels from, to;
} PairWeights;

static int64_t pair_weights_tasks(const PairWeights *op, int threads) { return ceiling(op->from.outputs, PANEL); }

static void pair_weights(const PairWeights *op, int64_t panel, int64_t tasks) {
    int64_t inputs = words_per_row(&op->from), input_bytes = PANEL * element_bytes(op->from.format);
    const char *from = op->from.data + panel * bytes_per_panel(&op->from);
    char *to = op->to.data + panel * bytes_per_panel(&op->to);
    Floats even[2], odd[2], largest[2] = {splat(1e-30f), splat(1e-30f)};
    if (op->to.format == INT8) {
        for (int64_t input = 0; input < inputs; input++) {
            widen(from + input * input_bytes, op->from.format, even);
            for (int half = 0; half < 2; half++) largest[half] = larger(largest[half], magnitude(even[half]));
        }
        store(op->to.scales + panel * PANEL, largest[0] / 127), store(op->to.scales + panel * PANEL + LANES, largest[1] / 127);
    }
    for (int64_t input = 0; input < inputs; input += 2) {
        widen(from + input * input_bytes, op->from.format, even);
        widen(from + (input + 1) * input_bytes, op->from.format, odd);
        for (int half = 0; half < 2; half++, to += LANES * element_bytes(op->to.format)) {
            Floats scale = 127 / largest[half];
            if (op->to.format == INT8)
                store_low_halves(to, (to_integers(even[half] * scale) & 0xFF) | to_integers(odd[half] * scale) << 8);
            else
                store(to, (Floats)(to_bfloats(even[half]) | to_bfloats(odd[half]) << 16));
        }
    }
}

KERNEL(pair_weights, PairWeights);
