// The INT8 format: 8-bit weights, with a scale for each output, meet 8-bit inputs, with a scale for each group.
//
// Without VNNI, the quick way to multiply bytes adds them up in 16 bits, each half of a group by itself. The scales are
// chosen so that this cannot overflow: a half's sum is at most the product of its two Euclidean norms. So a group's sum
// is exact, on every instruction level.
#pragma once

#include "tile.h"

#define GROUP 32          // inputs
#define GROUP_WORDS 8     // input i of a group is byte i / 8 of word i % 8, so the halves are its first and last 16
#define WEIGHT_NORM 174   // rounding adds at most 2 to each norm, and 176 * 186 < 2**15
#define INPUT_NORM 184
#define WEIGHT_ZERO 128   // the instructions want one side unsigned

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
#define SUMS_IN_HALVES 1
#else
#define SUMS_IN_HALVES 0
#endif

// One row's group. In a tile they lie as [group][row].
typedef struct {
    uint32_t words[GROUP_WORDS];
    uint32_t start;  // what the sum starts from, to cancel WEIGHT_ZERO
    float scale;
} Group;

INLINE void add_byte_products(Words sums[2], const uint32_t *inputs, const Words weights[2]) {
#if defined(__AVX512VNNI__)
    UNROLLED for (int half = 0; half < 2; half++)
        sums[half] = (Words)_mm512_dpbusd_epi32((__m512i)sums[half], (__m512i)weights[half], _mm512_set1_epi32(*inputs));
#elif defined(__AVX512F__)
    UNROLLED for (int half = 0; half < 2; half++) {
        __m512i products = _mm512_maddubs_epi16((__m512i)weights[half], _mm512_set1_epi32(*inputs));
        sums[half] = (Words)_mm512_add_epi16((__m512i)sums[half], products);
        __asm__("" : "+v"(sums[half]));  // or the compiler makes every product first, and spills them
    }
#elif defined(__AVX2__)
    // This needs all 16 registers, and left to itself the compiler spills the sums.
    Words low = sums[0], high = sums[1];
    __asm__ volatile("vbroadcastss %4, %%ymm14\n\t"
            "vpmaddubsw %%ymm14, %2, %%ymm15\n\tvpaddw %%ymm15, %0, %0\n\t"
            "vpmaddubsw %%ymm14, %3, %%ymm14\n\tvpaddw %%ymm14, %1, %1"
            : "+x"(low), "+x"(high) : "x"(weights[0]), "x"(weights[1]), "m"(*inputs) : "xmm14", "xmm15");
    sums[0] = low, sums[1] = high;
#else
    UNROLLED for (int half = 0; half < 2; half++)
        UNROLLED for (int shift = 0; shift < 32; shift += 8)
            sums[half] += (weights[half] >> shift & 0xFF) * (uint32_t)(int8_t)(*inputs >> shift);
#endif
}

INLINE Floats group_sum(Words sums) {
#if SUMS_IN_HALVES && defined(__AVX512F__)
    sums = (Words)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
#elif SUMS_IN_HALVES
    sums = (Words)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
#endif
    return __builtin_convertvector((Ints)sums, Floats);
}

// As `accumulate`, for one group of each row.
INLINE void accumulate_group(Floats totals[][2], const Group *groups, const char *weights, int64_t panel_stride,
                             Ahead *ahead, int rows, int panels) {
    Words sums[TILE][2];
    UNROLLED for (int sum = 0; sum < rows * panels; sum++)
        sums[sum][0] = sums[sum][1] = groups[sum % rows].start + (Words){0};
    UNROLLED for (int word = 0; word < GROUP_WORDS; word++)
        UNROLLED for (int panel = 0; panel < panels; panel++) {
            const char *from = weights + panel * panel_stride + word * 4 * PANEL;
            Words bytes[2] = {(Words)load(from), (Words)load(from + 4 * LANES)};
            fetch(ahead, from);
            UNROLLED for (int row = 0; row < rows; row++)
                add_byte_products(sums[panel * rows + row], &groups[row].words[word], bytes);
        }
    // Hiding where the totals lie keeps them in memory, which leaves the registers to the sums.
    if (rows * panels > TILE / 2) __asm__ volatile("" : "+r"(totals));
    UNROLLED for (int sum = 0; sum < rows * panels; sum++) {
        Floats scale = splat(groups[sum % rows].scale);
        UNROLLED for (int half = 0; half < 2; half++)
            totals[sum][half] = multiply_add(group_sum(sums[sum][half]), scale, totals[sum][half]);
    }
}
