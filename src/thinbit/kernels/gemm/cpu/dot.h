// The dot products of one step, for each type of OPERAND, which is what x is converted to. Each defines:
//   Unpacked, unpack     a vector of outputs' weights, ready for any number of rows
//   dot                  adds their products with a row's DEPTH values to two accumulators, which may be the same
//   centered             for 16-bit integers on x86: takes the zero point or OFFSET off what `unpack` gave
//   store_operand        writes a vector of x as `dot` reads it
#pragma once
#include "gemm/cpu/codes.h"

#define OPERAND_INT8 0
#define OPERAND_INT16 1
#define OPERAND_FLOAT32 2
#define OPERAND_BFLOAT16 3

enum { OPERAND_BYTES = OPERAND == OPERAND_INT8 ? 1 : OPERAND == OPERAND_FLOAT32 ? 4 : 2 };

#if AS_BYTES
typedef Words Sum;
#else
typedef Floats Sum;
#endif
typedef struct { Sum at[OPERAND_BYTES * DEPTH / 4]; } Unpacked;

// What the second accumulator is worth, where the two must stay apart.
#if OPERAND == OPERAND_INT16 && !defined(X86)
#define SECOND_WEIGHT 256
#else
#define SECOND_WEIGHT 1
#endif

#if AS_BYTES && defined(X86)
INLINE Register broadcast(const u8* x) { return (Register)splat_int(LOAD(int, x)); }

#if OPERAND == OPERAND_INT8  // only with VNNI
INLINE Unpacked unpack(const u8* chunk, int column, int step) { return (Unpacked){{load_values(chunk, column, step)}}; }
INLINE void store_operand(u8* to, Ints values) { store_bytes(to, (Words)values); }

INLINE void dot(Sum* first, Sum* second, Unpacked w, const u8* x) {
#if LANES == 16
    *first = (Sum)_mm512_dpbusd_epi32((Register)*first, (Register)w.at[0], broadcast(x));
#else
    *first = (Sum)_mm256_dpbusd_avx_epi32((Register)*first, (Register)w.at[0], broadcast(x));
#endif
}
#else
// Bytes 0 and 2 as 16-bit integers, and bytes 1 and 3. x has the same order.
INLINE Unpacked unpack(const u8* chunk, int column, int step) {
    if (BITS == 4 && UNSIGNED) {
        const Words line = LOAD(Words, chunk + step / 2 * LINE_BYTES + column * DEPTH);
        return (Unpacked){{line >> step % 2 * 4 & 0xF000F, line >> (step % 2 * 4 + 8) & 0xF000F}};
    }
    const Words values = load_values(chunk, column, step);
    return (Unpacked){{values & 0xFF00FF, (Words)X86(srli_epi16)((Register)values, 8)}};
}

INLINE Unpacked centered(Unpacked w, Words zeros) {
    const Register both = (Register)(ZERO_POINT ? zeros | zeros << 16 : (Words)splat_int(OFFSET * 0x10001));
    return (Unpacked){{(Sum)X86(sub_epi16)((Register)w.at[0], both), (Sum)X86(sub_epi16)((Register)w.at[1], both)}};
}

INLINE void store_operand(u8* to, Ints values) { STORE(to, narrow((Words)X86(shuffle_epi32)((Register)values, 0xD8))); }

INLINE Sum dot_pairs(Sum sum, Words w, const u8* x) {
#if LANES == 16 && defined(__AVX512VNNI__)
    return (Sum)_mm512_dpwssd_epi32((Register)sum, (Register)w, broadcast(x));
#elif LANES == 8 && defined(__AVXVNNI__)
    return (Sum)_mm256_dpwssd_avx_epi32((Register)sum, (Register)w, broadcast(x));
#else
    sum += (Sum)X86(madd_epi16)((Register)w, broadcast(x));
    __asm__("" : "+v"(sum));  // the compiler would add products in a tree, and run out of registers
    return sum;
#endif
}

INLINE void dot(Sum* first, Sum* second, Unpacked w, const u8* x) {
    *first = dot_pairs(*first, w.at[0], x);
    *second = dot_pairs(*second, w.at[1], x + 4);
}
#endif

#elif AS_BYTES
// NEON has no 16-bit dot product, so such an x is four low bytes and then four high ones, all signed.
INLINE Unpacked unpack(const u8* chunk, int column, int step) { return (Unpacked){{load_values(chunk, column, step)}}; }
INLINE Sum dot_bytes(Sum sum, Words w, const u8* x) { return (Sum)vdotq_s32((Ints)sum, (int8x16_t)w, (int8x16_t)splat_int(LOAD(int, x))); }

INLINE void store_operand(u8* to, Ints values) {
    store_bytes(to, (Words)values);
    if (OPERAND == OPERAND_INT16) store_bytes(to + DEPTH, (Words)((values + 128) >> 8));
}

INLINE void dot(Sum* first, Sum* second, Unpacked w, const u8* x) {
    *first = dot_bytes(*first, w.at[0], x);
    if (OPERAND == OPERAND_INT16) *second = dot_bytes(*second, w.at[0], x + DEPTH);
}

#elif OPERAND == OPERAND_FLOAT32
INLINE Unpacked unpack(const u8* chunk, int column, int step) { return (Unpacked){{load_value(chunk, column, step, 0), load_value(chunk, column, step, 1)}}; }
INLINE void store_operand(u8* to, Floats values) { STORE(to, values); }

INLINE void dot(Sum* first, Sum* second, Unpacked w, const u8* x) {
    *first = fmadd(w.at[0], splat(LOAD(float, x)), *first);
    *first = fmadd(w.at[1], splat(LOAD(float, x + 4)), *first);
}

#else
// bfloat16 holds each of these weights exactly.
INLINE Unpacked unpack(const u8* chunk, int column, int step) {
    return (Unpacked){{(Floats)((Words)load_value(chunk, column, step, 0) >> 16 | (Words)load_value(chunk, column, step, 1))}};
}

INLINE void store_operand(u8* to, Floats values) { store_whole(to, BFLOAT16, values); }
INLINE void dot(Sum* first, Sum* second, Unpacked w, const u8* x) { *first = dot_bfloat16(*first, w.at[0], (Floats)splat_int(LOAD(int, x))); }
#endif
