// Quantizes to 8 bits with one scale for the whole tensor. Bound by memory, which it reads twice.
// It is one cooperative launch, because a second one would cost the host a quarter of what a float layer does.
#include "quantize/amax.cuh"

struct Arguments {
    const Eight* values;
    u64* codes;
    float *scales, *partials;  // every one of the `scale_count` gets the scale
    u64 vectors;
    u32 scale_count;
};

// What `grid.sync()` does, without the toolkit's headers. The driver gives each cooperative launch a counter, in the
// second word of a workspace. The blocks' shares add up to its top bit, which so flips when the last one arrives.
DEVICE void grid_sync() {
    __syncthreads();
    if (threadIdx.x == 0) {
        u32 high, low;
        asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
        u32* const counter = reinterpret_cast<u32*>(u64(high) << 32 | low) + 1;
        __threadfence();
        const u32 before = atomicAdd(counter, blockIdx.x ? 1 : 0x80000001u - gridDim.x);
        while ((before ^ *static_cast<volatile u32*>(counter)) >> 31 == 0) {}
        __threadfence();
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize_tensor(const Arguments args) {
    __shared__ float of_warps[THREADS / 32];
    store_partial_amax(args.values, args.vectors, args.partials);
    grid_sync();
    if constexpr (FEEDS_GEMM) let_next_kernel_start();
    float amax = 0;
    for (u32 i = threadIdx.x; i < gridDim.x; i += THREADS) amax = larger(amax, __ldcg(args.partials + i));
    const float scale = larger(__fdiv_rn(amax_across_block(amax, of_warps), LARGEST), SMALLEST_SCALE);
    for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < args.scale_count; i += gridDim.x * THREADS) args.scales[i] = scale;
    for (u64 start = u64(blockIdx.x) * CHUNK; start < args.vectors; start += u64(gridDim.x) * CHUNK) {
        const u64 first = start + threadIdx.x;
        Eight own[DEPTH];
        UNROLLED for (int i = 0; i < DEPTH; ++i) own[i] = args.values[min(first + i * THREADS, args.vectors - 1)];
        UNROLLED for (int i = 0; i < DEPTH; ++i) {
            float scaled[8];
            divide(own[i], scale, scaled);
            u64 codes = to_codes(scaled);
            if constexpr (INTERLEAVED) codes = interleaved(codes);
            if (first + i * THREADS < args.vectors) args.codes[first + i * THREADS] = codes;
        }
    }
}
