// The rows of inputs that meet `Codes`. They lie as `[block][group][row]`, with rows shared evenly between blocks.
#pragma once

#include "codes.h"

#define BLOCK_ROWS 64  // a block's totals stay in the first cache, and its inputs in the second

// A group of inputs, rounded to bytes. No two that share half a word add up to more than 128, so their products with
// two levels fit in 16 bits. E4M3 takes its inputs as they are instead.
typedef struct {
    int8_t bytes[GROUP];
    float scale;
    int32_t starts[2];  // for each span, what its sum starts from, to cancel `zero`
    float sums[2];      // and the sum of its inputs, which meets the offset
} Rounded;

// What is taken off each level before it is multiplied, where products are signed and it could be too large for that.
INLINE uint32_t level_shift(Coding coding) { return !WEIGHT_ZERO && (coding == BITS8 || coding == TABLE4) ? 128 : 0; }

INLINE int64_t group_bytes(Coding coding) { return coding == E4M3 ? GROUP * sizeof(float) : sizeof(Rounded); }

INLINE int64_t count_blocks(const Matrix *matrix) { return ceiling(*matrix->rows, BLOCK_ROWS); }
