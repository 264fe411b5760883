// The sigmoid, and tanh by way of it.
#pragma once

#include "vector.h"

INLINE Floats logistic(Floats x) {
    Floats small = exp_nonpositive(-magnitude(x));
    return choose(x < 0, small, splat(1)) / (small + 1);
}

INLINE Floats hyperbolic_tangent(Floats x) { return 2 * logistic(2 * x) - 1; }
