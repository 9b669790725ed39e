// out[t] = the sum over j of routing weights[t, j] * (y[t, j] + its expert's bias), and of any shared expert's result
// times the sigmoid of its logit, taken in float32. Bound by memory.

using Eight = Vector<u32, 4>;

struct Arguments {
    const Eight* y;
    const typename Choice<FLOAT32_WEIGHTS, float, u16>::Type* weights;
    const Eight* bias;  // with `ids`, only if BIAS
    const long long* ids;
    const Eight* shared_y;  // may be null, and then `shared_logit` too
    const u16* shared_logit;
    Eight* out;
    u32 eights, in_row;  // both count eights
};

extern "C" __global__ void __launch_bounds__(THREADS) combine(const Arguments args) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const u32 index = blockIdx.x * THREADS + threadIdx.x, token = index / args.in_row;
    if (index >= args.eights) return;
    float sums[8] = {};
    const auto add = [&](const Eight y, float weight) { UNROLLED for (int i = 0; i < 8; ++i) sums[i] += weight * to_float<FLOAT16>(y.at[i / 2], i % 2); };
    _Pragma("unroll 8") for (int j = 0; j < TOP_K; ++j) {
        const u64 row = u64(token) * TOP_K + j;
        const float weight = FLOAT32_WEIGHTS ? args.weights[row] : to_float<FLOAT16>(args.weights[row], 0);
        add(args.y[row * args.in_row + index % args.in_row], weight);
        if constexpr (BIAS) add(args.bias[args.ids[row] * args.in_row + index % args.in_row], weight);
    }
    if (args.shared_y) add(args.shared_y[index], __fdividef(1, 1 + __expf(-to_float<FLOAT16>(args.shared_logit[token], 0))));
    Eight out;
    UNROLLED for (int i = 0; i < 4; ++i) out.at[i] = to_halves<FLOAT16>(sums[2 * i], sums[2 * i + 1]);
    args.out[index] = out;
}
