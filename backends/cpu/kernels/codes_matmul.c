// A linear layer on `Codes`. A span's levels are unpacked into registers once, and a whole block of rows passes them.
//
// A span's sum of integers is exact, and each output adds its spans in input order. So neither the batch nor the thread
// count can change a bit of it.
#include "codes_factors.h"
#include "codes_inputs.h"

#define HALVES (LANES == 16 || HAS_DOT_PRODUCT ? 2 : 1)  // of a panel, that the registers can hold at once
#define ROWS (LANES == 16 ? 4 : 2)                       // taken together, so that no product waits for the one before

typedef struct {
    const char *blocks;
    Codes weights;
    const float *bias;  // padded like the panels, or NULL
    Matrix out;         // padded likewise
} CodesMatmul;

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

// Multiplies unsigned bytes by signed ones, and adds neighbours.
INLINE Shorts pair_products(Words levels, Words inputs) {
#if defined(__AVX512F__)
    return (Shorts)_mm512_maddubs_epi16((__m512i)levels, (__m512i)inputs);
#elif defined(__AVX2__)
    return (Shorts)_mm256_maddubs_epi16((__m256i)levels, (__m256i)inputs);
#else
    return ((Shorts)levels & 255) * ((Shorts)(inputs << 8) >> 8) + ((Shorts)(levels >> 8) & 255) * ((Shorts)inputs >> 8);
#endif
}

INLINE Ints add_neighbours(Shorts pairs) {
#if defined(__AVX512F__)
    return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
#else
    return ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16);
#endif
}

// Keeps a chain of additions in order. Left to itself, the compiler makes every product first, and spills them.
#if defined(__AVX2__)
#define SETTLE(vector) __asm__("" : "+v"(vector))
#else
#define SETTLE(vector)
#endif

// Some halves of a panel, for one span.
typedef struct {
    Words levels[GROUP_WORDS][HALVES];  // or for E4M3, as many floats
    Floats scales[HALVES], offsets[HALVES];
} Unpacked;

#define FOR_SUMS UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int half = 0; half < HALVES; half++)

INLINE void add_byte_rows(Floats *totals, const Rounded *inputs, int rows, const Unpacked *weights, int part, int span,
                          Coding coding, bool with_offsets) {
    Ints sums[ROWS][HALVES];
    FOR_SUMS sums[row][half] = inputs[row].starts[part] + (Ints){0};
#if HAS_DOT_PRODUCT
    UNROLLED for (int word = 0; word < span / 4; word++)
        FOR_SUMS sums[row][half] =
            (Ints)add_dot_product((Words)sums[row][half], weights->levels[word][half], inputs[row].bytes + part * span, word);
#else
    Shorts pairs[ROWS][HALVES];
    int fitting = least(coding == BITS4 || coding == BITS5 ? 8 : coding == BITS6 ? 4 : 1, span / 4);  // words, in 16 bits
    UNROLLED for (int word = 0; word < span / 4; word++)
        FOR_SUMS {
            uint32_t four;
            memcpy(&four, inputs[row].bytes + part * span + 4 * word, sizeof four);
            Shorts products = pair_products(weights->levels[word][half], four + (Words){0});
            pairs[row][half] = word % fitting ? pairs[row][half] + products : products;
            SETTLE(pairs[row][half]);
            if ((word + 1) % fitting) continue;
            sums[row][half] += add_neighbours(pairs[row][half]);
            SETTLE(sums[row][half]);
        }
#endif
    Floats added[ROWS][HALVES];
    FOR_SUMS {
        Floats sum = __builtin_convertvector(sums[row][half], Floats) * inputs[row].scale;
        added[row][half] = multiply_add(sum, weights->scales[half], totals[2 * row + half]);
    }
    if (with_offsets)
        FOR_SUMS added[row][half] = multiply_add(splat(inputs[row].sums[part]), weights->offsets[half], added[row][half]);
    FOR_SUMS totals[2 * row + half] = added[row][half];
}

INLINE void add_float_rows(Floats *totals, const float *inputs, int rows, const Unpacked *weights) {
    Floats sums[ROWS][HALVES];
    FOR_SUMS sums[row][half] = splat(0);
    UNROLLED for (int input = 0; input < GROUP_WORDS; input++)
        FOR_SUMS sums[row][half] = multiply_add(splat(inputs[row * GROUP + input]), (Floats)weights->levels[input][half], sums[row][half]);
    FOR_SUMS totals[2 * row + half] = multiply_add(sums[row][half], weights->scales[half], totals[2 * row + half]);
}

// Adds span `part` of a group to every row's totals.
INLINE void add_span(Floats *totals, const char *inputs, int64_t rows, const Codes *codes, const char *group,
                     Unpacked *weights, int part, int span, Coding coding, bool with_offsets) {
    if (coding == E4M3) {
        _Pragma("GCC unroll 1") for (int first = part * span; first < (part + 1) * span; first += GROUP_WORDS) {
            UNROLLED for (int input = 0; input < GROUP_WORDS; input++)
                UNROLLED for (int half = 0; half < HALVES; half++) {
                    Words levels = levels_at(codes, group + half * 4 * LANES, first / 4 + input / 4, coding);
                    weights->levels[input][half] = (Words)widen_e4m3(levels, input % 4);
                }
            const float *from = (const float *)inputs + first;
            int64_t row = 0;
            for (; row + ROWS <= rows; row += ROWS) add_float_rows(totals + 2 * row, from + row * GROUP, ROWS, weights);
            for (; row < rows; row++) add_float_rows(totals + 2 * row, from + row * GROUP, 1, weights);
        }
        return;
    }
    UNROLLED for (int word = 0; word < span / 4; word++)
        UNROLLED for (int half = 0; half < HALVES; half++)
            weights->levels[word][half] =
                levels_at(codes, group + half * 4 * LANES, part * span / 4 + word, coding) ^ BYTES(level_shift(coding));
    const Rounded *from = (const Rounded *)inputs, *end = from + rows;
    for (; end - from >= ROWS; from += ROWS, totals += 2 * ROWS)
        add_byte_rows(totals, from, ROWS, weights, part, span, coding, with_offsets);
    _Pragma("GCC unroll 1") for (; from < end; from++, totals += 2)
        add_byte_rows(totals, from, 1, weights, part, span, coding, with_offsets);
}

