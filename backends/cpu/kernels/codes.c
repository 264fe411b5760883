// Making `Codes` at load, from a checkpoint's codes or from floats, and reading embeddings back out of them.
#include "codes_factors.h"
#include "panels.h"
#include "source.h"

INLINE void store_planes(const Codes *codes, int64_t panel, int64_t group, int half, const Words planes[8], int bits) {
    char *to = panel_of(codes, panel) + group * PLANE_STEP + half * 4 * LANES;
    UNROLLED for (int plane = 0; plane < bits; plane++) store(to + plane * codes->plane_bytes, (Floats)planes[plane]);
}

// `codes` or `high_bits` of form.py. Each block of a row holds `groups` groups.
typedef struct {
    Rows rows;
    int64_t block_stride, groups;
    int64_t run;  // of `interleaving` there
} BitRows;

// Some rows of a matrix, which fill its panels from `first_panel` on.
typedef struct {
    BitRows low, high;
    int64_t first_panel;
    int64_t flip;  // bits to invert in each 8-bit code
    Codes to;
} PackCodes;

static int64_t pack_codes_tasks(const PackCodes *op, int threads) { return ceiling(op->low.rows.count, PANEL); }

// The fields of four inputs, one in each byte.
INLINE Words spread(const Words words[8], int word, int bits) {
    Words fields = words[word * bits / 8] >> word * bits % 8 * 4, bytes = {0};
    if (bits == 8) return fields;
    UNROLLED for (int byte = 0; byte < 4; byte++) bytes |= (fields >> byte * bits & ((1 << bits) - 1)) << 8 * byte;
    return bytes;
}

INLINE void load_words(const Rows *rows, int64_t first, int64_t offset, int count, Words words[GROUP_WORDS + LANES]) {
    UNROLLED for (int word = 0; word < count; word += LANES) load_columns(rows, first, offset + 4 * word, words + word);
}

// A group's fields of `bits` bits, one in each byte, for a vector of outputs.
INLINE void load_fields(const BitRows *from, int64_t first, uint32_t group, int bits, Words fields[GROUP_WORDS]) {
    Words words[GROUP_WORDS + LANES];
    uint32_t groups = from->groups, run = from->run, input = group % groups * GROUP;
    int64_t block = group / groups * from->block_stride;
    if (bits == 8 || !run) {
        load_words(&from->rows, first, block + input * bits / 8, bits, words);
        UNROLLED for (int word = 0; word < GROUP_WORDS; word++) fields[word] = spread(words, word, bits);
    } else if (bits == 4 && run == GROUP / 2) {
        load_words(&from->rows, first, block + input / 2, 4, words);
        UNROLLED for (int word = 0; word < GROUP_WORDS; word++) fields[word] = words[word % 4] >> word / 4 * 4 & BYTES(15);
    } else {  // a run is whole groups
        uint32_t runs = input / run, per_byte = 8 / bits;
        load_words(&from->rows, first, block + runs / per_byte * run + input % run, GROUP_WORDS, words);
        UNROLLED for (int word = 0; word < GROUP_WORDS; word++)
            fields[word] = words[word] >> runs % per_byte * bits & BYTES((1 << bits) - 1);
    }
}

INLINE void pack_panel(const PackCodes *op, int64_t panel, int bits) {
    int low_bits = bits == 8 ? 8 : 4, high_bits = bits - low_bits;
    int64_t groups = count_groups(&op->to), group_bytes = ceiling(op->low.rows.stride, groups);
    for (int64_t group = 0; group < groups; group++)
        _Pragma("GCC unroll 1") for (int half = 0; half < 2; half++) {
            int64_t first = panel * PANEL + half * LANES;
            Words low[GROUP_WORDS], high[GROUP_WORDS] = {0}, planes[8] = {0};
            fetch_next_rows(&op->low.rows, first, group * group_bytes, least(group_bytes, 2 * GROUP));
            load_fields(&op->low, first, group, low_bits, low);
            if (high_bits) load_fields(&op->high, first, group, high_bits, high);
            UNROLLED for (int word = 0; word < GROUP_WORDS; word++)
                put_word(planes, word, (low[word] ^ BYTES((uint32_t)op->flip)) | high[word] << 4, bits);
            store_planes(&op->to, op->first_panel + panel, group, half, planes, bits);
        }
}

