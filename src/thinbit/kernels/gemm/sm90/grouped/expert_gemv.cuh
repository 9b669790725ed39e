// What gate_up.cu and down.cu share: a warp's GEMV of 16 rows of one expert, in the tiled layout.
//
// A block has STREAMS such sets of rows, and SPLITS warps for each, which take the tiles along K in turn. A warp copies
// its quarter of a tile to shared memory, with STAGES of them in flight, and waits for no other warp.
#pragma once
#include "gemm/sm90/dequantize.cuh"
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
    uint4 x[X_ROWS][ACROSS * 16];
    float partials[WARPS][16];
    Route routes[TOP_K];
    float inverse_rms;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

// Starts the copy of X_ROWS rows, each padded with zeros to whole tiles.
DEVICE void fetch_x(const uint4* x) {
    for (int i = threadIdx.x; i < X_ROWS * ACROSS * 16; i += THREADS) {
        const int row = i / (ACROSS * 16), eight = i % (ACROSS * 16);
        cp_async(&shared().x[row][eight], x + row * (INPUTS / 8) + min(eight, INPUTS / 8 - 1), eight < INPUTS / 8);
    }
}

struct WarpGemv {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, split = warp % SPLITS;
    const u8* tiles;
    int quarter;
    u32 row_scales[2];

    // It starts the first copies.
    __device__ WarpGemv(const Stack& stack, int expert, int first_row) : quarter(first_row / 16 % 4) {
        tiles = stack.tiles + (u64(expert) * ceil_div(OUTPUTS, 64) + first_row / 64) * (ACROSS * TILE_BYTES);
        UNROLLED for (int stage = 0; stage < STAGES; ++stage) fetch(split + stage * SPLITS, stage);
        UNROLLED for (int half = 0; half < 2; ++half)
            row_scales[half] = as_bits(stack.row_scales[u64(expert) * OUTPUTS + min(first_row + lane / 4 + 8 * half, OUTPUTS - 1)]);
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

    // Leaves its sums in `partials`, times `factor`. Every column of the MMA holds the same row of x.
    __device__ void multiply(const uint4* x, float factor) const {
        float acc[2][4] = {};
        _Pragma("unroll 1") for (int k = split, stage = 0; k < ACROSS; k += SPLITS, stage = stage + 1 == STAGES ? 0 : stage + 1) {
            asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
            __syncwarp();
            PackedTile packed;
            packed.load(shared().tiles[stage][warp / 4]);
            fetch(k + STAGES * SPLITS, stage);
            u32 fragments[4];
            UNROLLED for (int step = 0; step < 8; ++step) {
                if (step % 2 == 0) load_fragments(fragments, shared_address(x + 16 * k + 2 * step + lane / 8));
                u32 w[4];
                dequantize(packed, step, row_scales, w);
                warp_mma<FLOAT16>(acc[step % 2], w[0], w[1], w[2], w[3], fragments[step % 2 * 2], fragments[step % 2 * 2 + 1]);
            }
        }
        UNROLLED for (int half = 0; half < 2; ++half) {
            const float sum = (acc[0][2 * half] + acc[1][2 * half]) * accumulator_scale(as_float(row_scales[half]));
            if (lane % 4 == 0) shared().partials[warp][lane / 4 + 8 * half] = sum * factor;
        }
    }
};
