// Adds the result, times a factor, to the hidden state in y, and does the first half of the RMS norm that follows.
//
// That norm is hidden * (norm_offset + norm_weight) / rms(hidden). A row's rms is known only once all blocks have
// written it, but it factors out of the next GEMM. So this stores the product alone, and the sum of the squares of each
// 16 values. The next GEMM takes them as x and x_squares, and divides its accumulators by the rms.
#include "gemm/sm90/fragment.cuh"

struct Epilogue {
    const u16* norm_weight;  // null leaves the norm out
    u16* weighted;
    float* squares;
    float factor, norm_offset;

    struct State {
        u16 hidden[4], norm_weight[2];
    };

    __device__ void prefetch(const Operands&, const Fragment& fragment, State& state) const {
        UNROLLED for (int i = 0; i < 2; ++i) state.norm_weight[i] = norm_weight && fragment.count > i * 8 ? norm_weight[fragment.column + i * 8] : 0;
    }

    __device__ void load(const Operands& gemm, const Fragment& fragment, State& state) const {
        UNROLLED for (int i = 0; i < 4; ++i) {
            const int m = fragment.m + i % 2, offset = i / 2 * 8;
            state.hidden[i] = m < gemm.rows && fragment.count > offset ? gemm.y[m * gemm.y_stride + fragment.column + offset] : 0;
        }
    }

    __device__ void store(const Operands& gemm, const Fragment& fragment, State& state, const float4 (&y)[1]) const {
        float sums[4] = {y[0].x, y[0].y, y[0].z, y[0].w};
        UNROLLED for (int i = 0; i < 4; ++i) sums[i] = fragment.count > i / 2 * 8 ? sums[i] * factor + to_float<FLOAT16>(state.hidden[i], 0) : 0;
        fragment.store(gemm, gemm.y, {sums[0], sums[1], sums[2], sums[3]});
        if (!norm_weight) return;
        const float first = to_float<FLOAT16>(state.norm_weight[0], 0) + norm_offset, second = to_float<FLOAT16>(state.norm_weight[1], 0) + norm_offset;
        fragment.store(gemm, weighted, {sums[0] * first, sums[1] * first, sums[2] * second, sums[3] * second});
        const int index = fragment.column / 16, in_row = squares_in_row(gemm.y_stride);
        UNROLLED for (int i = 0; i < 2; ++i) {
            const float square = sum_across_lanes<4>(sums[i] * sums[i] + sums[i + 2] * sums[i + 2]);
            if (threadIdx.x % 32 < 4 && fragment.m + i < gemm.rows && index < in_row) squares[(fragment.m + i) * in_row + index] = square;
        }
    }
};
