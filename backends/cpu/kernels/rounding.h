// Rounds a row of inputs to the groups of bytes that bytes.h multiplies.
#pragma once

#include <math.h>

#include "bytes.h"

#define LEAST_SCALE 1e-20f  // inputs whose squares underflow must round to 0, since their norm is not known
#define ABREAST 8           // a scale is a long chain of dependent steps, so this many are found before any is used

// A group is four quarters, one for each byte of its words. A quarter is one vector, or two narrow ones.
#define PART_LANES (LANES < GROUP_WORDS ? LANES : GROUP_WORDS)
#define PARTS (GROUP_WORDS / PART_LANES)
typedef float Part __attribute__((vector_size(4 * PART_LANES), aligned(4), may_alias));
typedef int32_t PartInts __attribute__((vector_size(4 * PART_LANES), aligned(4), may_alias));

// Gives each lane the value of the lane whose number differs from its own by the bit `bit`.
#if PART_LANES == 8
#define NEIGHBOURS(v, bit) {v[bit], v[1 ^ bit], v[2 ^ bit], v[3 ^ bit], v[4 ^ bit], v[5 ^ bit], v[6 ^ bit], v[7 ^ bit]}
#define FOR_LANE_BITS(STEP) STEP(4), STEP(2), STEP(1)
#else
#define NEIGHBOURS(v, bit) {v[bit], v[1 ^ bit], v[2 ^ bit], v[3 ^ bit]}
#define FOR_LANE_BITS(STEP) STEP(2), STEP(1)
#endif

INLINE Part part_size(Part values) { return (Part)((PartInts)values & 0x7FFFFFFF); }

INLINE Part part_larger(Part a, Part b) {
#if PART_LANES == 8
    return _mm256_max_ps(a, b);
#else
    return larger(a, b);
#endif
}

// NaN unless every input is finite.
INLINE float scale_of(const Part *inputs) {
    Part largest = {0}, squares[2] = {0};
    UNROLLED for (int half = 0; half < 2; half++)
        UNROLLED for (int part = 0; part < PARTS; part++) {
            // Two neighbouring bytes are added first, by an instruction that saturates.
            Part a = inputs[2 * half * PARTS + part], b = inputs[(2 * half + 1) * PARTS + part];
            largest = part_larger(largest, part_larger(part_size(a + b), part_larger(part_size(a), part_size(b))));
            squares[half] += a * a + b * b;
        }
    Part first = squares[0], second = squares[1];
#define STEP(bit)                                                                \
    first += (Part)NEIGHBOURS(first, bit), second += (Part)NEIGHBOURS(second, bit), \
        largest = part_larger(largest, (Part)NEIGHBOURS(largest, bit))
    FOR_LANE_BITS(STEP);
#undef STEP
    float by_norm = sqrtf(part_larger(first, second)[0]) * (1.0f / INPUT_NORM), by_size = largest[0] * (1 / 127.0f);
    return isfinite(first[0] + second[0]) ? (by_norm > by_size ? by_norm : by_size) + LEAST_SCALE : NAN;
}

INLINE void round_group(const Part *inputs, float scale, Group *group) {
    float inverse = 1 / scale;
    PartInts sums = {0};  // of the first half, plus 65536 times that of the second if the two are kept apart
    UNROLLED for (int part = 0; part < PARTS; part++) {
        PartInts words = {0};
        UNROLLED for (int byte = 0; byte < 4; byte++) {
            PartInts rounded = (PartInts)(inputs[byte * PARTS + part] * inverse + TO_INTEGER) << 24 >> 24;
            words |= (rounded & 0xFF) << 8 * byte, sums += rounded << (SUMS_IN_HALVES ? byte / 2 * 16 : 0);
        }
        ((PartInts *)group->words)[part] = words;
    }
#define STEP(bit) sums += (PartInts)NEIGHBOURS(sums, bit)
    FOR_LANE_BITS(STEP);
#undef STEP
    int32_t first = SUMS_IN_HALVES ? (int16_t)sums[0] : sums[0], second = sums[0] - first;
    group->start = SUMS_IN_HALVES ? (-WEIGHT_ZERO * first & 0xFFFF) | -WEIGHT_ZERO * second : -WEIGHT_ZERO * first;
    group->scale = scale;
}

// The row's groups lie `spacing` apart.
static inline void round_row(const float *row, int64_t width, Group *groups, int64_t spacing) {
    for (int64_t count; (count = least(ABREAST, width / GROUP)); row += count * GROUP, width -= count * GROUP) {
        float scales[ABREAST];
        for (int64_t i = 0; i < count; i++) scales[i] = scale_of((const Part *)(row + i * GROUP));
        for (int64_t i = 0; i < count; i++, groups += spacing)
            round_group((const Part *)(row + i * GROUP), scales[i], groups);
    }
    if (!width) return;
    float padded[GROUP] = {0};
    round_row(memcpy(padded, row, width * sizeof(float)), GROUP, groups, spacing);
}
