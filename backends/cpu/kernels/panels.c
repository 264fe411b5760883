// Moving weights into panels at load, and reading embeddings back out of them.
#include "panels.h"

typedef struct {
    const char *source;  // row-major
    Panels panels;
} PackWeights;

static int64_t pack_weights_tasks(const PackWeights *op, int threads) { return ceiling(op->panels.outputs, PANEL); }

INLINE void transpose(const PackWeights *op, int64_t panel, int64_t bytes) {
    int64_t inputs = op->panels.inputs, outputs = least(PANEL, op->panels.outputs - panel * PANEL);
    char *target = op->panels.data + panel * bytes_per_panel(&op->panels);
    for (int64_t first = 0; first < inputs; first += 4 * CHUNK)
        for (int64_t output = 0; output < outputs; output++) {
            const char *from = op->source + (panel * PANEL + output) * inputs * bytes;
            char *to = target + place_in_panel(output, op->panels.format) * bytes;
            for (int64_t input = first, end = least(first + 4 * CHUNK, inputs); input < end; input++)
                memcpy(to + input * PANEL * bytes, from + input * bytes, bytes);
        }
}

static void pack_weights(const PackWeights *op, int64_t panel, int64_t tasks) {
    if (op->panels.format == FLOAT32) transpose(op, panel, 4);
    else transpose(op, panel, 2);
}

KERNEL(pack_weights, PackWeights);

// The table is kept only as panels, so that a tied output head costs no second copy.
typedef struct {
    const Step *step;
    int64_t by;  // tokens, positions or adapters
    Panels table;
    double scale;
    Matrix out;
} Embed;

static int64_t embed_tasks(const Embed *op, int threads) { return row_tasks(&op->out, threads); }

static void embed(const Embed *op, int64_t task, int64_t tasks) {
    const int32_t *keys[] = {op->step->tokens, op->step->positions, op->step->adapters};
    FOR_ROWS(row, op->out) {
        int64_t token = keys[op->by][row], lane = token % PANEL;
        const char *panel = op->table.data + token / PANEL * bytes_per_panel(&op->table);
        for (int64_t input = 0; input < op->table.inputs; input++) {
            Floats wide[2];
            widen(panel + input * PANEL * element_bytes(op->table.format), op->table.format, wide);
            row_of(&op->out, row)[input] = wide[lane / LANES][lane % LANES] * (float)op->scale;
        }
    }
}

KERNEL(embed, Embed);
