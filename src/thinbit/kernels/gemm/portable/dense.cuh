// The mainloop for operands of one width in the canonical layout: both int8, both fp8, or both 16-bit floats.
//
// A stage holds 128 bytes of each weight row, which is four MMAs. x comes first, then the weight, and then either its
// 2:4 positions or both sides' group scales. FP8 tensor cores keep fewer bits than float32, so after PROMOTE_STEPS MMAs an
// accumulator is promoted; 0 means never.
#pragma once
#include "gemm/portable/block.cuh"

// x has two registers, or with SPARSE four.
template <class Number> DEVICE void dense_mma(Number (&acc)[4], const u32 (&w)[4], const u32* x, u32 positions) {
#define MMA(kind, of_x, rest, ...)                                                                                     \
    asm(MMA_INSTRUCTION " {%0, %1, %2, %3}, {%4, %5, %6, %7}, " of_x ", {%0, %1, %2, %3}" rest                          \
        : kind(acc[0]), kind(acc[1]), kind(acc[2]), kind(acc[3]) : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), __VA_ARGS__)
#define EITHER(kind)                                                                                                   \
    if constexpr (SPARSE) MMA(kind, "{%8, %9, %10, %11}", ", %12, 0;", "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(positions)); \
    else MMA(kind, "{%8, %9}", ";", "r"(x[0]), "r"(x[1]))
    if constexpr (Number(0.5f) == 0) { EITHER("+r"); }
    else { EITHER("+f"); }
#undef EITHER
#undef MMA
}

struct Mainloop {
    using Partial = Choice<INTEGER, int, float>::Type;
    using Accumulator = Choice<PROMOTE_STEPS == 0, Partial, float>::Type;
    static constexpr int POSITIONS = X_BYTES + BLOCK_N * 128, W_SCALES = POSITIONS + SPARSE * BLOCK_N * 32, X_SCALES = W_SCALES + BLOCK_N * 4;
    static_assert(PARTS == 1 && (X_GROUP_SCALES ? X_SCALES + BLOCK_EIGHTS * 32 : W_SCALES) <= STAGE_BYTES);

    // Lane 8r + c copies the c-th 16 bytes of a strip's rows r, r + 4, r + 8 and r + 12.
    const u8* codes[COPIED_STRIPS];
    int rows_left[COPIED_STRIPS];
    const float* group_scales[COPIED_STRIPS];
    const u8* positions[COPIED_STRIPS];  // lane 2r + c copies the c-th 16 bytes of row r

    DEVICE int row_chunks(const Problem& gemm) { return gemm.x_chunks >> SPARSE; }

    __device__ Mainloop(const Problem& gemm, const Block& block, const Warp& warp) {
        UNROLLED for (int i = 0; i < COPIED_STRIPS; ++i) {
            const Strip strip = block.strip(gemm, warp.copied_strip(i));
            codes[i] = strip.weight.data + (u64(strip.row(warp.lane / 8)) * row_chunks(gemm) + warp.lane % 8) * 16;
            positions[i] = strip.weight.positions + u64(strip.row(warp.lane / 2)) * (gemm.inputs / 8) + warp.lane % 2 * 16;
            rows_left[i] = strip.count - int(warp.lane / 8);
            group_scales[i] = strip.weight.scales + strip.row(warp.lane % 16) / W_SCALE_ROWS * ceil_div(gemm.inputs, 128);
        }
    }

    DEVICE float stored_scale(const Block&, const Strip& strip, int offset) {
        return X_ROW_SCALES ? __ldg(strip.weight.scales + strip.row(offset) * strip.weight.scale_stride) : 1.0f;
    }

    DEVICE float row_scale(float stored) { return stored; }

    __device__ void copy_weights(const Problem& gemm, const Warp& warp, u8* stage, int k) const {
        const bool inside = 8 * k + warp.lane % 8 < row_chunks(gemm);
        UNROLLED for (int i = 0; i < COPIED_STRIPS; ++i) {
            const u32 strip = warp.copied_strip(i);
            const bool own = BLOCK_STRIPS % SLICE_WARPS == 0 || strip < BLOCK_STRIPS;
            UNROLLED for (int top = 0; top < 16; top += 4) {
                const u32 row = top + warp.lane / 8;
                u8* to = stage + X_BYTES + (16 * strip + row) * 128 + (warp.lane ^ row) % 8 * 16;
                copy_if(own, to, codes[i] + u32(top * row_chunks(gemm) * 16 + k * 128), inside && top < rows_left[i]);
            }
            if constexpr (SPARSE) copy_if(own, stage + POSITIONS + 512 * strip + 16 * warp.lane, positions[i] + 32 * k, 256 * k + warp.lane % 2 * 128 < gemm.inputs);
            if constexpr (X_GROUP_SCALES) copy_if<4>(own && warp.lane < 16, stage + W_SCALES + 64 * strip + 4 * warp.lane, group_scales[i] + k);
        }
    }