static void pack_codes(const PackCodes *op, int64_t panel, int64_t tasks) {
    int bits = bits_of(op->to.coding);
    if (bits == 4) pack_panel(op, panel, 4);
    else if (bits == 5) pack_panel(op, panel, 5);
    else if (bits == 6) pack_panel(op, panel, 6);
    else pack_panel(op, panel, 8);
}

KERNEL(pack_codes, PackCodes);

// Numbers of `[outputs][runs]`, in the type that they are held in, with any strides.
typedef struct {
    const char *data;
    int64_t row_stride, run_stride, outputs, runs, bytes, first_panel;
    Runs to;
} PackRuns;

static int64_t pack_runs_tasks(const PackRuns *op, int threads) { return ceiling(op->outputs, PANEL); }

INLINE void copy_runs(const PackRuns op, int64_t panel, int64_t bytes) {
    for (int64_t output = 0; output < least(PANEL, op.outputs - panel * PANEL); output++) {
        const char *from = op.data + (panel * PANEL + output) * op.row_stride;
        int64_t place = op.to.type == RUN_BFLOAT16 ? place_in_panel(output, BFLOAT16) : output;
        char *to = op.to.data + (op.first_panel + panel) * op.to.panel_bytes + place * bytes;
        for (int64_t run = 0; run < op.runs; run++) memcpy(to + run * PANEL * bytes, from + run * op.run_stride, bytes);
    }
}

static void pack_runs(const PackRuns *op, int64_t panel, int64_t tasks) {
    if (op->bytes == 1) copy_runs(*op, panel, 1);
    else if (op->bytes == 2) copy_runs(*op, panel, 2);
    else copy_runs(*op, panel, 4);
}

KERNEL(pack_runs, PackRuns);

// `--quantization int4`: IQ4_NL's levels, which lie closer near 0 as weights do, and a float16 scale for each group.
typedef struct {
    FloatRows from;
    Codes to;
} QuantizeInt4;

static int64_t quantize_int4_tasks(const QuantizeInt4 *op, int threads) { return ceiling(op->from.rows.count, PANEL); }

// A curve that passes each midpoint between two levels within a seventh of a step, and is far quicker than a search.
INLINE Words nearest_code(Floats levels) {
    Floats centred = levels - 1.25f, slope = multiply_add(magnitude(centred), splat(-0.000228f), splat(0.0897f));
    return (Words)(smaller(larger(multiply_add(centred, slope, splat(8)), splat(0)), splat(15)) + TO_INTEGER) & 15;
}

INLINE Floats nearest_level(const Codes *codes, Floats levels) {
    return __builtin_convertvector((Ints)(look_up(codes->table, nearest_code(levels)) & 255) - (int32_t)codes->zero, Floats);
}

#define AT_ONCE 3  // of the six places, since each sum must wait for its last term

