// Residual add and RMSNorm: hidden += y, if y is given, and x = rms_norm(hidden) * weight.
// Bound by memory. A block holds its row in registers.

using Vec8 = Vector<u32, 4>;  // eight 16-bit floats

struct Arguments {
    Vec8* hidden;
    const Vec8* y;
    const Vec8* weight;
    Vec8* x;
    float epsilon;
};

constexpr int VECTORS = COLUMNS / 8, DEPTH = ceil_div(VECTORS, THREADS);

extern "C" __global__ void __launch_bounds__(THREADS) add_norm(const Arguments args) {
    __shared__ float squares[THREADS / 32];
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const u64 start = u64(blockIdx.x) * VECTORS;
    Vec8 hidden[DEPTH] = {}, y[DEPTH] = {}, weight[DEPTH] = {};
    UNROLLED for (int i = 0; i < DEPTH; ++i) {
        const int index = i * THREADS + threadIdx.x;
        if (index < VECTORS) hidden[i] = args.hidden[start + index], weight[i] = args.weight[index];
        if (index < VECTORS && args.y) y[i] = args.y[start + index];
    }
    float square = 0;
    UNROLLED for (int i = 0; i < 4 * DEPTH; ++i) {
        u32& pair = hidden[i / 4].at[i % 4];
        const u32 more = y[i / 4].at[i % 4];
        const float low = to_float<FLOAT16>(pair, 0) + to_float<FLOAT16>(more, 0), high = to_float<FLOAT16>(pair, 1) + to_float<FLOAT16>(more, 1);
        pair = to_halves<FLOAT16>(low, high);
        square += low * low + high * high;
    }
    square = sum_across_lanes(square);
    if (threadIdx.x % 32 == 0) squares[threadIdx.x / 32] = square;
    __syncthreads();
    square = 0;
    UNROLLED for (int warp = 0; warp < THREADS / 32; ++warp) square += squares[warp];
    const float factor = rsqrtf(square * (1.0f / COLUMNS) + args.epsilon);
    UNROLLED for (int i = 0; i < DEPTH; ++i) {
        const auto normed = [&](int j, int half) { return to_float<FLOAT16>(hidden[i].at[j], half) * factor * to_float<FLOAT16>(weight[i].at[j], half); };
        Vec8 x;
        UNROLLED for (int j = 0; j < 4; ++j) x.at[j] = to_halves<FLOAT16>(normed(j, 0), normed(j, 1));
        const int index = i * THREADS + threadIdx.x;
        if (index < VECTORS) args.x[start + index] = x;
        if (index < VECTORS && args.y) args.hidden[start + index] = hidden[i];
    }
}
