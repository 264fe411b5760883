// Moving weights into panels at load, and reading embeddings back out of them.
#include "panels.h"

#include "source.h"

typedef struct {
    FloatRows from;
    Panels to;  // in the same format
} PackWeights;

static int64_t pack_weights_tasks(const PackWeights *op, int threads) { return ceiling(op->from.rows.count, PANEL); }

static void pack_weights(const PackWeights *op, int64_t panel, int64_t tasks) {
    const Rows rows = op->from.rows;
    const Format format = op->to.format;
    char *to = op->to.data + (op->from.first_panel + panel) * bytes_per_panel(&op->to);
    for (int64_t offset = 0; offset < rows.bytes; offset += sizeof(Words)) {
        Words words[2][LANES];
        UNROLLED for (int half = 0; half < 2; half++) {
            fetch_next_rows(&rows, panel * PANEL + half * LANES, offset, sizeof(Words));
            load_columns(&rows, panel * PANEL + half * LANES, offset, words[half]);
        }
        UNROLLED for (int word = 0; word < LANES; word++, to += 2 * sizeof(Words)) {
            Words low = words[0][word], high = words[1][word];  // at 16 bits, each lane holds two inputs
            if (format == FLOAT32) store(to, (Floats)low), store(to + sizeof(Words), (Floats)high);
            else if (format == BFLOAT16)
                store(to, (Floats)((low & 0xFFFF) | high << 16)), store(to + sizeof(Words), (Floats)(low >> 16 | (high & 0xFFFF0000)));
            else {
                store_low_halves(to, low), store_low_halves(to + sizeof(Halves), high);
                store_low_halves(to + 2 * sizeof(Halves), low >> 16), store_low_halves(to + 3 * sizeof(Halves), high >> 16);
            }
        }
    }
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
    if (panels->format == INT8) return (int8_t)(((const uint8_t *)panel)[in_groups] - WEIGHT_ZERO) * panels->scales[output];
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
