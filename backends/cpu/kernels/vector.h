// One vector type, as wide as this build's instruction level, and the arithmetic that the kernels share.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceiling(int64_t count, int64_t size) { return (count + size - 1) / size; }

INLINE Floats splat(float value) { return value - (Floats){0}; }

INLINE Ints lane_numbers(void) {
    Ints numbers = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

INLINE Floats load(const void *from) {
    Floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE void store(void *to, Floats vector) { memcpy(to, &vector, sizeof vector); }

// Lanes past `count` take the value `padding`.
INLINE Floats load_padded(const float *from, int64_t count, float padding) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    float lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane < count ? from[lane] : padding;
    return load(lanes);
}

INLINE Floats load_some(const float *from, int64_t count) { return load_padded(from, count, 0); }

INLINE void store_some(float *to, Floats vector, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return store(to, vector);
    float lanes[LANES];
    store(lanes, vector);
    for (int lane = 0; lane < count; lane++) to[lane] = lanes[lane];
}

INLINE Floats magnitude(Floats values) { return (Floats)((Words)values & 0x7FFFFFFF); }

INLINE Floats choose(Ints mask, Floats chosen, Floats otherwise) {
    return (Floats)((mask & (Ints)chosen) | (~mask & (Ints)otherwise));
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// Gives `b` where either is NaN.
INLINE Floats larger(Floats a, Floats b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE Floats smaller(Floats a, Floats b) {
#if defined(__AVX512F__)
    return _mm512_min_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_min_ps(a, b);
#else
    return choose(a < b, a, b);
#endif
}

INLINE float lane_sum(Floats vector) {
    UNROLLED for (int half = LANES / 2; half; half /= 2)
        UNROLLED for (int lane = 0; lane < half; lane++) vector[lane] += vector[lane + half];
    return vector[0];
}

INLINE float lane_max(Floats vector) {
#if defined(__AVX512F__)
    return _mm512_reduce_max_ps(vector);
#elif defined(__AVX2__)
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps(vector, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
#else
    float best = vector[0];
    for (int lane = 1; lane < LANES; lane++) best = vector[lane] > best ? vector[lane] : best;
    return best;
#endif
}

// e**x for x <= 0. Exactly 1 at 0, and exactly 0 below -60, which keeps slow subnormals out of later products.
INLINE Floats exp_nonpositive(Floats x) {
    const Floats rounder = splat(0x1.8p23f);
    Floats shifted = multiply_add(x, splat(1.44269504f), rounder), twos = shifted - rounder;
    Floats rest = multiply_add(twos, splat(2.12194440e-4f), multiply_add(twos, splat(-0.693359375f), x));
    static const float taylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    Floats sum = splat(taylor[0]);
    UNROLLED for (int term = 1; term < 7; term++) sum = multiply_add(sum, rest, splat(taylor[term]));
    Floats power = (Floats)(((Words)shifted + 127) << 23);
    return (Floats)(~(x < -60.0f) & (Ints)(sum * power));
}

INLINE Floats load_halves(const void *from) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
#elif defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    Words bits = __builtin_convertvector(halves, Words), magnitude = (bits & 0x7FFF) << 13;
    Floats value = choose(magnitude >= 0x0F800000, (Floats)(magnitude | 0x7F800000), (Floats)magnitude * 0x1p112f);
    return (Floats)((Words)value | (bits & 0x8000) << 16);
#endif
}
