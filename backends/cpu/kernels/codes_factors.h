// Works out the scales and offsets of `Codes` from their runs. It does many spans at once, so that the loops that
// multiply need neither branches nor registers for it.
#pragma once

#include "codes.h"

#define STRETCH 256  // inputs

// For each span of a stretch, in one panel. The offsets take in `zeros`, and are set only if `has_offsets`.
typedef struct {
    Floats scales[STRETCH / 16][2], offsets[STRETCH / 16][2];
} Factors;

INLINE Floats load_bytes(const char *from, bool is_signed) {
#if defined(__AVX512F__)
    __m128i bytes = _mm_loadu_si128((const void *)from);
    return _mm512_cvtepi32_ps(is_signed ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(__AVX2__)
    __m128i bytes = _mm_loadl_epi64((const void *)from);
    return _mm256_cvtepi32_ps(is_signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#elif defined(__aarch64__)
    uint32_t four;
    memcpy(&four, from, sizeof four);
    int16x8_t shorts = is_signed ? vmovl_s8(vcreate_s8(four)) : (int16x8_t)vmovl_u8(vcreate_u8(four));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(shorts)));
#else
    Floats values = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) values[lane] = is_signed ? (int8_t)from[lane] : (uint8_t)from[lane];
    return values;
#endif
}

INLINE void widen_run(const char *from, RunType type, Floats values[2]) {
    if (type == RUN_INT8 || type == RUN_UINT8)
        UNROLLED for (int half = 0; half < 2; half++) values[half] = load_bytes(from + half * LANES, type == RUN_INT8);
    else widen(from, type == RUN_FLOAT16 ? FLOAT16 : type == RUN_BFLOAT16 ? BFLOAT16 : FLOAT32, values);
}

// One panel's inputs, from the start of a stretch.
typedef struct {
    int64_t panel, start, end, span;
} Stretch;

INLINE void read_runs_of(const Runs *runs, Stretch stretch, Floats to[][2], bool multiplies, RunType type) {
    int64_t bytes = PANEL * (type == RUN_FLOAT32 ? 4 : type == RUN_INT8 || type == RUN_UINT8 ? 1 : 2);
    int64_t length = runs->length, run = (uint32_t)stretch.start / (uint32_t)length;  // a wider division is slow
    const char *from = runs->data + stretch.panel * runs->panel_bytes + run * bytes;
    for (int64_t input = stretch.start; input < stretch.end; from += bytes) {
        Floats values[2];
        widen_run(from, type, values);
        __builtin_prefetch(from + 2 * NEAR, 0, 3);
        int64_t end = least(++run * length, stretch.end);
        do {
            UNROLLED for (int half = 0; half < 2; half++) (*to)[half] = multiplies ? (*to)[half] * values[half] : values[half];
        } while (to++, (input += stretch.span) < end);
    }
}

// Gives each span its run's value, or `multiplies` it by that.
INLINE void read_runs(const Runs *runs, Stretch stretch, Floats to[][2], bool multiplies) {
    if (!runs->data) return;
    if (runs->type == RUN_FLOAT16) read_runs_of(runs, stretch, to, multiplies, RUN_FLOAT16);
    else if (runs->type == RUN_UINT8) read_runs_of(runs, stretch, to, multiplies, RUN_UINT8);
    else if (runs->type == RUN_INT8) read_runs_of(runs, stretch, to, multiplies, RUN_INT8);
    else if (runs->type == RUN_BFLOAT16) read_runs_of(runs, stretch, to, multiplies, RUN_BFLOAT16);
    else read_runs_of(runs, stretch, to, multiplies, RUN_FLOAT32);
}

// Reads the stretch that starts at input `start`.
static void read_factors(const Codes *codes, int64_t panel, int64_t start, Factors *restrict factors) {
    Stretch stretch = {panel, start, least(start + STRETCH, count_groups(codes) * GROUP), codes->span};
    read_runs(&codes->scales, stretch, factors->scales, false);
    read_runs(&codes->coarse_scales, stretch, factors->scales, true);
    read_runs(&codes->offsets, stretch, factors->offsets, false);
    read_runs(&codes->coarse_offsets, stretch, factors->offsets, true);
    if (!codes->zeros.data) return;
    Floats zeros[STRETCH / 16][2];
    read_runs(&codes->zeros, stretch, zeros, false);
    for (int64_t i = 0; start + i * stretch.span < stretch.end; i++)
        UNROLLED for (int half = 0; half < 2; half++) {
            Floats *offset = &factors->offsets[i][half];
            *offset = (codes->offsets.data ? *offset : splat(0)) - zeros[i][half] * factors->scales[i][half];
        }
}
