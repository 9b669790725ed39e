// y = x @ dequantize(w).T for a few rows of bfloat16 or float16 x, and a weight that fits in the GPU's registers. The
// weight may be a float too. Bound by the latency from the end of the kernel before it.
//
// So all that does not depend on x happens while that kernel still runs: each warp loads 16 weight rows by K_TILES x
// 128 columns, and dequantizes them. What remains is one load of x, the MMAs, and one reduction in shared memory, in a
// fixed order. A block computes 16 columns of y, and has one more warp for the epilogue of each 8 rows.
#include "gemm/sm90/fragment.cuh"
#include "gemm/sm90/dequantize.cuh"

struct Arguments {
    Operands gemm;
    Epilogue epilogue;
    u8* workspace;  // unused: the launcher is gemm.cuh's
};

constexpr int FRAGMENTS = ceil_div(ROWS, 8), WARPS = THREADS / 32 - FRAGMENTS;
__shared__ float4 partials[FRAGMENTS][TERMS][WARPS][32];

// Of every 32 columns, lane 4g + t holds the eight from 8t on, in weight rows g and g + 8. It reads the same eight
// of x in one load. The order of K in an MMA does not matter, so long as both operands share it.
using Registers = u32[2][4][4];

DEVICE WeightTile own_tile(const Operands& gemm, int term) { return weight_tile(gemm, (blockIdx.x / 4 * TERMS + term) * 64); }
DEVICE int own_row(int half) { return blockIdx.x % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
DEVICE int own_eight(int k, int i) { return k * 16 + i * 4 + threadIdx.x % 4; }

DEVICE void load_floats(Registers& w, const Operands& gemm, const WeightTile& tile, int k) {
    const int eights = gemm.inputs / 8;
    UNROLLED for (int i = 0; i < 8; ++i) {
        const uint4* row = reinterpret_cast<const uint4*>(tile.weight.data) + u64(tile.row(own_row(i / 4))) * eights;
        const uint4 eight = own_eight(k, i % 4) < eights ? __ldcs(row + own_eight(k, i % 4)) : uint4{};
        u32(&to)[4] = w[i / 4][i % 4];
        to[0] = eight.x, to[1] = eight.y, to[2] = eight.z, to[3] = eight.w;
    }
}

DEVICE void load_weights(Registers (&w)[K_TILES][TERMS], const Operands& gemm, int warp) {
    PackedTile packed[K_TILES][TERMS];
    u32 row_scales[TERMS][2];
    const int across = ceil_div(gemm.inputs, 128);
    UNROLLED for (int i = 0; i < K_TILES * TERMS; ++i) {
        const WeightTile tile = own_tile(gemm, i % TERMS);
        const int k = i / TERMS * WARPS + warp;
        if constexpr (FLOAT_WEIGHTS) {
            load_floats(w[i / TERMS][i % TERMS], gemm, tile, k);
        } else {
            const u8* from = tile.weight.data + (u64(tile.first / 64) * across + min(k, across - 1)) * TILE_BYTES;
            packed[i / TERMS][i % TERMS].load<true>(from, blockIdx.x % 4 * 32 + threadIdx.x % 32);
            UNROLLED for (int half = 0; half < 2; ++half) row_scales[i % TERMS][half] = as_bits(tile.weight.scales[tile.row(own_row(half))]);
        }
    }
    UNROLLED for (int i = 0; i < K_TILES * TERMS; ++i) {
        Registers& to = w[i / TERMS][i % TERMS];
        UNROLLED for (int step = 0; step < (FLOAT_WEIGHTS ? 0 : 8); ++step) {
            u32 values[4];
            dequantize(packed[i / TERMS][i % TERMS], step, row_scales[i % TERMS], values);
            UNROLLED for (int j = 0; j < 4; ++j) to[j % 2][step / 2][step % 2 * 2 + j / 2] = values[j];
        }
        UNROLLED for (int j = 0; j < (FLOAT_WEIGHTS ? 0 : 8); ++j) transpose_in_quad(to[j / 4][j % 4], threadIdx.x);
    }
}

// ptxas would wait first and dequantize afterwards. It does not move a store past the wait, so one depends on them all.
DEVICE void finish_weights(const Registers (&w)[K_TILES][TERMS], int warp) {
    u32 all = 0;
    UNROLLED for (int i = 0; i < K_TILES * TERMS * 32; ++i) all ^= w[i / 32 / TERMS][i / 32 % TERMS][i / 16 % 2][i / 4 % 4][i % 4];
    if constexpr (!FLOAT_WEIGHTS) *reinterpret_cast<volatile u32*>(&partials[0][0][warp][threadIdx.x % 32]) = all;
}

DEVICE void multiply(const Operands& gemm, int warp) {
    Registers w[K_TILES][TERMS];
    load_weights(w, gemm, warp);
    finish_weights(w, warp);
    const int lane = threadIdx.x % 32, eights = gemm.inputs / 8, own_eights = eights - own_eight(warp, 0);
    const uint4* own_x = gemm.x + lane / 4 * eights + own_eight(warp, 0);
    wait_for_earlier_kernels();
    UNROLLED for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
        const int limit = 8 * fragment + lane / 4 < gemm.rows ? own_eights : 0;
        uint4 x[K_TILES * 4];
        UNROLLED for (int i = 0; i < K_TILES * 4; ++i) {
            const int offset = i / 4 * WARPS * 16 + i % 4 * 4;
            x[i] = offset < limit ? __ldcg(own_x + 8 * fragment * eights + offset) : uint4{};
        }
        float acc[2][4] = {};  // one for each term, or two halves of a single term: two chains of MMAs overlap
        UNROLLED for (int i = 0; i < K_TILES * 4 * TERMS; ++i) {
            const int term = i % TERMS, j = i / TERMS;
            const u32(&upper)[4] = w[j / 4][term][0][j % 4], (&lower)[4] = w[j / 4][term][1][j % 4];
            warp_mma<FLOAT16>(acc[term], upper[0], lower[0], upper[1], lower[1], x[j].x, x[j].y);
            warp_mma<FLOAT16>(acc[PAIRED ? term : 1], upper[2], lower[2], upper[3], lower[3], x[j].z, x[j].w);
        }
        UNROLLED for (int term = 0; term < TERMS; ++term) {
            const auto sum = [&](int i) { return PAIRED ? acc[term][i] : acc[0][i] + acc[1][i]; };
            partials[fragment][term][warp][lane] = {sum(0), sum(1), sum(2), sum(3)};
        }
    }
    asm volatile("bar.arrive 1, %0;" ::"n"(THREADS) : "memory");
}

