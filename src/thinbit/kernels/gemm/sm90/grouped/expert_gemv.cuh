// What gate_up.cu and down.cu share: a warp's GEMV of 16 rows of one expert, in the tiled layout.
//
// A block has STREAMS such sets of rows, and SPLITS warps for each, which take the tiles along K in turn. A warp copies
// its quarter of a tile to shared memory, with STAGES of them in flight, and waits for no other warp.
#pragma once
#include "gemm/sm90/gemv.cuh"
#include "gemm/sm90/grouped/routing.cuh"
#include "gemm/sm90/operands.cuh"

struct Stack {
    const u8* tiles;
    const float* row_scales;
    const u16* bias;  // may be null
};

constexpr int WARPS = STREAMS * SPLITS, ACROSS = ceil_div(INPUTS, 128);

struct Shared {
    alignas(16) u8 tiles[STAGES][ceil_div(WARPS, 4)][TILE_BYTES];
    uint4 x[X_ROWS * ACROSS * 16], zeros;
    float partials[WARPS][16];
    Route routes[TOP_K];
    float inverse_rms;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

// Copies X_ROWS rows of x to shared memory, lifted, and each padded with zeros to whole tiles.
template <int COPIERS> DEVICE void copy_x(const uint4* x, int thread) {
    constexpr int EIGHTS = X_ROWS * ACROSS * 16, DEPTH = EIGHTS < 4 * COPIERS ? ceil_div(EIGHTS, COPIERS) : 4;
    if (thread == 0) shared().zeros = {};
    _Pragma("unroll 1") for (int first = thread; first < EIGHTS; first += DEPTH * COPIERS) {
        uint4 own[DEPTH];
        UNROLLED for (int turn = 0; turn < DEPTH; ++turn) {
            const int i = first + turn * COPIERS, eight = i % (ACROSS * 16);
            own[turn] = i < EIGHTS && eight < INPUTS / 8 ? __ldcg(x + i / (ACROSS * 16) * (INPUTS / 8) + eight) : uint4{};
        }
        UNROLLED for (int turn = 0; turn < DEPTH; ++turn) {
            lift(own[turn]);
            if (first + turn * COPIERS < EIGHTS) shared().x[first + turn * COPIERS] = own[turn];
        }
    }
}

struct WarpGemv {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, split = warp % SPLITS;
    const u8* tiles;
    int quarter;
    float row_scales[2];

    // It starts the first copies.
    __device__ WarpGemv(const Stack& stack, int expert, int first_row) : quarter(first_row / 16 % 4) {
        tiles = stack.tiles + (u64(expert) * ceil_div(OUTPUTS, 64) + first_row / 64) * (ACROSS * TILE_BYTES);
        UNROLLED for (int stage = 0; stage < STAGES; ++stage) fetch(split + stage * SPLITS, stage);
        UNROLLED for (int half = 0; half < 2; ++half)
            row_scales[half] = gemv_scale(stack.row_scales + u64(expert) * OUTPUTS + min(first_row + lane / 4 + 8 * half, OUTPUTS - 1));
    }

    // A section of tile k, in which a warp has PIECES. Four warps share a tile's room, each in the quarter of its number.
    template <class Piece, int PIECES> __device__ void copy(int k, int stage, int start) const {
        Piece* to = reinterpret_cast<Piece*>(shared().tiles[stage][warp / 4] + start) + warp % 4 * PIECES + lane;
        if (k < ACROSS && lane < PIECES) cp_async<true>(to, reinterpret_cast<const Piece*>(tiles + k * TILE_BYTES + start) + quarter * PIECES + lane);
    }

    __device__ void fetch(int k, int stage) const {
        UNROLLED for (int i = 0; i < WORDS / 4; ++i) copy<uint4, 32>(k, stage, i * 2048);
        if constexpr (GROUP > 0) copy<uint4, 2 * SCALE_WORDS>(k, stage, CODE_BYTES);
        if constexpr (ZERO_POINT) copy<uint2, SCALES>(k, stage, CODE_BYTES + 128 * SCALE_WORDS);
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    // Leaves its sums in `partials`, times `factor`.
    __device__ void multiply(int x_row, float factor) const {
        GemvInput<SPLITS> input(reinterpret_cast<const u8*>(shared().x + (x_row * ACROSS + split) * 16), shared().zeros, lane);
        float acc[1][4] = {};
        _Pragma("unroll 1") for (int k = split, stage = 0; k < ACROSS; k += SPLITS, stage = stage + 1 == STAGES ? 0 : stage + 1) {
            asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
            __syncwarp();
            GemvTile tile[1];
            tile[0].load(shared().tiles[stage][warp / 4], lane);
            __syncwarp();
            if constexpr (STAGES * SPLITS < ACROSS) fetch(k + STAGES * SPLITS, stage);
            else asm volatile("cp.async.commit_group;" ::: "memory");
            u32 x[4][4];
            input.next(x);
            accumulate_gemv(tile, x, acc);
        }
        sum_groups(acc);
        UNROLLED for (int half = 0; half < 2; ++half)
            if (lane % 4 == 0) shared().partials[warp][lane / 4 + 8 * half] = acc[0][2 * half] * row_scales[half] * factor;
    }
};
