// A tensor's amax, as one partial result for each block, so that nothing has to be zeroed first. Bound by memory.
// It reads backwards, so the quantize kernel after it finds the first values in L2.
#include "quantize/elements.cuh"

struct Arguments {
    const Eight* values;
    float* partials;
    u64 vectors;
};

extern "C" __global__ void __launch_bounds__(THREADS) amax(const Arguments args) {
    constexpr int CHUNK = THREADS * DEPTH;
    __shared__ float warp_amax[THREADS / 32];
    wait_for_earlier_kernels();
    float own = 0;
    for (u64 done = u64(blockIdx.x) * CHUNK; done < args.vectors; done += u64(gridDim.x) * CHUNK) {
        const u64 first = (args.vectors - 1) / CHUNK * CHUNK - done + threadIdx.x;
        Eight vectors[DEPTH];
        UNROLLED for (int i = 0; i < DEPTH; ++i) vectors[i] = args.values[min(first + i * THREADS, args.vectors - 1)];
        UNROLLED for (int i = 0; i < DEPTH; ++i) own = larger(own, amax_of(vectors[i]));
    }
    own = amax_across<32>(own);
    if (threadIdx.x % 32 == 0) warp_amax[threadIdx.x / 32] = own;
    __syncthreads();
    if (threadIdx.x > 0) return;
    UNROLLED for (int warp = 1; warp < THREADS / 32; ++warp) own = larger(own, warp_amax[warp]);
    args.partials[blockIdx.x] = own;
}
