// The endings that take a decoder's norms, SwiGLU and residuals into its products, for up to 32 rows.
//
// An RMS norm is x = hidden * gains / rms(hidden). A row's rms is known only once all blocks have written it, but it
// factors out of the next product. So the norm is done in two halves:
//     RESIDUAL  adds y to the hidden state in `out`. It also stores hidden * gains in `amplified`, and the sum of the
//               squares of each 16 values in `squares`.
//     NORMED    takes `amplified` as x, and divides its sums by the rms that it gets from `squares`, if given those.
// GATED stores silu(gate) * up.
#pragma once
#include "gemm/sm90/results.cuh"

DEVICE int squares_in_row(int width) { return ceil_div(width, 64) * 4; }

// Runs while the first stage of x is still on its way.
DEVICE void find_norms(const Arguments& args, const Thread& thread) {
    constexpr int ROWS = ceil_div(BLOCK_M, WARPS * TEAMS);
    const int fours = args.squares ? squares_in_row(args.inputs) / 4 : 0;
    float sums[ROWS] = {};
    for (int first = thread.lane; first < fours; first += 64) {
        UNROLLED for (int i = 0; i < 2 * ROWS; ++i) {
            const int m = i / 2 * WARPS * TEAMS + thread.warp, index = first + i % 2 * 32;
            const float4* from = reinterpret_cast<const float4*>(args.squares) + m * fours + index;
            const float4 four = m < args.rows && index < fours ? __ldcg(from) : float4{};
            sums[i / 2] += four.x + four.y + four.z + four.w;
        }
    }
    UNROLLED for (int i = 0; i < ROWS; ++i) {
        const int m = i * WARPS * TEAMS + thread.warp;
        const float mean = __fdividef(sum_across_lanes(sums[i]), args.inputs);
        if (thread.lane == 0 && m < BLOCK_M) rest().norms[m] = args.squares ? rsqrtf(mean + args.epsilon) : 1.0f;
    }
    computing_threads_sync();
}

struct FusedEnding {
    static constexpr int TURNS = ceil_div(ceil_div(CHUNKS, SPLIT), WARPS * TEAMS);
    u16 hidden[TURNS][4], gains[TURNS][2];  // fetched before the sums are computed

    __device__ FusedEnding(const Arguments& args, const Job& job, const Thread& thread) {
        UNROLLED for (int i = 0; i < (RESIDUAL ? 2 * TURNS : 0); ++i) {
            const Chunk chunk(args, job, thread, i / 2 * WARPS * TEAMS + thread.warp);
            gains[i / 2][i % 2] = args.gains && chunk.count > i % 2 * 8 ? args.gains[chunk.column + i % 2 * 8] : 0;
        }
    }

    __device__ void start(const Arguments& args, const Job& job, const Thread& thread) {
        if constexpr (NORMED) find_norms(args, thread);
        UNROLLED for (int i = 0; i < (RESIDUAL ? 4 * TURNS : 0); ++i) {
            const Chunk chunk(args, job, thread, i / 4 * WARPS * TEAMS + thread.warp);
            const int m = chunk.m + i % 2, offset = i / 2 % 2 * 8;
            hidden[i / 4][i % 4] = m < args.rows && chunk.count > offset ? args.out[m * args.stride + chunk.column + offset] : 0;
        }
    }

    template <class Values> __device__ void store(const Arguments& args, const Job& job, const Thread& thread, Values values) const {
        deal_chunks(thread, values);
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
            const Chunk chunk(args, job, thread, turn * WARPS * TEAMS + thread.warp);
            if (chunk.slot >= chunks_owned_by(part_of_k())) break;
            float4 y = chunk.total();
            if constexpr (GATED) {
                const float4 up = chunk.total(1);
                y = {silu(y.x) * up.x, silu(y.y) * up.y, silu(y.z) * up.z, silu(y.w) * up.w};
            }
            if constexpr (RESIDUAL) add_to_hidden(args, chunk, turn, y);
            else chunk.store(args, args.out, y);
        }
    }

    __device__ void add_to_hidden(const Arguments& args, const Chunk& chunk, int turn, float4 y) const {
        float sums[4] = {y.x, y.y, y.z, y.w};
        UNROLLED for (int i = 0; i < 4; ++i) sums[i] = chunk.count > i / 2 * 8 ? sums[i] + widen<FLOAT16>(hidden[turn][i], 0) : 0;
        chunk.store(args, args.out, {sums[0], sums[1], sums[2], sums[3]});
        if (!args.gains) return;
        const float first = widen<FLOAT16>(gains[turn][0], 0), second = widen<FLOAT16>(gains[turn][1], 0);
        chunk.store(args, args.amplified, {sums[0] * first, sums[1] * first, sums[2] * second, sums[3] * second});
        const int index = chunk.column / 16, in_row = squares_in_row(args.stride);
        UNROLLED for (int i = 0; i < 2; ++i) {
            const float square = sum_across_lanes<4>(sums[i] * sums[i] + sums[i + 2] * sums[i + 2]);
            if (chunk.lane < 4 && chunk.m + i < args.rows && index < in_row) args.squares[(chunk.m + i) * in_row + index] = square;
        }
    }
};
