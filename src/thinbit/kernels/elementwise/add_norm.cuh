// Residual add and RMSNorm of a row that a block holds in registers: sum = (hidden + factor * post_norm(y)) * scale,
// and then norm(sum). It is the kernel add_norm.cu, and the prologue of the GEMV.
#pragma once

using Vec8 = Vector<u32, 4>;  // eight 16-bit floats

struct Norm {
    const Vec8* weight;
    float epsilon, offset;
};

struct AddNorm {
    const Vec8* hidden;
    const Vec8* y;     // null leaves the sum out
    const u16* scale;  // may be null
    Vec8* sum;
    Norm post_norm, norm;
    float factor;
};

// A thread's part of a row, which the first WARPS warps share. What lies past its end, or has no address, is zero.
template <int WIDTH, int WARPS> struct Row {
    static constexpr int COUNT = ceil_div(WIDTH / 8, WARPS * 32);
    Vec8 vectors[COUNT] = {};

    DEVICE int place(int i) { return i * WARPS * 32 + threadIdx.x; }

    __device__ Row(const Vec8* from, u64 start = 0) {
        UNROLLED for (int i = 0; i < COUNT; ++i)
            if (from && place(i) < WIDTH / 8) vectors[i] = from[start + place(i)];
    }
    __device__ float operator[](int i) const { return to_float<FLOAT16>(vectors[i / 8].at[i / 2 % 4], i % 2); }

    template <class Value> __device__ void set(Value value) {
        UNROLLED for (int i = 0; i < 4 * COUNT; ++i) vectors[i / 4].at[i % 4] = to_halves<FLOAT16>(value(2 * i), value(2 * i + 1));
    }
    __device__ void store(Vec8* to) const {
        UNROLLED for (int i = 0; i < COUNT; ++i)
            if (place(i) < WIDTH / 8) to[place(i)] = vectors[i];
    }

    template <int BARRIER> __device__ float inverse_rms(float epsilon, float (&of_warps)[WARPS]) const {
        float square = 0;
        UNROLLED for (int i = 0; i < 8 * COUNT; ++i) square += (*this)[i] * (*this)[i];
        return rsqrtf(sum_across_block<BARRIER>(square, of_warps) * (1.0f / WIDTH) + epsilon);
    }
};

// The constructor reads only weights, so it may run before earlier kernels have ended.
template <int WIDTH, int WARPS, bool HAS_POST_NORM, int BARRIER = 0> struct RowNorm {
    using Values = Row<WIDTH, WARPS>;
    using Squares = float[2][WARPS];  // in shared memory
    const AddNorm& args;
    const Values post_weight;
    const float scale;

    __device__ explicit RowNorm(const AddNorm& args)
        : args(args), post_weight(HAS_POST_NORM ? args.post_norm.weight : nullptr),
          scale(args.scale ? to_float<FLOAT16>(*args.scale, 0) : 1.0f) {}

    __device__ void add(Values& hidden, const Values& y, Squares& squares) const {
        const float factor = args.factor * (HAS_POST_NORM ? y.template inverse_rms<BARRIER>(args.post_norm.epsilon, squares[0]) : 1.0f);
        const auto added = [&](int i) { return y[i] * factor * (HAS_POST_NORM ? post_weight[i] + args.post_norm.offset : 1.0f); };
        hidden.set([&](int i) { return (hidden[i] + added(i)) * scale; });
    }

    __device__ void normalize(Values& hidden, const Values& weight, Squares& squares) const {
        const float factor = hidden.template inverse_rms<BARRIER>(args.norm.epsilon, squares[1]);
        hidden.set([&](int i) { return hidden[i] * factor * (weight[i] + args.norm.offset); });
    }
};
