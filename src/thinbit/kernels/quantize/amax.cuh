// A tensor's amax, as one partial result for each block, so that nothing has to be zeroed first.
#pragma once
#include "quantize/elements.cuh"

constexpr int CHUNK = THREADS * DEPTH;

// All threads get it. `of_warps` is shared memory that only this call uses.
DEVICE float amax_across_block(float amax, float (&of_warps)[THREADS / 32]) {
    amax = amax_across<32>(amax);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = amax;
    __syncthreads();
    UNROLLED for (int warp = 0; warp < THREADS / 32; ++warp) amax = larger(amax, of_warps[warp]);
    return amax;
}

// The blocks take turns at the chunks. They go backwards, so that quantizing afterwards finds the first values in L2.
DEVICE void store_partial_amax(const Eight* values, u64 vectors, float* partials) {
    __shared__ float of_warps[THREADS / 32];
    float amax = 0;
    for (u64 done = u64(blockIdx.x) * CHUNK; done < vectors; done += u64(gridDim.x) * CHUNK) {
        const u64 first = (vectors - 1) / CHUNK * CHUNK - done + threadIdx.x;
        Eight own[DEPTH];
        UNROLLED for (int i = 0; i < DEPTH; ++i) own[i] = values[min(first + i * THREADS, vectors - 1)];
        UNROLLED for (int i = 0; i < DEPTH; ++i) amax = larger(amax, amax_of(own[i]));
    }
    amax = amax_across_block(amax, of_warps);
    if (threadIdx.x == 0) partials[blockIdx.x] = amax;
}
