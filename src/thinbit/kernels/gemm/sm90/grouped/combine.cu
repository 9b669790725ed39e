// out[t] = the sum over j of routing weights[t, j] * y[t, j], taken in float32. Bound by memory.

using Eight = Vector<u32, 4>;

struct Arguments {
    const Eight* y;
    const typename Choice<FLOAT32_WEIGHTS, float, u16>::Type* weights;
    Eight* out;
    u32 eights, in_row;  // both count eights
};

extern "C" __global__ void __launch_bounds__(THREADS) combine(const Arguments args) {
    wait_for_earlier_kernels();
    const u32 index = blockIdx.x * THREADS + threadIdx.x, token = index / args.in_row;
    if (index >= args.eights) return;
    float sums[8] = {};
    _Pragma("unroll 8") for (int j = 0; j < TOP_K; ++j) {
        const u64 row = u64(token) * TOP_K + j;
        const Eight y = args.y[row * args.in_row + index % args.in_row];
        const float weight = FLOAT32_WEIGHTS ? args.weights[row] : to_float<FLOAT16>(args.weights[row], 0);
        UNROLLED for (int i = 0; i < 8; ++i) sums[i] += weight * to_float<FLOAT16>(y.at[i / 2], i % 2);
    }
    Eight out;
    UNROLLED for (int i = 0; i < 4; ++i) out.at[i] = to_halves<FLOAT16>(sums[2 * i], sums[2 * i + 1]);
    args.out[index] = out;
}
