// The mainloop for a weight in the tiled layout and 16-bit x. Codes are dequantized in registers, as on Hopper.
//
// A stage is one tile along K. It holds x, every strip's codes, and then every strip's scales and zero points.
// One row takes the GEMV of sm90/gemv.cuh, which needs half the instructions.
#pragma once
#include "gemm/portable/block.cuh"
#include "gemm/sm90/gemv.cuh"

struct Mainloop {
    using Accumulator = float;
    static constexpr int STRIP_CODES = CODE_BYTES / 4, STRIP_SCALES = 32 * SCALE_WORDS;
    static constexpr int STRIP_EXTRAS = ceil_div(STRIP_SCALES + ZERO_POINT * 8 * SCALES, 16) * 16;
    static constexpr int EXTRAS = X_BYTES + BLOCK_STRIPS * STRIP_CODES;
    static_assert(EXTRAS + BLOCK_STRIPS * STRIP_EXTRAS <= STAGE_BYTES);

    const u8* tiles[COPIED_STRIPS];  // the first along K
    u32 quarters[COPIED_STRIPS];
    u32 row_scales[STRIPS][2];

    __device__ Mainloop(const Problem& gemm, const Block& block, const Warp& warp) {
        UNROLLED for (int i = 0; i < COPIED_STRIPS; ++i) {
            const Strip strip = block.strip(gemm, warp.copied_strip(i));
            const u32 row = strip.row(0), down = block.expert * ceil_div(strip.weight.outputs, 64) + row / 64;
            tiles[i] = strip.weight.data + u64(down) * (ceil_div(gemm.inputs, 128) * TILE_BYTES), quarters[i] = row / 16 % 4;
        }
        UNROLLED for (int i = 0; i < 2 * STRIPS; ++i)
            row_scales[i / 2][i % 2] = as_bits(stored_scale(block, block.strip(gemm, warp.first_strip + i / 2), warp.lane / 4 + i % 2 * 8));
    }

    DEVICE float stored_scale(const Block& block, const Strip& strip, int offset) {
        return __ldg(strip.weight.scales + u64(block.expert) * strip.weight.outputs + strip.row(offset));
    }

    DEVICE float row_scale(float stored) { return GEMV ? gemv_scale(&stored) : accumulator_scale(stored); }

    __device__ void copy_weights(const Problem&, const Warp& warp, u8* stage, int k) const {
        UNROLLED for (int i = 0; i < COPIED_STRIPS; ++i) {
            const u32 strip = warp.copied_strip(i), lane = warp.lane;
            const bool own = BLOCK_STRIPS % SLICE_WARPS == 0 || strip < BLOCK_STRIPS;
            const u8* tile = tiles[i] + k * TILE_BYTES;
            u8 *codes = stage + X_BYTES + strip * STRIP_CODES, *extras = stage + EXTRAS + strip * STRIP_EXTRAS;
            UNROLLED for (int vector = 0; vector < WORDS / 4; ++vector)
                copy_if(own, codes + vector * 512 + lane * 16, tile + (quarters[i] * 512 + lane * 16) + vector * 2048);
            if constexpr (GROUP > 0)
                copy_if(own && int(lane) < 2 * SCALE_WORDS, extras + lane * 16, tile + (quarters[i] * STRIP_SCALES + lane * 16) + CODE_BYTES);
            if constexpr (ZERO_POINT)
                copy_if<8>(own && lane < SCALES, extras + STRIP_SCALES + lane * 8, tile + (quarters[i] * SCALES + lane) * 8 + CODE_BYTES + 4 * STRIP_SCALES);
        }
    }

    // Registers are indexed by constants, so each part of a stage has code of its own.
    template <int PART = 0> __device__ void multiply(const Warp& warp, const u8* stage, float (&acc)[STRIPS][EIGHTS][4]) const {
        if constexpr (PART + 1 < PARTS) {
            if (warp.k_rank % PARTS != PART) return multiply<PART + 1>(warp, stage, acc);
        }
        PackedTile packed[STRIPS];
        UNROLLED for (int i = 0; i < STRIPS; ++i) {
            const u32 strip = warp.first_strip + i;
            packed[i].read<32>(stage + X_BYTES + strip * STRIP_CODES, stage + EXTRAS + strip * STRIP_EXTRAS, warp.lane);
        }
        UNROLLED for (int q = PART * 4 / PARTS; q < (PART + 1) * 4 / PARTS; ++q) {
            u32 x[EIGHTS][4];
            UNROLLED for (int j = 0; j < EIGHTS; ++j) warp.load_x(x[j], stage, j, q);
            UNROLLED for (int i = 0; i < 2 * STRIPS; ++i) {
                const int strip = i % STRIPS, half = i / STRIPS;
                u32 w[4];
                dequantize(packed[strip], 2 * q + half, row_scales[strip], w);
                UNROLLED for (int j = 0; j < EIGHTS; ++j) warp_mma<FLOAT16>(acc[strip][j], w[0], w[1], w[2], w[3], x[j][2 * half], x[j][2 * half + 1]);
            }
        }
    }

    // Every column of the MMA reads the one row of x. A factor lifts it in the column of its group, and zeroes it elsewhere.
    __device__ void multiply_row(const Warp& warp, const u8* stage, float (&acc)[STRIPS][EIGHTS][4]) const {
        static_assert(!GEMV || PARTS == 1);
        const int pair = warp.lane / 4, group = min(int(warp.lane % 4) * OWN_GROUPS, SCALES - 1);
        GemvTile strips[STRIPS];
        UNROLLED for (int i = 0; i < STRIPS; ++i) {
            const u8* extras = stage + EXTRAS + (warp.first_strip + i) * STRIP_EXTRAS;
            strips[i].packed.read<32>(stage + X_BYTES + (warp.first_strip + i) * STRIP_CODES, extras, warp.lane);
            UNROLLED for (int row = 0; row < (GROUP ? 2 : 0); ++row)
                strips[i].scales[row] = GemvTile::scales_at(extras + ((2 * pair + row) * SCALES + group) * SCALE_BYTES);
            strips[i].zero_points = ZERO_POINT ? extras[STRIP_SCALES + pair * SCALES + group] : SYMMETRIC_ZEROS;
        }
        u32 x[4][4];
        UNROLLED for (int q = 0; q < 4; ++q) warp.load_x(x[q], stage, 0, q);
        UNROLLED for (int eight = 0; eight < (LIFT > 0 || SCALES > 1 ? 16 : 0); ++eight) {
            const bool inside = SCALES == 1 || pair == eight * SCALES / 16 * (2 / OWN_GROUPS);
            x[eight / 4][eight % 4] = times(x[eight / 4][eight % 4], inside ? pair_of_power(LIFT) : 0);
        }
        accumulate_gemv(strips, x, reinterpret_cast<float(&)[STRIPS][4]>(acc));
    }

    DEVICE void sum_columns(float (&acc)[STRIPS][EIGHTS][4]) { sum_groups(reinterpret_cast<float(&)[STRIPS][4]>(acc)); }
};
