// Arithmetic on two 16-bit values to a 32-bit lane, which multiplies twice as many in an instruction.
#pragma once

#include "vector.h"

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(2 * LANES)));

INLINE Floats load_bytes_as_shorts(const void *from) {
#if defined(__AVX512F__)
    return (Floats)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
#elif defined(__AVX2__)
    return (Floats)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
#else
    Bytes bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (Floats)__builtin_convertvector(bytes, Shorts);
#endif
}

// Each lane of `sums`, an integer, gains the two products of that lane's 16-bit integers.
INLINE Floats add_short_products(Floats a, Floats b, Floats sums) {
#if defined(__AVX512VNNI__)
    return (Floats)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVX512F__)
    sums = (Floats)((Words)sums + (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b));
    __asm__("" : "+v"(sums));  // or the compiler regroups these additions, and runs out of registers
    return sums;
#else
    Words low = (Words)(((Ints)((Words)a << 16) >> 16) * ((Ints)((Words)b << 16) >> 16));
    return (Floats)((Words)sums + low + (Words)(((Ints)a >> 16) * ((Ints)b >> 16)));
#endif
}

// Likewise for bfloat16 pairs, into float sums.
INLINE Floats add_bfloat_products(Floats a, Floats b, Floats sums) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
    sums = multiply_add((Floats)((Words)a & 0xFFFF0000), (Floats)((Words)b & 0xFFFF0000), sums);
    return multiply_add((Floats)((Words)a << 16), (Floats)((Words)b << 16), sums);
#endif
}

// These round to the nearest, and leave the result in the low half of each lane.

INLINE Words to_integers(Floats values) { return (Words)(values + 0x1.8p23f) & 0xFFFF; }

INLINE Words to_bfloats(Floats values) {
    Words bits = (Words)values;
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Saturates, so that a large key or value stays finite.
INLINE Words to_halves(Floats values) {
    Floats size = magnitude(values);
    size = choose(size > 65504.0f, splat(65504.0f), size);
    Words bits = (Words)size, normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    Words tiny = (Words)(size + 0.5f) - (Words)splat(0.5f);
    Words half = (Words)choose(size < 0x1p-14f, (Floats)tiny, (Floats)normal) | ((Words)(size != size) & 0x7E00);
    return (half & 0x7FFF) | ((Words)values >> 16 & 0x8000);
}

INLINE void store_low_halves(void *to, Words values) {
    Halves halves = __builtin_convertvector(values, Halves);
    memcpy(to, &halves, sizeof halves);
}
