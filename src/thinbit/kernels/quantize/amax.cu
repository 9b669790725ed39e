// A tensor's largest magnitude. Bound by memory. It reads from the end, so the cast that follows finds its start in L2.
#include "quantize/elements.cuh"

struct Arguments {
    const Eight* values;
    u32* peak;  // zero at first. Magnitudes order as their bits do, with NaN on top.
    u64 eights;
};

extern "C" __global__ void __launch_bounds__(THREADS) amax(const Arguments args) {
    __shared__ u32 peaks[THREADS / 32];
    wait_for_earlier_kernels();
    const u64 first = u64(gridDim.x - 1 - blockIdx.x) * THREADS * DEPTH + threadIdx.x;
    Eight eights[DEPTH];
    UNROLLED for (int i = 0; i < DEPTH; ++i) eights[i] = args.values[min(first + i * THREADS, args.eights - 1)];
    float own = 0;
    UNROLLED for (int i = 0; i < DEPTH; ++i) own = larger(own, peak_of(eights[i]));
    u32 peak = __reduce_max_sync(~0u, as_bits(own));
    if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
    __syncthreads();
    if (threadIdx.x > 0) return;
    UNROLLED for (int warp = 1; warp < THREADS / 32; ++warp) peak = max(peak, peaks[warp]);
    atomicMax(args.peak, peak);
}
