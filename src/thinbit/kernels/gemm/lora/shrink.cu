// low_rank = x @ a.T, for few rows. A block computes one value, and reads its row of `a` before it waits.
#include "gemm/lora/adapters.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) shrink(const __grid_constant__ Arguments args) {
    __shared__ float of_warps[THREADS / 32];
    let_next_kernel_start();
    const int row = blockIdx.x / args.ranks, rank = blockIdx.x % args.ranks, pairs = args.inputs / 2;
    int index = 0;
    UNROLLED for (int i = 1; i < COUNT; ++i) index += rank >= args.adapters[i].first_rank;
    const u8* a = args.adapters[index].a + u64(rank - args.adapters[index].first_rank) * args.inputs * (WIDE ? 4 : 2);
    float2 own[TURNS];
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        const int pair = min(turn * THREADS + threadIdx.x, pairs - 1);
        const u32 narrow = WIDE ? 0 : reinterpret_cast<const u32*>(a)[pair];
        own[turn] = WIDE ? reinterpret_cast<const float2*>(a)[pair] : float2{to_float<FLOAT16>(narrow, 0), to_float<FLOAT16>(narrow, 1)};
    }
    wait_for_earlier_kernels();
    float sum = 0;
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        const u32 x = turn * THREADS + threadIdx.x < pairs ? args.x[row * pairs + turn * THREADS + threadIdx.x] : 0;
        sum += own[turn].x * to_float<FLOAT16>(x, 0) + own[turn].y * to_float<FLOAT16>(x, 1);
    }
    sum = sum_across_block(sum, of_warps);
    if (threadIdx.x == 0) args.low_rank[blockIdx.x] = sum * args.adapters[index].scaling;
}
