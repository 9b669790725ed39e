// What every CPU kernel starts with: vectors of the widest kind that the instruction set has, and typed arrays.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if LANES == 16
#include <immintrin.h>
#define X86(name) _mm512_##name
typedef __m512i Register;
#elif LANES == 8
#include <immintrin.h>
#define X86(name) _mm256_##name
typedef __m256i Register;
#else
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define INFINITE __builtin_inff()
#define SMALLEST_NORMAL 0x1p-126f
// A task is a part of an operation that one thread does. Its result must not depend on which thread that is.
#define TASK(name, Arguments) __attribute__((visibility("default"))) void name(const Arguments* args, int task)

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef u32 Words __attribute__((vector_size(4 * LANES)));
// A narrower value for each lane.
typedef u16 Halves __attribute__((vector_size(2 * LANES)));

#define LOAD(Type, address) ({ Type loaded; memcpy(&loaded, address, sizeof loaded); loaded; })
#define STORE(address, value) ({ const __auto_type stored = value; memcpy(address, &stored, sizeof stored); })

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int cdiv(int a, int b) { return (a + b - 1) / b; }
INLINE int round_up(int a, int b) { return cdiv(a, b) * b; }
INLINE float as_float(u32 bits) { return LOAD(float, &bits); }
INLINE u32 as_bits(float value) { return LOAD(u32, &value); }

INLINE Floats splat(float value) { return value - (Floats){}; }
INLINE Ints splat_int(int value) { return value - (Ints){}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Ints lane_numbers(void) {
    static const int numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return LOAD(Ints, numbers);
}

// Every multiply-add is written out, so that a result has the same bits in every tiling and under every compiler.
// `larger` and `smaller` give NaN if their second argument is NaN.
#ifdef X86
INLINE Floats fmadd(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return X86(min_ps)(a, b); }
INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)X86(max_epi32)((Register)a, (Register)b); }
INLINE Ints round_to_ints(Floats values) { return (Ints)X86(cvtps_epi32)(values); }
INLINE void relax(void) { _mm_pause(); }
#if LANES == 16
INLINE Words widen(Halves values) { return (Words)_mm512_cvtepu16_epi32((__m256i)values); }
INLINE Halves narrow(Words values) { return (Halves)_mm512_cvtepi32_epi16((__m512i)values); }
INLINE Words load_bytes(const u8* from) { return (Words)_mm512_cvtepu8_epi32(LOAD(__m128i, from)); }
INLINE void store_bytes(u8* to, Words values) { STORE(to, _mm512_cvtepi32_epi8((__m512i)values)); }
INLINE Floats from_float16(Halves bits) { return _mm512_cvtph_ps((__m256i)bits); }
INLINE float sum_of(Floats values) { return _mm512_reduce_add_ps(values); }
INLINE float max_of(Floats values) { return _mm512_reduce_max_ps(values); }
INLINE int sum_of_ints(Ints values) { return _mm512_reduce_add_epi32((__m512i)values); }
INLINE int max_of_ints(Ints values) { return _mm512_reduce_max_epi32((__m512i)values); }
#else
INLINE Words widen(Halves values) { return (Words)_mm256_cvtepu16_epi32((__m128i)values); }
INLINE Halves narrow(Words values) {
    const __m256i low = (__m256i)(values & 0xFFFF);
    return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
INLINE Words load_bytes(const u8* from) { return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(LOAD(int64_t, from))); }
INLINE void store_bytes(u8* to, Words values) {
    const __m128i halves = (__m128i)narrow(values & 0xFF);
    STORE(to, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}
INLINE Floats from_float16(Halves bits) { return _mm256_cvtph_ps((__m128i)bits); }
#define ACROSS_LANES(operation, Type, values) ({ \
    __m128 four = (__m128)operation((Type)_mm256_castps256_ps128((__m256)values), (Type)_mm256_extractf128_ps((__m256)values, 1)); \
    four = (__m128)operation((Type)four, (Type)_mm_movehl_ps(four, four)); \
    operation((Type)four, (Type)_mm_movehdup_ps(four)); })
