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

INLINE float weight_at(const Panels *panels, int64_t output, int64_t input) {
    const char *panel = panels->data + output / PANEL * bytes_per_panel(panels);
    int64_t lane = output % PANEL, in_pairs = (input / 2 * PANEL + lane) * 2 + input % 2;
    int64_t in_groups = ((input / GROUP * GROUP_WORDS + input % GROUP_WORDS) * PANEL + lane) * 4 + input % GROUP / GROUP_WORDS;
    if (panels->format == INT8) return (((const uint8_t *)panel)[in_groups] - WEIGHT_ZERO) * panels->scales[output];
    if (panels->format == BFLOAT16_PAIRS) return ((Floats)(Words){(uint32_t)((const uint16_t *)panel)[in_pairs] << 16})[0];
    Floats wide[2];
    widen(panel + input * PANEL * element_bytes(panels->format), panels->format, wide);
    return wide[lane / LANES][lane % LANES];
}

static void embed(const Embed *op, int64_t task, int64_t tasks) {
    const Panels table = op->table;
    FOR_ROWS(row, op->out) for (int64_t input = 0, key = keys_by(op->step, op->by)[row]; input < table.inputs; input++)
        row_of(&op->out, row)[input] = weight_at(&table, key, input) * (float)op->scale;
}

KERNEL(embed, Embed);
