// Gathers a matrix's rows into the tiles that matmul.c reads, in the form that its weights call for.
// Each row is rounded by itself, which keeps its result independent of the batch.
#include <math.h>

#include "panels.h"

typedef struct {
    Matrix in;
    Panels weights;
    float *tiles;  // [tile][chunk or group][row], with rows shared evenly between tiles
} TileRows;

static int64_t tile_rows_tasks(const TileRows *op, int threads) {
    return least(row_tasks(&op->in, threads), count_tiles(&op->in));
}

#define QUARTER_VECTORS (GROUP_WORDS / 4)
typedef float Four __attribute__((vector_size(16)));
typedef int32_t FourInts __attribute__((vector_size(16)));

INLINE Four four_larger(Four a, Four b) { return (Four)(((a > b) & (FourInts)a) | (~(a > b) & (FourInts)b)); }
INLINE Four four_sizes(Four values) { return (Four)((FourInts)values & 0x7FFFFFFF); }
INLINE float four_sum(Four values) { return (values[0] + values[2]) + (values[1] + values[3]); }

static void round_group(const float *from, int64_t count, Group *group) {
    Four quarters[4][QUARTER_VECTORS] = {0}, largest = {0}, squares[2] = {0};
    if (count >= GROUP) memcpy(quarters, from, sizeof quarters);
    else memcpy(quarters, from, count * sizeof(float));
    UNROLLED for (int half = 0; half < 2; half++)
        UNROLLED for (int i = 0; i < QUARTER_VECTORS; i++) {
            // Two neighbouring bytes are added first, by an instruction that saturates.
            Four a = quarters[2 * half][i], b = quarters[2 * half + 1][i];
            largest = four_larger(largest, four_larger(four_sizes(a + b), four_larger(four_sizes(a), four_sizes(b))));
            squares[half] += a * a + b * b;
        }
    largest = four_larger(largest, (Four){largest[2], largest[3], largest[0], largest[1]});
    float first = four_sum(squares[0]), second = four_sum(squares[1]);
    float by_norm = sqrtf(first > second ? first : second) * (1.0f / INPUT_NORM);
    float by_size = (largest[0] > largest[1] ? largest[0] : largest[1]) * (1 / 127.0f);
    float scale = (by_norm > by_size ? by_norm : by_size) + 1e-30f, inverse = 1 / scale;
    group->scale = isfinite(first + second) ? scale : NAN;

    FourInts sums[2] = {0};
    UNROLLED for (int i = 0; i < QUARTER_VECTORS; i++) {
        FourInts words = {0};
        UNROLLED for (int byte = 0; byte < 4; byte++) {
            FourInts rounded = (FourInts)(quarters[byte][i] * inverse + TO_INTEGER) << 24 >> 24;
            words |= (rounded & 0xFF) << 8 * byte, sums[byte / 2] += rounded;
        }
        memcpy(group->words + 4 * i, &words, sizeof words);
    }
    uint32_t starts[2];
    UNROLLED for (int half = 0; half < 2; half++)
        starts[half] = -WEIGHT_ZERO * (sums[half][0] + sums[half][1] + sums[half][2] + sums[half][3]);
    group->start = SUMS_IN_HALVES ? (starts[0] & 0xFFFF) | starts[1] << 16 : starts[0] + starts[1];
}

INLINE void copy_row(const float *from, int64_t width, float *to, int64_t rows, Format format) {
    int64_t per_chunk = CHUNK * inputs_per_word(format);
    for (int64_t first = 0; first < width; first += per_chunk, to += rows * CHUNK)
        UNROLLED for (int64_t i = 0; i < per_chunk; i += LANES) {
            Floats values = load_some(from + first + i, width - first - i);
            if (format == BFLOAT16_PAIRS) store_low_halves(to + i / 2, to_bfloats(values));
            else store(to + i, values);
        }
}

static void tile_rows(const TileRows *op, int64_t task, int64_t tasks) {
    int64_t tiles = count_tiles(&op->in), width = op->in.width;
    for (Range mine = share(tiles, task, tasks); mine.start < mine.end; mine.start++) {
        Range rows = share(*op->in.rows, mine.start, tiles);
        float *tile = op->tiles + rows.start * tile_words_per_row(&op->weights);
        for (int64_t row = 0, count = rows.end - rows.start; row < count; row++) {
            const float *from = row_of(&op->in, rows.start + row);
            if (op->weights.format == INT8)
                for (int64_t first = 0; first < width; first += GROUP)
                    round_group(from + first, width - first, (Group *)tile + first / GROUP * count + row);
            else if (op->weights.format == BFLOAT16_PAIRS) copy_row(from, width, tile + row * CHUNK, count, BFLOAT16_PAIRS);
            else copy_row(from, width, tile + row * CHUNK, count, FLOAT32);
        }
    }
}

KERNEL(tile_rows, TileRows);