INLINE float sum_of(Floats values) { return ACROSS_LANES(_mm_add_ps, __m128, values)[0]; }
INLINE float max_of(Floats values) { return ACROSS_LANES(_mm_max_ps, __m128, values)[0]; }
INLINE int sum_of_ints(Ints values) { return _mm_cvtsi128_si32(ACROSS_LANES(_mm_add_epi32, __m128i, values)); }
INLINE int max_of_ints(Ints values) { return _mm_cvtsi128_si32(ACROSS_LANES(_mm_max_epi32, __m128i, values)); }
#endif
INLINE Halves to_float16(Floats values) { return (Halves)X86(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT); }
#else
INLINE Floats fmadd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE Ints larger_ints(Ints a, Ints b) { return vmaxq_s32(a, b); }
INLINE Ints round_to_ints(Floats values) { return vcvtnq_s32_f32(values); }
INLINE void relax(void) { __asm__ volatile("isb"); }
INLINE Words widen(Halves values) { return vmovl_u16(values); }
INLINE Halves narrow(Words values) { return vmovn_u32(values); }
INLINE Words load_bytes(const u8* from) { return (Words){from[0], from[1], from[2], from[3]}; }
INLINE void store_bytes(u8* to, Words values) { UNROLLED for (int i = 0; i < LANES; ++i) to[i] = values[i]; }
INLINE Floats from_float16(Halves bits) { return vcvt_f32_f16(vreinterpret_f16_u16(bits)); }
INLINE Halves to_float16(Floats values) { return vreinterpret_u16_f16(vcvt_f16_f32(values)); }
INLINE float sum_of(Floats values) { return vaddvq_f32(values); }
INLINE float max_of(Floats values) { return vmaxvq_f32(values); }
INLINE int sum_of_ints(Ints values) { return vaddvq_s32(values); }
INLINE int max_of_ints(Ints values) { return vmaxvq_s32(values); }
#endif

INLINE Floats clamp(Floats values, float limit) { return smaller(splat(limit), larger(splat(-limit), values)); }

// Magnitudes compare as their bits do, and then NaN is the largest.
INLINE Ints track_amax(Ints amax, Floats values) { return larger_ints(amax, (Ints)values & 0x7FFFFFFF); }
INLINE float amax_of(Ints amax) { return as_float(max_of_ints(amax)); }

// The nearest bfloat16, in the upper half of each lane.
INLINE Words round_to_bfloat16(Floats values) {
    const Words bits = (Words)values;
    return (Words)choose(values == values, (Floats)(bits + 0x7FFF + (bits >> 16 & 1)), splat(__builtin_nanf("")));
}

#if LANES == 16 && defined(__AVX512BF16__)
#define HAS_BFLOAT16 1
// Adds the products of two pairs of bfloat16 in each lane.
INLINE Floats dot_bfloat16(Floats sum, Floats a, Floats b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else
#define HAS_BFLOAT16 0
#endif

// Within 3e-7 of e^x. It is 0 below -87, and stays finite above.
INLINE Floats exp_of(Floats x) {
    const Floats inside = smaller(splat(88), larger(splat(-88), x));
    const Ints exponent = round_to_ints(inside * 1.44269504f);
    const Floats n = to_floats(exponent), r = fmadd(n, splat(2.12194440e-4f), fmadd(n, splat(-0.693359375f), inside));
    Floats series = splat(1 / 720.0f);
    const float terms[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 6; ++i) series = fmadd(series, r, splat(terms[i]));
    return (Floats)((Ints)(series * (Floats)(((Words)exponent + 127) << 23)) & ~(x < -87));
}
INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp_of(-x)); }
INLINE Floats tanh_of(Floats x) {
    const Floats square = x * x, series = x * fmadd(square, fmadd(square, splat(2 / 15.0f), splat(-1 / 3.0f)), splat(1));
    return choose(square < 0.01f, series, 2 * sigmoid(2 * x) - 1);
}
INLINE Floats soft_cap(Floats x, float cap) { return tanh_of(x * (1 / cap)) * cap; }

// E4M3, with its bits moved to float16's places, reads as 2^-8 times its value.
INLINE Floats from_e4m3(Words codes) { return from_float16(narrow((codes & 0x80) << 8 | (codes & 0x7F) << 7)) * 256; }

