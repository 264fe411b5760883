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

// x86's instructions want one side unsigned, and Arm's want both signed.
#if defined(__ARM_FEATURE_DOTPROD)
#define WEIGHT_ZERO 0
#else
#define WEIGHT_ZERO 128
#endif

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

#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
#define HAS_DOT_PRODUCT 1

// Adds to each lane the products of its four weights with word `word` of a group of inputs. `word` must be a constant.
INLINE Words add_dot_product(Words sums, Words weights, const void *inputs, int word) {
#if defined(__AVX512VNNI__)
    uint32_t four;
    memcpy(&four, (const char *)inputs + 4 * word, sizeof four);
    // As an intrinsic, GCC 12 copies the sum to another register and back.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(four + (Words){0}));
    return sums;
#else
    int8x16_t sixteen = vld1q_s8((const int8_t *)inputs + word / 4 * 16);
#define BY_LANE(lane) (Words)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)weights, sixteen, lane)
    return word % 4 == 0 ? BY_LANE(0) : word % 4 == 1 ? BY_LANE(1) : word % 4 == 2 ? BY_LANE(2) : BY_LANE(3);
#undef BY_LANE
#endif
}
#else
#define HAS_DOT_PRODUCT 0
#endif

INLINE void add_byte_products(Words sums[2], const Group *group, int word, const Words weights[2]) {
#if HAS_DOT_PRODUCT
    UNROLLED for (int half = 0; half < 2; half++) sums[half] = add_dot_product(sums[half], weights[half], group->words, word);
#elif defined(__AVX512F__)
    UNROLLED for (int half = 0; half < 2; half++) {
        __m512i products = _mm512_maddubs_epi16((__m512i)weights[half], _mm512_set1_epi32(group->words[word]));
        sums[half] = (Words)_mm512_add_epi16((__m512i)sums[half], products);
        __asm__("" : "+v"(sums[half]));  // or the compiler makes every product first, and spills them
    }
#elif defined(__AVX2__)
    // This needs all 16 registers, and left to itself the compiler spills the sums.
    Words low = sums[0], high = sums[1];
    __asm__ volatile("vbroadcastss %4, %%ymm14\n\t"
            "vpmaddubsw %%ymm14, %2, %%ymm15\n\tvpaddw %%ymm15, %0, %0\n\t"
            "vpmaddubsw %%ymm14, %3, %%ymm14\n\tvpaddw %%ymm14, %1, %1"
            : "+x"(low), "+x"(high) : "x"(weights[0]), "x"(weights[1]), "m"(group->words[word]) : "xmm14", "xmm15");
    sums[0] = low, sums[1] = high;
#else
    UNROLLED for (int half = 0; half < 2; half++)
        UNROLLED for (int shift = 0; shift < 32; shift += 8)
            sums[half] += (weights[half] >> shift & 0xFF) * (uint32_t)(int8_t)(group->words[word] >> shift);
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
        sums[sum][0] = sums[sum][1] = (WEIGHT_ZERO ? groups[sum % rows].start : 0) + (Words){0};
    UNROLLED for (int word = 0; word < GROUP_WORDS; word++)
        UNROLLED for (int panel = 0; panel < panels; panel++) {
            const char *from = weights + panel * panel_stride + word * 4 * PANEL;
            Words bytes[2] = {(Words)load(from), (Words)load(from + 4 * LANES)};
            fetch(ahead, from, panels);
            UNROLLED for (int row = 0; row < rows; row++)
                add_byte_products(sums[panel * rows + row], &groups[row], word, bytes);
        }
    // Hiding where the totals lie keeps them in memory, which leaves the registers to the sums.
    if (rows * panels > TILE / 2) __asm__ volatile("" : "+r"(totals));
    UNROLLED for (int sum = 0; sum < rows * panels; sum++) {
        Floats scale = splat(groups[sum % rows].scale);
        UNROLLED for (int half = 0; half < 2; half++)
            totals[sum][half] = multiply_add(group_sum(sums[sum][half]), scale, totals[sum][half]);
    }
}
