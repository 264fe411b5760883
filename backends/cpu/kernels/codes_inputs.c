// Lays rows out for codes_matmul.c. Each is rounded by itself, which keeps its result independent of the batch.
#include "codes_inputs.h"

#include "rounding.h"

typedef struct {
    Matrix in;
    Codes weights;
    char *blocks;
} CodesInputs;

static int64_t codes_inputs_tasks(const CodesInputs *op, int threads) { return row_tasks(&op->in, threads); }

#define GROUP_PARTS (GROUP / PART_LANES)

// NaN unless every input is finite.
INLINE float pair_scale(const Part *inputs) {
    Part largest = {0}, poison = {0};
    UNROLLED for (int part = 0; part < GROUP_PARTS; part++) {
        Part values = inputs[part], pairs = values + (Part)NEIGHBOURS(values, 1);
        largest = part_larger(largest, part_larger(part_size(values), part_size(pairs)));
        poison += pairs * 0;
    }
#define STEP(bit) largest = part_larger(largest, (Part)NEIGHBOURS(largest, bit)), poison += (Part)NEIGHBOURS(poison, bit)
    FOR_LANE_BITS(STEP);
#undef STEP
    return largest[0] * (1 / 127.0f) + LEAST_SCALE + poison[0];
}

INLINE void store_bytes(int8_t *to, const PartInts values[GROUP_PARTS]) {
#if defined(__AVX2__)
    const __m256i *parts = (const __m256i *)values;
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(parts[0], parts[1]), _mm256_packs_epi32(parts[2], parts[3]));
    _mm256_storeu_si256((void *)to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
    for (int i = 0; i < GROUP; i++) to[i] = values[i / PART_LANES][i % PART_LANES];
#endif
}

INLINE void round_inputs(const Part *inputs, float scale, const Codes *weights, Rounded *to) {
    float inverse = 1 / scale;
    _Alignas(32) PartInts rounded[GROUP_PARTS];
    PartInts first = {0}, second = {0};
    UNROLLED for (int part = 0; part < GROUP_PARTS; part++) {
        rounded[part] = (PartInts)(inputs[part] * inverse + TO_INTEGER) << 24 >> 24;
        if (part < GROUP_PARTS / 2 || weights->span == GROUP) first += rounded[part];
        else second += rounded[part];
    }
#define STEP(bit) first += (PartInts)NEIGHBOURS(first, bit), second += (PartInts)NEIGHBOURS(second, bit)
    FOR_LANE_BITS(STEP);
#undef STEP
    store_bytes(to->bytes, rounded);
    to->scale = scale * (float)weights->unit;
    int64_t zero = weights->zero - level_shift(weights->coding);
    to->starts[0] = -zero * first[0], to->starts[1] = -zero * second[0];
    to->sums[0] = scale * first[0], to->sums[1] = scale * second[0];
}

// The row's groups lie `spacing` bytes apart.
static void lay_out_row(const float *row, const Codes *weights, char *to, int64_t spacing) {
    for (int64_t first = 0; first < weights->inputs; first += ABREAST * GROUP) {
        int64_t width = least(ABREAST * GROUP, weights->inputs - first), count = ceiling(width, GROUP);
        float gathered[ABREAST * GROUP], scales[ABREAST];
        const float *from = row + first;
        if (weights->order || width % GROUP) {
            for (int64_t i = 0; i < width; i++) gathered[i] = weights->order ? row[weights->order[first + i]] : from[i];
            memset(gathered + width, 0, (count * GROUP - width) * sizeof(float));
            from = gathered;
        }
        if (weights->coding == E4M3) {
            for (int64_t i = 0; i < count; i++, to += spacing) memcpy(to, from + i * GROUP, GROUP * sizeof(float));
            continue;
        }
        for (int64_t i = 0; i < count; i++) scales[i] = pair_scale((const Part *)(from + i * GROUP));
        for (int64_t i = 0; i < count; i++, to += spacing)
            round_inputs((const Part *)(from + i * GROUP), scales[i], weights, (Rounded *)to);
    }
}

static void codes_inputs(const CodesInputs *op, int64_t task, int64_t tasks) {
    const Codes weights = op->weights;
    int64_t bytes = group_bytes(weights.coding), blocks = count_blocks(&op->in), block = 0;
    FOR_ROWS(row, op->in) {
        Range rows;
        while (rows = share(*op->in.rows, block, blocks), row >= rows.end) block++;
        char *to = op->blocks + (rows.start * count_groups(&weights) + row - rows.start) * bytes;
        lay_out_row(row_of(&op->in, row), &weights, to, (rows.end - rows.start) * bytes);
    }
}

KERNEL(codes_inputs, CodesInputs);
