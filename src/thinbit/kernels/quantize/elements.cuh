// Quantizing and dequantizing vectors of eight consecutive values. The bits are those of formats/elements.py.
#pragma once

constexpr bool INTEGER = EXPONENT_BITS == 0;
constexpr int MANTISSA_BITS = BITS - 1 - EXPONENT_BITS, BIAS = (1 << EXPONENT_BITS) / 2 - 1;
constexpr float SMALLEST_SCALE = 1.17549435e-38f;

using Eight = Vector<u32, FLOAT32 ? 8 : 4>;

DEVICE float value_at(const Eight& eight, int i) {
    return FLOAT32 ? as_float(eight.at[FLOAT32 ? i : 0]) : to_float<FLOAT16>(eight.at[i / 2], i % 2);
}

// Unlike fmaxf, it keeps a NaN.
DEVICE float larger(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE float amax_of(const Eight& eight) {
    if constexpr (FLOAT32 || __CUDA_ARCH__ < 860) {
        float amax = 0;
        UNROLLED for (int i = 0; i < 8; ++i) amax = larger(amax, fabsf(value_at(eight, i)));
        return amax;
    } else {
        u32 pair = eight.at[0];
        UNROLLED for (int i = 1; i < 4; ++i) {
            if constexpr (FLOAT16) asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(eight.at[i]));
            else asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(eight.at[i]));
        }
        return larger(fabsf(to_float<FLOAT16>(pair, 0)), fabsf(to_float<FLOAT16>(pair, 1)));
    }
}

template <int LANES> DEVICE float amax_across(float amax) {
    UNROLLED for (int step = 1; step < LANES; step *= 2) amax = larger(amax, __shfl_xor_sync(~0u, amax, step));
    return amax;
}

// Correctly rounded quotients. Multiplying by the reciprocal needs one Newton step, unless that underflows.
DEVICE void divide(const Eight& eight, float divisor, float (&quotients)[8]) {
    if (divisor > 1e-18f && divisor < 1e18f) {
        const float reciprocal = __frcp_rn(divisor);
        UNROLLED for (int i = 0; i < 8; ++i) {
            const float rough = __fmul_rn(value_at(eight, i), reciprocal);
            quotients[i] = fmaf(-fmaf(rough, divisor, -value_at(eight, i)), reciprocal, rough);
        }
    } else {
        UNROLLED for (int i = 0; i < 8; ++i) quotients[i] = __fdiv_rn(value_at(eight, i), divisor);
    }
}

// The exponent and mantissa of a small float, in the top bits. It rounds to nearest even, and saturates.
template <int EXPONENT, int MANTISSA> DEVICE u32 rounded_fields(float value, float largest) {
    // Adding and removing a multiple of the value's binade rounds it to the element's step there.
    constexpr int OWN_BIAS = (1 << EXPONENT) / 2 - 1;
    const float magnitude = fminf(fabsf(value), largest), magic = 1 << (23 - MANTISSA);
    const float binade = fmaxf(as_float(as_bits(magnitude) & 0x7F800000), power_of_two(1 - OWN_BIAS));
    const float rounded = fmaf(binade, -magic, fmaf(binade, magic, magnitude));
    return as_bits(rounded * power_of_two(OWN_BIAS - 127)) << (9 - EXPONENT);
}

template <int EXPONENT> DEVICE u32 to_fp8(float value) {
    return as_bits(value) >> 31 << 7 | rounded_fields<EXPONENT, 7 - EXPONENT>(value, EXPONENT == 5 ? 57344.0f : 448.0f) >> 25;
}

// The conversion instructions came with compute capability 8.9.
template <int EXPONENT> DEVICE u32 to_fp8_pair(float low, float high) {
    u16 pair;
    if constexpr (__CUDA_ARCH__ < 890) pair = to_fp8<EXPONENT>(low) | to_fp8<EXPONENT>(high) << 8;
    else if constexpr (EXPONENT == 5) asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

template <int EXPONENT> DEVICE float from_fp8_pair(u16 pair, int half) {
    u32 halves;
    if constexpr (EXPONENT == 4) halves = e4m3_to_float16_pair(pair);
    else if constexpr (__CUDA_ARCH__ < 890) halves = permute(pair, 0, 0x1404);
    else asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
    return to_float<true>(halves, half);
}

// Rounds to nearest even and saturates. The first code takes the lowest bits.
DEVICE u64 to_codes(const float (&values)[8]) {
    u32 fours[2] = {};
    UNROLLED for (int half = 0; half < 2; ++half) {
        const float* four = values + 4 * half;
        u32& codes = fours[half];
        if constexpr (INTEGER) {
            // Next to 1.5 * 2^23 a float has no fraction, so the addition rounds and leaves the integer in the low bits.
            // No clamp: the scale is the amax over 127.
            u32 bits[4];
            UNROLLED for (int i = 0; i < 4; ++i) bits[i] = as_bits(__fadd_rn(four[i], 12582912.0f));
            codes = permute(permute(bits[0], bits[1], 0x40), permute(bits[2], bits[3], 0x40), 0x5410);
        } else if constexpr (BITS == 8) {
            codes = to_fp8_pair<EXPONENT_BITS>(four[0], four[1]) | to_fp8_pair<EXPONENT_BITS>(four[2], four[3]) << 16;
        } else {
            UNROLLED for (int i = 3; i >= 0; --i) {
                const u32 fields = rounded_fields<EXPONENT_BITS, MANTISSA_BITS>(four[i], LARGEST);
                codes = __funnelshift_l(fields, __funnelshift_l(as_bits(four[i]), codes, 1), BITS - 1);
            }
        }
    }
    return fours[0] | u64(fours[1]) << 4 * BITS;
}

// Two neighbouring lanes' 16 codes of 8 bits, in the order 0, 8, 1, 9, ... 7, 15.
DEVICE u64 interleaved(u64 codes) {
    const bool odd = threadIdx.x % 2;
    const u32 other = __shfl_xor_sync(~0u, u32(odd ? codes : codes >> 32), 1);
    const u32 low = odd ? other : u32(codes), high = odd ? u32(codes >> 32) : other;
    return permute(low, high, 0x5140) | u64(permute(low, high, 0x7362)) << 32;
}

DEVICE float from_codes(u64 codes, int i) {
    const u32 four = codes >> i / 4 * 4 * BITS;
    const int top = four << (32 - BITS - i % 4 * BITS);
    if constexpr (INTEGER) return as_float((top >> 24) + 0x4B400000) - 12582912.0f;
    else if constexpr (BITS == 8) return from_fp8_pair<EXPONENT_BITS>(four >> i / 2 % 2 * 16, i % 2);
    constexpr u32 MASK = 0x80000000 | ((1 << (BITS - 1)) - 1) << (23 - MANTISSA_BITS);
    return as_float(top >> (8 - EXPONENT_BITS) & MASK) * power_of_two(127 - BIAS);
}

DEVICE float from_e8m0(u32 code) { return as_float(code == 255 ? 0x7FC00000 : max(code << 23, 1u << 22)); }