// Adds one group to the totals of some halves of a panel, from `first` on. `spans` of the stretch come before it.
INLINE void add_group(Floats *totals, const char *inputs, int64_t rows, const Codes *codes, const char *group, int first,
                      const Factors *factors, int64_t spans, int span, Coding coding) {
    bool with_offsets = has_offsets(codes);
    UNROLLED for (int part = 0; part < GROUP / span; part++) {
        Unpacked weights;
        UNROLLED for (int half = 0; half < HALVES; half++) {
            weights.scales[half] = factors->scales[spans + part][first + half];
            weights.offsets[half] = with_offsets ? factors->offsets[spans + part][first + half] : splat(0);
        }
        add_span(totals + first, inputs, rows, codes, group + first * 4 * LANES, &weights, part, span, coding, with_offsets);
    }
}

// `span` and `coding` must be constants.
INLINE void multiply_panel(Floats *totals, const char *inputs, int64_t rows, const Codes *codes, int64_t panel, int span,
                           Coding coding) {
    const char *group = panel_of(codes, panel);
    for (int64_t start = 0; start < codes->inputs; start += STRETCH) {
        Factors factors;
        read_factors(codes, panel, start, &factors);
        for (int64_t i = 0, groups = ceiling(least(STRETCH, codes->inputs - start), GROUP); i < groups; i++) {
            UNROLLED for (int plane = 0; plane < bits_of(coding); plane++)
                UNROLLED for (int line = 0; line < PLANE_STEP; line += 64)
                    __builtin_prefetch(group + plane * codes->plane_bytes + line + LEAD / bits_of(coding), 0, 3);
            UNROLLED for (int first = 0; first < 2; first += HALVES)
                add_group(totals, inputs, rows, codes, group, first, &factors, i * (GROUP / span), span, coding);
            group += PLANE_STEP, inputs += rows * group_bytes(coding);
        }
    }
}

// A lone row has a version of its own, whose totals stay in registers.
INLINE void multiply_rows(Floats *totals, const char *inputs, int64_t rows, const Codes *codes, int64_t panel, int span,
                          Coding coding) {
    if (rows > 1) return multiply_panel(totals, inputs, rows, codes, panel, span, coding);
    Floats own[2] = {0};
    multiply_panel(own, inputs, 1, codes, panel, span, coding);
    totals[0] = own[0], totals[1] = own[1];
}

typedef void MultiplyPanel(Floats *restrict totals, const char *inputs, int64_t rows, const Codes *codes, int64_t panel);

#define EACH_CODING(X) X(BITS4) X(BITS5) X(BITS6) X(BITS8) X(TABLE4) X(E4M3)
#define DEFINE(coding, span)                                                                          \
    static void multiply_##coding##_##span(Floats *restrict totals, const char *inputs, int64_t rows, \
                                           const Codes *codes, int64_t panel) {                       \
        multiply_rows(totals, inputs, rows, codes, panel, span, coding);                              \
    }
#define DEFINE_BOTH(coding) DEFINE(coding, 16) DEFINE(coding, 32)
EACH_CODING(DEFINE_BOTH)

#define ENTRY(coding) [coding] = {multiply_##coding##_16, multiply_##coding##_32},
static MultiplyPanel *const versions[][2] = {EACH_CODING(ENTRY)};

static int64_t codes_matmul_tasks(const CodesMatmul *op, int threads) {
    return ceiling(op->weights.outputs, PANEL) * count_blocks(&op->out);
}

static void codes_matmul(const CodesMatmul *op, int64_t task, int64_t tasks) {
    const Codes *codes = &op->weights;
    int64_t panels = ceiling(codes->outputs, PANEL), panel = task % panels;
    Range block = share(*op->out.rows, task / panels, tasks / panels);
    int64_t rows = block.end - block.start;
    Floats totals[2 * BLOCK_ROWS];
    memset(totals, 0, 2 * rows * sizeof(Floats));
    // The results lie too far apart for the processor to foresee, and storing them would wait for each line.
    for (int64_t row = block.start; row < block.end; row++)
        UNROLLED for (int lane = 0; lane < PANEL; lane += 16) __builtin_prefetch(row_of(&op->out, row) + panel * PANEL + lane, 1, 3);
    const char *inputs = op->blocks + block.start * count_groups(codes) * group_bytes(codes->coding);
    versions[codes->coding][codes->span / GROUP](totals, inputs, rows, codes, panel);
    for (int64_t row = 0; row < rows; row++)
        UNROLLED for (int half = 0; half < 2; half++) {
            int64_t column = panel * PANEL + half * LANES;
            Floats total = totals[2 * row + half];
            store(row_of(&op->out, block.start + row) + column, op->bias ? total + load(op->bias + column) : total);
        }
}

KERNEL(codes_matmul, CodesMatmul);