    // They are stored as [group][row], with the rows padded to a multiple of 256.
    DEVICE void copy_x_scales(const Problem& gemm, const Block& block, u8* stage, int k) {
        const u32 m = threadIdx.x % (32 * SLICE_WARPS);
        static_assert(!X_GROUP_SCALES || BLOCK_M <= 32 * SLICE_WARPS);
        const float* from = gemm.x_scales + u64(k) * (ceil_div(gemm.rows, 256) * 256) + block.m + m;
        copy_if<4>(m < 8 * BLOCK_EIGHTS, stage + X_SCALES + 4 * m, from, int(m) < block.rows);
    }

    template <class Accumulators> __device__ void multiply(const Warp& warp, const u8* stage, Accumulators& acc) const {
        constexpr int STEPS = PROMOTE_STEPS ? PROMOTE_STEPS : 4;
        const u32 lane = warp.lane, own_rows = shared_address(stage) + X_BYTES + (16 * warp.first_strip + lane % 16) * 128;
        u32 w[STRIPS][4][4], kept[STRIPS][4] = {};
        float w_scales[STRIPS][2];
        UNROLLED for (int i = 0; i < 4 * STRIPS; ++i) {
            const int strip = i % STRIPS, step = i / STRIPS;
            load_fragments(w[strip][step], own_rows + (2 * step + lane / 16 ^ lane % 8) * 16 + strip * 2048);
            if constexpr (SPARSE) {
                // Of four neighbouring lanes, the odd ones describe the second row, and the last two the step's second half.
                const u32 row = 16 * (warp.first_strip + strip) + lane / 4 + lane % 2 * 8;
                const u32 word = reinterpret_cast<const u32*>(stage + POSITIONS)[8 * row + 2 * step + lane / 2 % 2];
                kept[strip][step] = word ? word : 0x44444444;  // zeros, from outside the matrix, are no valid pattern
            }
        }
        UNROLLED for (int i = 0; i < (X_GROUP_SCALES ? 2 * STRIPS : 0); ++i)
            w_scales[i / 2][i % 2] = reinterpret_cast<const float*>(stage + W_SCALES)[16 * warp.first_strip + 8 * i + lane / 4];
        UNROLLED for (int j = 0; j < EIGHTS; ++j) {
            u32 x[SPARSE ? 4 : 2][4];
            UNROLLED for (int q = 0; q < (SPARSE ? 4 : 2); ++q) warp.load_x(x[q], stage, j, q);
            float2 x_scales = {1.0f, 1.0f};
            if constexpr (X_GROUP_SCALES) x_scales = reinterpret_cast<const float2*>(stage + X_SCALES)[4 * (warp.first_eight + j) + lane % 4];
            UNROLLED for (int first = 0; first < 4; first += STEPS) {
                Partial partial[STRIPS][4] = {};
                UNROLLED for (int i = 0; i < STEPS * STRIPS; ++i) {
                    const int strip = i % STRIPS, step = first + i / STRIPS;
                    const u32* of_step = SPARSE ? x[SPARSE * step] : x[step / 2] + step % 2 * 2;
                    if constexpr (PROMOTE_STEPS == 0) dense_mma(acc[strip][j], w[strip][step], of_step, kept[strip][step]);
                    else dense_mma(partial[strip], w[strip][step], of_step, kept[strip][step]);
                }
                UNROLLED for (int i = 0; i < (PROMOTE_STEPS ? 4 * STRIPS : 0); ++i) {
                    const float scale = X_GROUP_SCALES ? w_scales[i / 4][W_SCALE_ROWS > 1 ? 0 : i / 2 % 2] * (i % 2 ? x_scales.y : x_scales.x) : 1.0f;
                    acc[i / 4][j][i % 4] += float(partial[i / 4][i % 4]) * scale;
                }
            }
        }
    }
};
