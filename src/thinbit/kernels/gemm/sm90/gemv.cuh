// A warp's GEMV on 16 rows of a tile. It takes about half the instructions of dequantizing them.
//
// No code is scaled before the tensor core. That has 8 columns for rows of x, so each group of a tile gets a column,
// which holds x inside the group and zero elsewhere. The groups' sums then come out apart, and are scaled in float32.
#pragma once
#include "gemm/sm90/dequantize.cuh"
#include "gemm/sm90/ptx.cuh"

// int4 codes are taken as they are, which reads as multiples of the smallest subnormal.
constexpr bool NIBBLES = INTEGER && BITS == 4;
constexpr int SHORTFALL = NIBBLES ? BIAS + FRACTION - 1 : DEFICIT;
// bfloat16 x is multiplied by 2^LIFT, or its products with such values would underflow.
constexpr int LIFT = SHORTFALL > 64 ? 64 : 0;
constexpr int OWN_GROUPS = SCALES == 8 ? 2 : 1;  // of the two columns that a thread holds

DEVICE void lift(uint4& x) {
    constexpr u32 BY = pair_of_power(LIFT);
    if constexpr (LIFT > 0) x = {times(x.x, BY), times(x.y, BY), times(x.z, BY), times(x.w, BY)};
}

// What a row's sum is multiplied by.
DEVICE float gemv_scale(const float* row_scale) { return (GROUP == 0 || E4M3_SCALES ? *row_scale : 1.0f) * power_of_two(SHORTFALL - LIFT); }

// Reads x, which lies lifted in shared memory, for every STRIDE-th tile.
template <int STRIDE> struct GemvInput {
    u32 addresses[4], steps[4];

    // Lane 8j + c gives the address of column c for the j-th 8 of each 32 values.
    __device__ GemvInput(const u8* x, const uint4& zeros, int lane) {
        UNROLLED for (int i = 0; i < 4; ++i) {
            const int eight = 4 * i + lane / 8;
            const bool inside = lane % 8 == eight * SCALES / 16 * (2 / OWN_GROUPS);
            addresses[i] = inside ? shared_address(x + eight * 16) : shared_address(&zeros);
            steps[i] = inside ? STRIDE * 256 : 0;
        }
    }

    __device__ void next(u32 (&x)[4][4]) {
        UNROLLED for (int i = 0; i < 4; ++i) load_fragments(x[i], addresses[i]), addresses[i] += steps[i];
    }
};

struct GemvTile {
    PackedTile packed;
    float2 scales[2];  // of each row, for this thread's columns
    u32 zero_points;

    __device__ void load(const u8* tile, int lane) {
        const int pair = threadIdx.x % 128 / 4, group = min(lane % 4 * OWN_GROUPS, SCALES - 1);
        packed.load(tile);
        UNROLLED for (int row = 0; row < (GROUP ? 2 : 0); ++row) scales[row] = scales_at(tile + CODE_BYTES + ((2 * pair + row) * SCALES + group) * SCALE_BYTES);
        zero_points = ZERO_POINT ? tile[CODE_BYTES + 128 * SCALE_WORDS + pair * SCALES + group] : SYMMETRIC_ZEROS;
    }

    DEVICE float2 scales_at(const u8* from) {
        if constexpr (E4M3_SCALES) {
            const u32 pair = e4m3_to_float16_pair(*reinterpret_cast<const u16*>(from));
            return {to_float<true>(pair, 0), to_float<true>(pair, 1)};
        }
        if constexpr (SCALE_BYTES == 4) return {*reinterpret_cast<const float*>(from), 0};
        return {as_float(E8M0_SCALES ? *from << 23 : *reinterpret_cast<const u16*>(from) << 16), 0};
    }

    __device__ u32 raw(int r) const { return NIBBLES ? packed.words[r / 4] >> r / 2 % 2 * 8 & twice(15 << r % 2 * 4) : unscaled(packed, r, 0); }
};

// Adds to acc[tile][0] and acc[tile][2], for the thread's two rows.
template <int COUNT, int SIZE> DEVICE void accumulate_gemv(const GemvTile (&tiles)[COUNT], const u32 (&x)[4][4], float (&acc)[COUNT][SIZE]) {
    float partial[COUNT][4] = {}, of_x[4] = {};
    UNROLLED for (int step = 0; step < 8; ++step) {
        const u32 low = x[step / 2][step % 2 * 2], high = x[step / 2][step % 2 * 2 + 1];
        UNROLLED for (int tile = 0; tile < COUNT; ++tile) {
            const auto w = [&](int i) { return tiles[tile].raw(4 * step + i); };
            warp_mma<FLOAT16>(partial[tile], w(0), w(1), w(2), w(3), low, high);
        }
        if constexpr (NIBBLES) warp_mma<FLOAT16>(of_x, twice(1), twice(1), twice(1), twice(1), low, high);
    }
    UNROLLED for (int i = 0; i < 2 * COUNT; ++i) {
        const int tile = i / 2, row = i % 2;
        float first = partial[tile][2 * row];
        if constexpr (NIBBLES) {  // the second row's codes were 16 times too large
            const float zero = as_float(mask_or(tiles[tile].zero_points, 15 << 4 * row, 0x4B000000)) - 8388608.0f;
            first = (first - zero * of_x[0]) * (row ? 0.0625f : 1.0f);
        }
        acc[tile][2 * row] += GROUP ? first * tiles[tile].scales[row].x : first;
        if constexpr (OWN_GROUPS == 2) acc[tile][2 * row] += partial[tile][2 * row + 1] * tiles[tile].scales[row].y;
    }
}

// Leaves the rows' sums in the first of every four lanes.
template <int COUNT, int SIZE> DEVICE void sum_groups(float (&acc)[COUNT][SIZE]) {
    UNROLLED for (int i = 0; i < (SCALES > 1 ? 4 * COUNT : 0); ++i) {
        float& sum = acc[i / 4][i / 2 % 2 * 2];
        sum += __shfl_xor_sync(~0u, sum, 1 + i % 2);
    }
}