// Tries the largest weight at several places near level -127, fits a scale to the levels that each gives, and keeps the
// one with the least squared error. Errors count by the size of their weight, or the fit would clip the few that matter most.
static Floats best_scale(const Codes *codes, const Floats weights[GROUP]) {
    Floats largest = splat(1e-20f), size = largest, best = {0}, best_fit = {0};
    for (int i = 0; i < GROUP; i++)
        largest = choose(magnitude(weights[i]) > size, weights[i], largest), size = larger(magnitude(weights[i]), size);
    Floats importance[GROUP], share = 1 / largest;
    for (int i = 0; i < GROUP; i++) importance[i] = magnitude(weights[i] * share);
    for (float place = -117; place >= -142; place -= AT_ONCE * 5) {
        Floats inverse[AT_ONCE], products[AT_ONCE] = {0}, squares[AT_ONCE];
        UNROLLED for (int n = 0; n < AT_ONCE; n++) inverse[n] = (place - n * 5) / largest, squares[n] = splat(1e-20f);
        _Pragma("GCC unroll 2") for (int i = 0; i < GROUP; i++)
            UNROLLED for (int n = 0; n < AT_ONCE; n++) {
                Floats level = nearest_level(codes, weights[i] * inverse[n]), weighted = level * importance[i];
                products[n] = multiply_add(weighted, weights[i], products[n]);
                squares[n] = multiply_add(weighted, level, squares[n]);
            }
        UNROLLED for (int n = 0; n < AT_ONCE; n++) {
            Floats scale = products[n] / squares[n], fit = scale * products[n];
            Ints is_worse = fit <= best_fit;  // never for NaN, which so reaches the results
            best = choose(is_worse, best, scale), best_fit = choose(is_worse, best_fit, fit);
        }
    }
    return best;
}

static void quantize_int4(const QuantizeInt4 *op, int64_t task, int64_t tasks) {
    int64_t panel = op->from.first_panel + task;
    for (int64_t group = 0; group < count_groups(&op->to); group++)
        for (int half = 0; half < 2; half++) {
            Floats weights[GROUP];
            load_weights(&op->from, task * PANEL + half * LANES, group, weights);
            char *scale = op->to.scales.data + panel * op->to.scales.panel_bytes + 2 * (group * PANEL + half * LANES);
            store_low_halves(scale, to_halves(best_scale(&op->to, weights) / (float)op->to.unit));
            Floats inverse = 1 / (load_halves(scale) * (float)op->to.unit);
            Words planes[8] = {0};
            UNROLLED for (int word = 0; word < GROUP_WORDS; word++) {
                Words codes = {0};
                UNROLLED for (int byte = 0; byte < 4; byte++) codes |= nearest_code(weights[4 * word + byte] * inverse) << 8 * byte;
                put_word(planes, word, codes, 4);
            }
            store_planes(&op->to, panel, group, half, planes, 4);
        }
}

KERNEL(quantize_int4, QuantizeInt4);

typedef struct {
    const Step *step;
    int64_t by;  // as for `embed`
    Codes table;
    double scale;
    Matrix out;
} EmbedCodes;

static int64_t embed_codes_tasks(const EmbedCodes *op, int threads) { return row_tasks(&op->out, threads); }

static void embed_codes(const EmbedCodes *op, int64_t task, int64_t tasks) {
    const Codes *table = &op->table;
    FOR_ROWS(row, op->out) {
        int64_t token = keys_by(op->step, op->by)[row], half = token % PANEL / LANES, lane = token % LANES;
        const char *panel = panel_of(table, token / PANEL) + half * 4 * LANES;
        Factors factors;
        Words levels = {0};
        for (int64_t input = 0; input < table->inputs; input++) {
            if (input % STRETCH == 0) read_factors(table, token / PANEL, input, &factors);
            if (input % 4 == 0) levels = levels_at(table, panel + input / GROUP * PLANE_STEP, input % GROUP / 4, table->coding);
            float level = table->coding == E4M3 ? widen_e4m3(levels, input % 4)[lane]
                                                : (int64_t)(levels[lane] >> input % 4 * 8 & 255) - table->zero;
            int64_t span = table->span == GROUP ? input % STRETCH / GROUP : input % STRETCH / 16;
            float offset = has_offsets(table) ? factors.offsets[span][half][lane] : 0;
            float weight = level * (float)table->unit * factors.scales[span][half][lane] + offset;
            row_of(&op->out, row)[table->order ? table->order[input] : input] = weight * (float)op->scale;
        }
    }
}

KERNEL(embed_codes, EmbedCodes);
