// A tensor's amax. Bound by memory. It reads backwards, so the quantize kernel after it finds the first values in L2.
#include "quantize/elements.cuh"

struct Arguments {
    const Eight* values;
    u32* result;  // zero at first. Magnitudes order as their bits do, with NaN on top.
    u64 vectors;
};

extern "C" __global__ void __launch_bounds__(THREADS) amax(const Arguments args) {
    __shared__ u32 warp_amax[THREADS / 32];
    wait_for_earlier_kernels();
    const u64 first = u64(gridDim.x - 1 - blockIdx.x) * THREADS * DEPTH + threadIdx.x;
    Eight vectors[DEPTH];
    UNROLLED for (int i = 0; i < DEPTH; ++i) vectors[i] = args.values[min(first + i * THREADS, args.vectors - 1)];
    float own = 0;
    UNROLLED for (int i = 0; i < DEPTH; ++i) own = larger(own, amax_of(vectors[i]));
    u32 bits = __reduce_max_sync(~0u, as_bits(own));
    if (threadIdx.x % 32 == 0) warp_amax[threadIdx.x / 32] = bits;
    __syncthreads();
    if (threadIdx.x > 0) return;
    UNROLLED for (int warp = 1; warp < THREADS / 32; ++warp) bits = max(bits, warp_amax[warp]);
    atomicMax(args.result, bits);
}
