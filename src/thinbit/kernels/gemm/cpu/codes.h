// Reading a weight in the layout of panels.py. A lane belongs to one output, and holds DEPTH consecutive codes.
#pragma once
#include "gemm/cpu/gemm.h"

// Integers, and E2M1 as twice its value, are multiplied as bytes. Other floats go through float16.
#define IS_E2M1 (EXPONENT_BITS == 2 && BITS == 4)
#define AS_BYTES (EXPONENT_BITS == 0 || IS_E2M1)

enum { SCALE_FLOAT32, SCALE_BFLOAT16, SCALE_E8M0, SCALE_E4M3 };
enum {
    DEPTH = AS_BYTES ? 4 : 2,
    STEPS = SCALE == SCALE_E4M3 ? 4 : 8,  // lanes of codes in a chunk, which never spans two groups
    CHUNK = STEPS * DEPTH,
    LINE_BYTES = PANEL * DEPTH,
    CHUNK_BYTES = PANEL * CHUNK * BITS / 8,
    SCALE_BYTES = SCALE == SCALE_FLOAT32 ? 4 : SCALE == SCALE_BFLOAT16 ? 2 : 1,
    ZERO_BYTES = BITS > 4 ? PANEL : PANEL / 2,
};

typedef struct Weight Weight;
struct Weight {
    const u8 *codes, *scales, *zeros;
    const float* tensor_scale;
    int outputs;
    int width;  // the inputs, with their padding
    int group;  // the inputs under one scale
};

typedef struct {
    const u8 *codes, *scales, *zeros;
    float factor;  // of every value
} Panel;

INLINE Panel panel_of(const Weight* w, int expert, int panel) {
    const size_t index = (size_t)expert * cdiv(w->outputs, PANEL) + panel, groups = index * cdiv(w->width, w->group);
    const float unit = IS_E2M1 ? 0.5f : AS_BYTES ? 1 : 1 << (16 - (1 << EXPONENT_BITS) / 2);
    return (Panel){
        w->codes + index * (w->width / CHUNK) * CHUNK_BYTES,
        w->scales + groups * PANEL * SCALE_BYTES,
        ZERO_POINT ? w->zeros + groups * ZERO_BYTES : NULL,
        SCALE == SCALE_E4M3 ? w->tensor_scale[expert] * unit : unit,
    };
}

// The next three take the group's first scale or zero point, or the chunk, and the vector's first output in the panel.
INLINE Floats load_scales(const u8* scales, int column) {
    const u8* from = scales + column * SCALE_BYTES;
    if (SCALE == SCALE_E8M0) return (Floats)larger_ints((Ints)(load_bytes(from) << 23), splat_int(1 << 22));
    if (SCALE == SCALE_E4M3) return from_float16(narrow(load_bytes(from)) << 7) * 256;  // they are not negative
    return load_whole(from, SCALE == SCALE_FLOAT32 ? FLOAT32 : BFLOAT16);
}

INLINE Words load_zeros(const u8* zeros, int column) {
    const Words bytes = load_bytes(zeros + column % ZERO_BYTES);
    return BITS > 4 ? bytes : column < ZERO_BYTES ? bytes & 15 : bytes >> 4;
}

#if AS_BYTES
typedef Words Codes;
#define EACH_BYTE 0x01010101u
#else
typedef u16 Codes __attribute__((vector_size(4 * LANES)));  // of two vectors of outputs
typedef int16_t SignedCodes __attribute__((vector_size(4 * LANES)));
#define EACH_BYTE 0x0101
#endif

// A code in each byte.
INLINE Codes load_codes(const u8* chunk, int column, int step) {
    Codes codes = {};
    int below = 0;  // the bits, and so the lines, of earlier planes
    UNROLLED for (int bits = 8; bits; bits /= 2) {
        if (!(BITS & bits)) continue;
        const Codes line = LOAD(Codes, chunk + (below + step * bits / 8) * LINE_BYTES + column * DEPTH);
        codes |= (line >> step * bits % 8 & (__typeof__(codes[0]))(EACH_BYTE * ((1 << bits) - 1))) << below;
        below += bits;
    }
    return codes;
}

#if AS_BYTES
// x86 multiplies unsigned bytes, and NEON signed ones. Without a zero point, a byte is its value plus OFFSET.
#ifdef X86
enum { OFFSET = IS_E2M1 ? 12 : 1 << (BITS - 1) };
#else
enum { OFFSET = UNSIGNED ? 1 << (BITS - 1) : 0 };
#endif

INLINE Words load_values(const u8* chunk, int column, int step) {
    const Words codes = load_codes(chunk, column, step);
#if IS_E2M1
#define SIXTEEN(o) o, o + 1, o + 2, o + 3, o + 4, o + 6, o + 8, o + 12, o, o - 1, o - 2, o - 3, o - 4, o - 6, o - 8, o - 12
    static const int8_t table[64] = {SIXTEEN(OFFSET), SIXTEEN(OFFSET), SIXTEEN(OFFSET), SIXTEEN(OFFSET)};
#ifdef X86
    return (Words)X86(shuffle_epi8)(LOAD(Register, table), (Register)codes);
#else
    return (Words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)codes);
#endif
#else
    return UNSIGNED ? codes : codes ^ EACH_BYTE * OFFSET;
#endif
}

INLINE float lane_value(const u8* chunk, int column, int lane, int k) {
    const u8 byte = load_values(chunk, column, k / DEPTH)[lane] >> k % DEPTH * 8;
    return ZERO_POINT ? byte : (int8_t)(byte - OFFSET);
}
#else
// The lane's first or second value. With a float's bits in float16's places, only the exponent's bias is wrong.
INLINE Floats load_value(const u8* chunk, int column, int step, int second) {
    const Codes codes = load_codes(chunk, column - column % (2 * LANES), step), sign_first = codes << (second ? 8 - BITS : 16 - BITS);
    const u16 magnitude = ((1 << (BITS - 1)) - 1) << (11 + EXPONENT_BITS - BITS);
    const union { Codes both; Halves each[2]; } bits = {(Codes)((SignedCodes)sign_first >> (5 - EXPONENT_BITS)) & (u16)(0x8000 | magnitude)};
    return from_float16(bits.each[column / LANES % 2]);
}

INLINE float lane_value(const u8* chunk, int column, int lane, int k) { return load_value(chunk, column, k / DEPTH, k % DEPTH)[lane]; }
#endif