// Rounds to a float type with so many mantissa bits, whose smallest normal value is `normal`, and that holds the values.
INLINE Floats round_to_grid(Floats values, int mantissa_bits, float normal) {
    // The last mantissa bit of `values + magic` is worth one step of that type, so the addition itself rounds.
    const Floats magic = larger(splat(normal), (Floats)((Words)values & 0x7F800000)) * (1.5f * (1 << (23 - mantissa_bits)));
    return values + magic - magic;
}

enum { FLOAT32, BFLOAT16, FLOAT16, E4M3 };

// A matrix whose rows are contiguous. Offsets count values.
typedef struct Array Array;
struct Array {
    u8* data;
    u64 stride;
    int type;
};

INLINE int size_of(int type) { return type == FLOAT32 ? 4 : type == E4M3 ? 1 : 2; }
INLINE Array offset_by(Array array, size_t offset) { return (Array){array.data + offset * size_of(array.type), array.stride, array.type}; }
INLINE Array row_of(Array array, size_t row) { return offset_by(array, row * array.stride); }
INLINE Array floats_at(void* data) { return (Array){data, 0, FLOAT32}; }

INLINE Floats load_whole(const u8* from, int type) {
    if (type == FLOAT32) return LOAD(Floats, from);
    if (type == E4M3) return from_e4m3(load_bytes(from));
    return type == BFLOAT16 ? (Floats)(widen(LOAD(Halves, from)) << 16) : from_float16(LOAD(Halves, from));
}

// float16 saturates, as `narrow` in gemm/kernel.py does. E4M3 takes only values within its range.
INLINE void store_whole(u8* to, int type, Floats values) {
    if (type == FLOAT32) STORE(to, values);
    else if (type == BFLOAT16) STORE(to, narrow(round_to_bfloat16(values) >> 16));
    else if (type == FLOAT16) STORE(to, to_float16(clamp(values, 65504)));
    else {
        const Words bits = widen(to_float16(round_to_grid(values, 3, 0x1p-6f) * 0x1p-8f));
        store_bytes(to, (bits >> 8 & 0x80) | (bits >> 7 & 0x7F));
    }
}

static __attribute__((noinline, unused)) Floats load_part(const u8* from, int type, int count) {
    u8 padded[sizeof(Floats)] = {};
    if (count > 0) memcpy(padded, from, count * size_of(type));
    return load_whole(padded, type);
}

static __attribute__((noinline, unused)) void store_part(u8* to, int type, int count, Floats values) {
    u8 padded[sizeof(Floats)];
    store_whole(padded, type, values);
    if (count > 0) memcpy(to, padded, count * size_of(type));
}

// The vector at `index` of a row that ends at `end`. Past that, it reads zeros, and writes nothing.
INLINE Floats load(Array row, int index, int end) {
    const u8* from = offset_by(row, index).data;
    return __builtin_expect(index + LANES <= end, 1) ? load_whole(from, row.type) : load_part(from, row.type, end - index);
}

INLINE void store(Array row, int index, int end, Floats values) {
    u8* to = offset_by(row, index).data;
    if (__builtin_expect(index + LANES <= end, 1)) store_whole(to, row.type, values);
    else store_part(to, row.type, end - index, values);
}

INLINE float value_at(Array row, size_t index) {
    const u8* from = offset_by(row, index).data;
    if (row.type == FLOAT32) return LOAD(float, from);
    return row.type == BFLOAT16 ? as_float((u32)LOAD(u16, from) << 16) : from_float16((Halves){LOAD(u16, from)})[0];
}

#define FOR_VECTORS(index, end) for (int index = 0; index < (end); index += LANES)

// x / rms(x) * (offset + weight).
typedef struct Norm Norm;
struct Norm {
    Array weight;
    float epsilon, offset;
};

INLINE float sum_of_squares(Array row, int size) {
    Floats squares = {};
    FOR_VECTORS(i, size) {
        const Floats values = load(row, i, size);
        squares = fmadd(values, values, squares);
    }
    return sum_of(squares);
}

INLINE float inverse_rms(Array row, int size, float epsilon) { return 1 / __builtin_sqrtf(sum_of_squares(row, size) / size + epsilon); }
INLINE Floats norm_weight(const Norm* norm, int index, int end) { return load(norm->weight, index, end) + norm->offset; }
