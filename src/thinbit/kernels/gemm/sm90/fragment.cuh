// A fragment is the result of one warp-level MMA: 8 rows of y by 16 columns, with a float4 in each lane.
#pragma once
#include "gemm/sm90/operands.cuh"

// Where a lane's float4 lies in y: (m, column), (m + 1, column), (m, column + 8), (m + 1, column + 8).
struct Fragment {
    int m, column;
    int count;  // how many columns exist from `column` on

    // `matrix` has the shape and stride of y.
    __device__ void store(const Operands& gemm, u16* matrix, float4 values) const {
        const u32 pairs[2] = {to_halves<FLOAT16>(values.x, values.z), to_halves<FLOAT16>(values.y, values.w)};
        UNROLLED for (int i = 0; i < 2; ++i) {
            u16* to = matrix + u64(m + i) * gemm.y_stride + column;
            if (m + i < gemm.rows && count > 0) to[0] = pairs[i];
            if (m + i < gemm.rows && count > 8) to[8] = pairs[i] >> 16;
        }
    }
};

// The base of an epilogue for decoding. Its fields are its launch arguments. Whole warps call
//     store(gemm, fragment, state, const float4 (&y)[TERMS])
// once for each fragment, with the scales and the bias applied. y has one accumulator, or a paired epilogue's two,
// such as gate and up. It may keep values in a `State` to hide their latency. One that DIVIDES_BY_RMS only stores
// its static `value(y)`, so that a tall tile can go through TMA instead.
struct FragmentEpilogue {
    struct State {};

    // While earlier kernels still run, so it may read only weights.
    __device__ void prefetch(const Operands&, const Fragment&, State&) const {}
    // Once they have ended, and before the mainloop.
    __device__ void load(const Operands&, const Fragment&, State&) const {}
};

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
