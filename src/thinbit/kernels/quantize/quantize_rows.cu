// Floats to 8-bit codes with a scale for each row, in one pass: a block holds its row in registers. Bound by memory.
#include "quantize/elements.cuh"

struct Arguments {
    const Eight* values;
    u64* codes;
    float* scales;
    const float* overall_peak;  // if given, every row gets its scale
};

constexpr int EIGHTS = COLUMNS / 8, DEPTH = ceil_div(EIGHTS, THREADS);

extern "C" __global__ void __launch_bounds__(THREADS) quantize_rows(const Arguments args) {
    __shared__ float peaks[THREADS / 32];
    if constexpr (FEEDS_PRODUCT) let_next_kernel_start();
    wait_for_earlier_kernels();
    const u64 start = u64(blockIdx.x) * EIGHTS;
    Eight eights[DEPTH];
    UNROLLED for (int i = 0; i < DEPTH; ++i) eights[i] = args.values[start + min(i * THREADS + threadIdx.x, EIGHTS - 1)];
    float peak = args.overall_peak ? *args.overall_peak : 0;
    UNROLLED for (int i = 0; i < DEPTH; ++i) peak = larger(peak, peak_of(eights[i]));
    peak = peak_across<32>(peak);
    if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
    __syncthreads();
    UNROLLED for (int warp = 0; warp < THREADS / 32; ++warp) peak = larger(peak, peaks[warp]);

    const float scale = larger(__fdiv_rn(peak, LARGEST), SMALLEST_SCALE);
    if (threadIdx.x == 0) args.scales[blockIdx.x] = scale;
    UNROLLED for (int i = 0; i < DEPTH; ++i) {
        float scaled[8];
        divide(eights[i], scale, scaled);
        u64 codes = to_codes(scaled);
        if constexpr (INTERLEAVED) {  // each 16 columns in the order 0, 8, 1, 9, ... 7, 15
            const bool odd = threadIdx.x % 2;
            const u32 other = __shfl_xor_sync(~0u, u32(odd ? codes : codes >> 32), 1);
            const u32 low = odd ? other : u32(codes), high = odd ? u32(codes >> 32) : other;
            codes = permute(low, high, 0x5140) | u64(permute(low, high, 0x7362)) << 32;
        }
        if (i * THREADS + threadIdx.x < EIGHTS) args.codes[start + i * THREADS + threadIdx.x] = codes;
    }
}
