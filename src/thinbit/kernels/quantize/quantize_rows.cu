// Quantizes to 8 bits with a scale for each row, in one pass: a block holds its row in registers. Bound by memory.
#include "quantize/elements.cuh"

struct Arguments {
    const Eight* values;
    u64* codes;
    float* scales;
};

constexpr int VECTORS = COLUMNS / 8, DEPTH = ceil_div(VECTORS, THREADS);

extern "C" __global__ void __launch_bounds__(THREADS) quantize_rows(const Arguments args) {
    __shared__ float warp_amax[THREADS / 32];
    if constexpr (FEEDS_GEMM) let_next_kernel_start();
    wait_for_earlier_kernels();
    const u64 start = u64(blockIdx.x) * VECTORS;
    Eight vectors[DEPTH];
    UNROLLED for (int i = 0; i < DEPTH; ++i) vectors[i] = args.values[start + min(i * THREADS + threadIdx.x, VECTORS - 1)];
    float amax = 0;
    UNROLLED for (int i = 0; i < DEPTH; ++i) amax = larger(amax, amax_of(vectors[i]));
    amax = amax_across<32>(amax);
    if (threadIdx.x % 32 == 0) warp_amax[threadIdx.x / 32] = amax;
    __syncthreads();
    UNROLLED for (int warp = 0; warp < THREADS / 32; ++warp) amax = larger(amax, warp_amax[warp]);

    const float scale = larger(__fdiv_rn(amax, LARGEST), SMALLEST_SCALE);
    if (threadIdx.x == 0) args.scales[blockIdx.x] = scale;
    UNROLLED for (int i = 0; i < DEPTH; ++i) {
        float scaled[8];
        divide(vectors[i], scale, scaled);
        u64 codes = to_codes(scaled);
        if constexpr (INTERLEAVED) codes = interleaved(codes);
        if (i * THREADS + threadIdx.x < VECTORS) args.codes[start + i * THREADS + threadIdx.x] = codes;
    }
}
