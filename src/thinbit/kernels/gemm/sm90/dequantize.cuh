// From a tile's codes to pairs of bfloat16 or float16 values, without a conversion instruction.
//
// A small float's bits are put where the wide type has its own. That reads as the value times 2^-DEFICIT, subnormals
// included, and one multiplication both makes that up and applies the group's scale. For the multiplier to stay in
// range it is taken relative to the row's scale, a power of two that no group's exceeds:
//     multiplier = group scale / row scale * 2^GAIN,    y = accumulator * row scale * 2^(DEFICIT - GAIN)
#pragma once
#include "gemm/sm90/layout.cuh"

constexpr bool INTEGER = EXPONENT_BITS == 0;
constexpr bool E8M0_SCALES = GROUP == 32 && SCALE_BYTES == 1, E4M3_SCALES = GROUP == 16;
constexpr bool SCALES_AS_STORED = SCALE_BYTES == 2 && !FLOAT16;
constexpr int BIAS = FLOAT16 ? 15 : 127, FRACTION = FLOAT16 ? 10 : 7;
constexpr int DEFICIT = INTEGER ? 0 : BIAS - ((1 << EXPONENT_BITS) / 2 - 1);
constexpr int PLACE = FRACTION - (BITS - 1 - EXPONENT_BITS);  // of a small float's lowest bit
constexpr int GAIN = GROUP == 0       ? (FLOAT16 ? 0 : DEFICIT)
                     : E4M3_SCALES    ? BIAS - 9 + FLOAT16
                     : INTEGER        ? (FLOAT16 ? 8 : 0)
                     : FLOAT16 && EXPONENT_BITS == 5 ? 0 : BIAS;

DEVICE constexpr u32 twice(u32 half) { return half * 0x10001; }
DEVICE constexpr u32 pair_of_power(int exponent) { return twice((BIAS + exponent) << FRACTION); }
constexpr u32 INTEGER_BASE = pair_of_power(FRACTION);  // the value next to which one step of the mantissa is 1

// Before Hopper, bfloat16 has only the fused multiply-add.
DEVICE u32 bfloat16_fma(u32 a, u32 b, u32 c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

DEVICE u32 times(u32 a, u32 b) {
    if constexpr (FLOAT16) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else if constexpr (__CUDA_ARCH__ < 900) a = bfloat16_fma(a, b, twice(0x8000));
    else asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 minus(u32 a, u32 b) {
    if constexpr (FLOAT16) asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else if constexpr (__CUDA_ARCH__ < 900) a = bfloat16_fma(b, twice(0xBF80), a);
    else asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// Written so that the assembler folds it into the multiplication that uses it.
DEVICE u32 spread(u32 pair, int half) {
    if (half) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
    else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
    return pair;
}

// Register r holds two neighbouring columns of row r % 2. Four registers make one step of 16 columns.
DEVICE u32 unscaled(const PackedTile& packed, int r, u32 zero) {
    constexpr u32 MASK = twice(0x8000 | ((1 << (BITS - 1)) - 1) << (INTEGER ? 0 : PLACE));
    if constexpr (BITS == 4) {
        const u32 word = packed.words[r / 4];
        if constexpr (INTEGER) return minus(mask_or(word >> r % 4 * 4, twice(15), INTEGER_BASE), zero);
        // The sign is the nibble's lowest bit. One multiplication makes two copies: one for it, one for the rest.
        const int at = r % 2 * 4;
        return (word >> r / 2 % 2 * 8 & twice(15 << at)) * ((1 << (PLACE - 1 - at)) + (1 << (15 - at))) & MASK;
    } else if constexpr (INTEGER) {
        const u32 word = packed.words[r / 2] >> r % 2 * 8;
        // (base + the low 7 bits) - (base + 128 if negative), both of which bfloat16 holds.
        return minus(mask_or(word, twice(0x7F), INTEGER_BASE), mask_or(word, twice(0x80), INTEGER_BASE));
    } else {
        u32 word = packed.words[BITS == 8 ? r / 2 : 0];
        if constexpr (BITS == 6) {
            const u32* three = packed.words + r / 8 * 3;
            word = r / 2 % 4 < 3 ? three[r / 2 % 4]
                                 : select_bits(0xC0C0C0C0, three[0] << 6, select_bits(0x30303030, three[1] << 4, three[2] << 2));
        }
        return permute(word, 0, r % 2 ? 0xB391 : 0xA280) << (PLACE - (8 - BITS)) & MASK;
    }
}

// `row_scales` are the bits of the two rows' scales.
DEVICE u32 multiplier(const PackedTile& packed, int row, int group, const u32 (&row_scales)[2]) {
    const int index = row * SCALES + group;
    const u32 word = packed.scales.at[index * SCALE_BYTES / 4];
    if constexpr (SCALES_AS_STORED) {
        return spread(word, index % 2);
    } else if constexpr (E4M3_SCALES) {
        const u32 raw = permute(word, 0, index / 2 % 2 ? 0x4342 : 0x4140) << (FRACTION - 3);
        return spread(times(times(raw, pair_of_power(BIAS - 7)), pair_of_power(GAIN)), index % 2);
    } else if constexpr (E8M0_SCALES) {
        // Exponents of 2^127 * group scale / row scale, four at once. None passes 254, so none carries.
        const u32 exponents = word + (254 - (row_scales[row] >> 23)) * 0x01010101;
        if constexpr (!FLOAT16) return spread(permute(exponents, 0, group / 2 ? 0x4342 : 0x4140) << 7, group % 2);
        const float value = as_float(permute(exponents, 0, 0x4440 + group) << 23) * as_float(GAIN ? GAIN << 23 : 1 << 22);
        return to_halves<FLOAT16>(value, value);
    } else {
        const float scale = SCALE_BYTES == 4 ? as_float(word) : to_float<false>(word, index % 2);
        const float value = scale * as_float((254 << 23) - row_scales[row]) * power_of_two(GAIN);
        return to_halves<FLOAT16>(value, value);
    }
}

DEVICE void dequantize(const PackedTile& packed, int step, const u32 (&row_scales)[2], u32 (&values)[4]) {
    const int group = step * SCALES / 8;
    UNROLLED for (int i = 0; i < 4; ++i) {
        values[i] = unscaled(packed, 4 * step + i, twice(packed.zero(i % 2, group)) + INTEGER_BASE);
        if constexpr (GROUP > 0) values[i] = times(values[i], multiplier(packed, i % 2, group, row_scales));
        else if constexpr (GAIN > 0) values[i] = times(values[i], pair_of_power(GAIN));
    }
}

DEVICE float accumulator_scale(float row_scale) { return SCALES_AS_STORED ? 1.0f : row_scale * power_of_two(DEFICIT - GAIN); }
