// add_norm.cu, which also quantizes the normed row for the next GEMM, to the bits of quantize_rows.cu or, with a GROUP,
// of quantize_groups.cu. Bound by latency up to a few hundred rows.
#include "elementwise/add_norm.cuh"
#include "quantize/elements.cuh"

struct Arguments {
    AddNorm add_norm;
    Vec8* x;
    u64* codes;
    float* scales;
    int padded_rows;  // a group's scales are this far from the next group's
};

extern "C" __global__ void __launch_bounds__(THREADS) add_norm_quantize(const __grid_constant__ Arguments args) {
    using Operation = RowNorm<COLUMNS, THREADS / 32, POST_NORM>;
    using Values = Operation::Values;
    __shared__ Operation::Squares squares;
    __shared__ float warp_amax[THREADS / 32];
    let_next_kernel_start();
    const Operation operation(args.add_norm);
    const Values weight(args.add_norm.norm.weight);
    wait_for_earlier_kernels();
    const u64 start = u64(blockIdx.x) * (COLUMNS / 8);
    Values row(args.add_norm.hidden, start);
    operation.add(row, {args.add_norm.y, start}, squares);
    row.store(args.add_norm.sum + start);
    operation.normalize(row, weight, squares);
    row.store(args.x + start);

    float amax = 0;
    if constexpr (GROUP == 0) {
        UNROLLED for (int i = 0; i < Values::COUNT; ++i) amax = larger(amax, amax_of(row.vectors[i]));
        amax = amax_across<32>(amax);
        if (threadIdx.x % 32 == 0) warp_amax[threadIdx.x / 32] = amax;
        __syncthreads();
        UNROLLED for (int warp = 0; warp < THREADS / 32; ++warp) amax = larger(amax, warp_amax[warp]);
    }
    constexpr int SPAN = (GROUP ? GROUP : COLUMNS) / 8;  // vectors under one scale
    UNROLLED for (int i = 0; i < Values::COUNT; ++i) {
        if constexpr (GROUP > 0) amax = amax_across<SPAN>(amax_of(row.vectors[i]));
        const float scale = larger(__fdiv_rn(amax, LARGEST), SMALLEST_SCALE);
        float scaled[8];
        divide(row.vectors[i], scale, scaled);
        const int place = Values::place(i);
        if (place < COLUMNS / 8) args.codes[start + place] = to_codes(scaled);
        if (place < COLUMNS / 8 && place % SPAN == 0) args.scales[place / SPAN * args.padded_rows + blockIdx.x] = scale;
    }
}