// Of rows m and m + 1.
DEVICE float2 inverse_rms(const Operands& gemm, int m) {
    constexpr int LOADS = ceil_div(2 * K_TILES * WARPS, 8);
    const int fours = gemm.x_squares ? squares_in_row(gemm.inputs) / 4 : 0;
    float4 loaded[2][LOADS];
    UNROLLED for (int i = 0; i < 2 * LOADS; ++i) {
        const int row = m + i / LOADS, index = i % LOADS * 8 + threadIdx.x % 32 / 4;
        const bool exists = i / LOADS < ROWS && row < gemm.rows && index < fours;
        loaded[i / LOADS][i % LOADS] = exists ? __ldcg(reinterpret_cast<const float4*>(gemm.x_squares) + row * fours + index) : float4{};
    }
    const auto of_row = [&](int row) {
        float4 sum = loaded[row][0];
        UNROLLED for (int i = 1; i < LOADS; ++i) sum = sum + loaded[row][i];
        const float mean = __fdividef(sum_across_lanes<4>((sum.x + sum.y) + (sum.z + sum.w)), gemm.inputs);
        return rsqrtf(gemm.x_squares ? mean + gemm.epsilon : 1.0f);
    };
    return {of_row(0), ROWS > 1 ? of_row(1) : 0};
}

DEVICE void finish(const Operands& gemm, const Epilogue& epilogue, int fragment) {
    const int lane = threadIdx.x % 32;
    const Fragment own{8 * fragment + lane % 4 * 2, own_tile(gemm, 0).column + own_row(0), own_tile(gemm, 0).count - own_row(0)};
    float scales[TERMS][2];
    const u16* bias_at[TERMS][2];
    UNROLLED for (int i = 0; i < 2 * TERMS; ++i) {
        const WeightTile tile = own_tile(gemm, i / 2);
        const int n = tile.row(own_row(i % 2));
        scales[i / 2][i % 2] = FLOAT_WEIGHTS ? 1.0f : accumulator_scale(tile.weight.scales[n]);
        bias_at[i / 2][i % 2] = tile.weight.bias ? tile.weight.bias + n : nullptr;
    }
    Epilogue::State state;
    epilogue.prefetch(gemm, own, state);
    wait_for_earlier_kernels();
    epilogue.load(gemm, own, state);
    u16 biases[TERMS][2];
    UNROLLED for (int i = 0; i < 2 * TERMS; ++i) biases[i / 2][i % 2] = bias_at[i / 2][i % 2] ? *bias_at[i / 2][i % 2] : 0;
    const float2 by = DIVIDES_BY_RMS ? inverse_rms(gemm, own.m) : float2{1.0f, 1.0f};
    // The sum is never negative. Asking keeps ptxas from moving the work on it behind the barrier.
    if (!(by.x + by.y < 0)) asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
    float4 y[TERMS];
    UNROLLED for (int term = 0; term < TERMS; ++term) {
        float4 sum = partials[fragment][term][0][lane];
        UNROLLED for (int warp = 1; warp < WARPS; ++warp) sum = sum + partials[fragment][term][warp][lane];
        const auto scaled = [&](float value, int half) { return value * scales[term][half] + to_float<FLOAT16>(biases[term][half], 0); };
        y[term] = {scaled(sum.x * by.x, 0), 0, scaled(sum.z * by.x, 1), 0};
        if constexpr (ROWS > 1) y[term].y = scaled(sum.y * by.y, 0), y[term].w = scaled(sum.w * by.y, 1);
    }
    epilogue.store(gemm, own, state, y);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) small_gemm(const __grid_constant__ Arguments args) {
    let_next_kernel_start();
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp < WARPS) multiply(args.gemm, warp);
    else finish(args.gemm, args.epilogue, warp - WARPS);
}
