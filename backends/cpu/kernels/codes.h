// A quantized matrix, kept packed: `weight = (level - zero) * unit * scale + offset`, where a code stands for a level.
//
// As in tile.h, a lane is an output. Its 32-bit word holds the levels of four inputs in a row, so a group of 32 inputs
// is eight words. Codes of n bits take n words, and each of the n lies in a plane of its own, `[panel][group][PANEL]`.
// So even one panel is read as several streams.
#pragma once

#include "bytes.h"
#include "kernel.h"

#define BYTES(byte) (0x01010101u * (byte))
#define PLANE_STEP (4 * PANEL)  // bytes from one group to the next

// The first four are their own levels. TABLE4 looks its levels up, and E4M3's are 8-bit floats, with no zeros or offsets.
typedef enum { BITS4, BITS5, BITS6, BITS8, TABLE4, E4M3 } Coding;

typedef enum { RUN_FLOAT32, RUN_FLOAT16, RUN_BFLOAT16, RUN_INT8, RUN_UINT8 } RunType;

// A number for each run of `length` inputs, as `[panel][run][PANEL]`.
typedef struct {
    char *data;  // or NULL
    int64_t type, length, panel_bytes;
} Runs;

typedef struct {
    char *planes;
    int64_t plane_bytes, outputs, inputs, coding;
    int64_t span;  // 32 or 16: this many inputs always share their scale and offset
    int64_t zero;
    double unit;           // 1, or less so that a table of fractions has whole levels. Then there are no `zeros`
    const uint8_t *table;  // for TABLE4
    Runs scales, coarse_scales, zeros, offsets, coarse_offsets;  // coarse ones multiply, and `zeros` add to `zero`
    const int32_t *order;                                        // which input each column is for, or NULL
} Codes;

INLINE int bits_of(Coding coding) { return coding == BITS5 ? 5 : coding == BITS6 ? 6 : coding == BITS4 || coding == TABLE4 ? 4 : 8; }

INLINE int64_t count_groups(const Codes *codes) { return ceiling(codes->inputs, GROUP); }

// In the first plane.
INLINE char *panel_of(const Codes *codes, int64_t panel) { return codes->planes + panel * count_groups(codes) * PLANE_STEP; }

INLINE bool has_offsets(const Codes *codes) { return codes->zeros.data || codes->offsets.data; }

// Two words share a plane for their low four bits. Any further bits fill the planes after those four.
INLINE void put_word(Words planes[8], int word, Words codes, int bits) {
    int high = bits - 4;
    if (bits == 8) planes[word] = codes;
    else planes[word / 2] |= (codes & BYTES(15)) << word % 2 * 4;
    if (high == 1 || high == 2) planes[4 + word * high / 8] |= (codes >> 4 & BYTES(3)) << word * high % 8;
}

INLINE Words look_up(const uint8_t *table, Words codes) {
#if defined(__AVX512F__)
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)codes);
#elif defined(__AVX2__)
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)codes);
#elif defined(__aarch64__)
    return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes);
#else
    uint8_t bytes[sizeof codes];
    memcpy(bytes, &codes, sizeof codes);
    _Pragma("GCC unroll 1") for (size_t i = 0; i < sizeof codes; i++) bytes[i] = table[bytes[i]];
    return (Words)load(bytes);
#endif
}

// A word of levels, for the vector of outputs that `group` points at in the first plane.
INLINE Words levels_at(const Codes *codes, const char *group, int word, Coding coding) {
    int high = bits_of(coding) - 4;
    if (high == 4) return (Words)load(group + word * codes->plane_bytes);
    Words levels = (Words)load(group + word / 2 * codes->plane_bytes) >> word % 2 * 4 & BYTES(15);
    if (!high) return coding == TABLE4 ? look_up(codes->table, levels) : levels;
    Words rest = (Words)load(group + (4 + word * high / 8) * codes->plane_bytes);
    int place = word * high % 8;
    return levels | ((place < 4 ? rest << (4 - place) : rest >> (place - 4)) & BYTES(high == 1 ? 0x10 : 0x30));
}

INLINE Floats widen_e4m3(Words levels, int byte) {
    return (Floats)((Words)((Ints)(levels << (24 - 8 * byte)) >> 4) & 0x87F00000) * 0x1p120f;
}
