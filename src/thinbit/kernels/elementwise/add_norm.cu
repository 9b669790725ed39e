// Residual add and RMSNorm: hidden = (hidden + factor * post_norm(y)) * scale, if y is given, and x = norm(hidden), if
// x is. Bound by memory, and for few rows by latency. A block holds its row in registers.

using Vec8 = Vector<u32, 4>;  // eight 16-bit floats

struct Norm {
    const Vec8* weight;
    float epsilon, offset;
};

struct Arguments {
    Vec8* hidden;
    const Vec8* y;
    const u16* scale;  // may be null
    Vec8* x;
    Norm post_norm, norm;
    float factor;
};

constexpr int VECTORS = COLUMNS / 8, DEPTH = ceil_div(VECTORS, THREADS);

// A thread's part of a row. What lies past its end, or has no address, is zero.
struct Row {
    Vec8 vectors[DEPTH] = {};

    __device__ Row(const Vec8* from, u64 start = 0) {
        UNROLLED for (int i = 0; i < DEPTH; ++i)
            if (from && i * THREADS + threadIdx.x < VECTORS) vectors[i] = from[start + i * THREADS + threadIdx.x];
    }
    __device__ float operator[](int i) const { return to_float<FLOAT16>(vectors[i / 8].at[i / 2 % 4], i % 2); }

    template <class Value> __device__ void store(Vec8* to, Value value) {
        UNROLLED for (int i = 0; i < 4 * DEPTH; ++i) vectors[i / 4].at[i % 4] = to_halves<FLOAT16>(value(2 * i), value(2 * i + 1));
        UNROLLED for (int i = 0; i < DEPTH; ++i)
            if (i * THREADS + threadIdx.x < VECTORS) to[i * THREADS + threadIdx.x] = vectors[i];
    }

    __device__ float inverse_rms(float epsilon, float (&of_warps)[THREADS / 32]) const {
        float square = 0;
        UNROLLED for (int i = 0; i < 8 * DEPTH; ++i) square += (*this)[i] * (*this)[i];
        return rsqrtf(sum_across_block(square, of_warps) * (1.0f / COLUMNS) + epsilon);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) add_norm(const Arguments args) {
    __shared__ float squares[2][THREADS / 32];
    let_next_kernel_start();
    const Row post_weight(POST_NORM ? args.post_norm.weight : nullptr), weight(args.norm.weight);
    const float scale = args.scale ? to_float<FLOAT16>(*args.scale, 0) : 1.0f;
    wait_for_earlier_kernels();
    const u64 start = u64(blockIdx.x) * VECTORS;
    Row hidden(args.hidden, start);
    if (args.y) {
        const Row y(args.y, start);
        const float factor = args.factor * (POST_NORM ? y.inverse_rms(args.post_norm.epsilon, squares[0]) : 1.0f);
        const auto added = [&](int i) { return y[i] * factor * (POST_NORM ? post_weight[i] + args.post_norm.offset : 1.0f); };
        hidden.store(args.hidden + start, [&](int i) { return (hidden[i] + added(i)) * scale; });
    }
    if (!args.x) return;
    const float factor = hidden.inverse_rms(args.norm.epsilon, squares[1]);
    hidden.store(args.x + start, [&](int i) { return hidden[i] * factor * (weight[i] + args.norm.offset); });
}
