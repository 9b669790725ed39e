// What a product is launched with, and where each tile of 64 outputs finds its weight.
#pragma once
#include "gemm/sm90/ptx.cuh"
#include "gemm/sm90/rounding.cuh"

struct Weight {
    TensorMap codes, positions;
    const u8* units;
    const float* scales;
    const u16* bias;
    int outputs;
    int scale_stride;  // 0 if one scale covers the tensor
};

struct Arguments {
    TensorMap x, y;
    Weight weights[WEIGHTS];
    const uint4* row;  // x, for ONE_ROW
    const float* x_scales;
    u16* out;
    float* squares;  // this and the next two are explained in fused.cuh
    const u16* gains;
    u16* amplified;
    int rows, inputs;
    int outputs;  // rows of all the weights, counted as `strip_at` does
    int stride;   // of `out`
    short eager, flight;  // as in recipes.py
    float epsilon;
    Rounding rounding;  // this and the rest are for by_image.cuh
    const u16* gate;
    int gate_stride, tokens;
};

// 64 rows of one weight. Only the first `count` exist; they go to `out` from `column` on.
struct Strip {
    const Weight& weight;
    int first, column, count;

    __device__ int row(int offset) const { return min(first + offset, weight.outputs - 1); }
};

// Several weights follow one another, each padded to whole tiles. Tiles of gate and of up rows alternate, whether
// those are two weights or the halves of one.
DEVICE Strip strip_at(const Arguments& args, int n) {
    if constexpr (GATED) {
        const int up = n / 64 % 2, column = n / 128 * 64;
        return {args.weights[WEIGHTS > 1 ? up : 0], column + (WEIGHTS > 1 ? 0 : up * args.stride), column, args.stride - column};
    }
    int index = 0, column = 0;
    UNROLLED for (int i = 0; i < WEIGHTS - 1; ++i) {
        const int outputs = args.weights[i].outputs, padded = ceil_div(outputs, 64) * 64;
        if (index == i && n >= padded) ++index, n -= padded, column += outputs;
    }
    return {args.weights[index], n, column + n, args.weights[index].outputs - n};
}
