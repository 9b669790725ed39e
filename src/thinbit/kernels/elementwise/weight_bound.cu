// Raises bound[0] to an 8-bit weight's largest row norm, and bound[1] to its largest bias. A warp takes a row.
// Bound by memory.
#include "elementwise/tokens.cuh"

struct Arguments {
    const u64* codes;
    const float* scales;
    const u16* bias;
    float* bound;
    int outputs, eights;  // of the kept values, if the weight is sparse
    int scale_stride;
};

extern "C" __global__ void __launch_bounds__(THREADS) weight_bound(const __grid_constant__ Arguments args) {
    const int row = min(blockIdx.x * (THREADS / 32) + threadIdx.x / 32, args.outputs - 1);
    wait_for_earlier_kernels();
    float squares = 0;
    _Pragma("unroll 4") for (int i = threadIdx.x % 32; i < args.eights; i += 32) {
        const u64 codes = args.codes[u64(row) * args.eights + i];
        UNROLLED for (int j = 0; j < 8; ++j) squares += from_codes(codes, j) * from_codes(codes, j);
    }
    const float norm = block_amax<0>(sqrtf(sum_across_lanes(squares)) * fabsf(args.scales[row * args.scale_stride]));
    const float bias = block_amax<1>(args.bias ? fabsf(to_float<FLOAT16>(args.bias[row], 0)) : 0.0f);
    if (threadIdx.x < 2) raise(args.bound[threadIdx.x], threadIdx.x ? bias : norm);
}
