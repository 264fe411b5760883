// Rounding floats to narrower types. Each rounds to the nearest, and leaves its result in the low bits of the lane.
#pragma once

#include "vector.h"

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

// Adding this to a small float leaves the nearest integer in its low bits.
#define TO_INTEGER 0x1.8p23f
