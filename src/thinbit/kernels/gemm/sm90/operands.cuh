// The operands of y = x @ w.T, and which weight each tile of 64 output features belongs to.
#pragma once
#include "elementwise/add_norm.cuh"
#include "gemm/sm90/ptx.cuh"

struct Weight {
    TensorMap codes, positions;  // for the canonical layout, and its 2:4 metadata
    const u8 *data, *metadata;   // what those describe, or a weight in the tiled layout
    const float* scales;
    const u16* bias;
    int outputs;
    int scale_stride;  // 0 if one scale covers the tensor
};

struct Operands {
    TensorMap x_map, y_map;
    Weight weights[WEIGHTS];
    const uint4* x;
    const float* x_scales;
    const float* x_squares;  // for DIVIDES_BY_RMS; see epilogues/residual.cuh
    u16* y;
    int rows, inputs;
    int outputs;  // of all the weights, counted as `weight_tile` does
    int y_stride;
    int batch_rows;  // for BATCHED
    float epsilon;
    short early_launch, in_flight_kb;  // as in `Tiling`
    AddNorm prologue;                  // for a GEMV with PROLOGUE_COLUMNS, whose x it computes
};

constexpr int TERMS = PAIRED ? 2 : 1;  // how many accumulators make one value of y

// How many entries `x_squares` has for each row: one for every 16 columns, in whole float4s.
DEVICE int squares_in_row(int width) { return ceil_div(width, 64) * 4; }

// 64 rows of one weight, of which only the first `count` exist. Their results go to y from `column` on.
struct WeightTile {
    const Weight& weight;
    int first, column, count;

    __device__ int row(int offset) const { return min(first + offset, weight.outputs - 1); }
};

// Several weights follow one another, each padded to whole tiles. PAIRED alternates between the tiles of two
// weights, or of the two halves of one.
DEVICE WeightTile weight_tile(const Operands& gemm, int n) {
    if constexpr (PAIRED) {
        const int second = n / 64 % 2, column = n / 128 * 64, width = u32(gemm.weights[0].outputs) / (WEIGHTS > 1 ? 1 : 2);
        return {gemm.weights[WEIGHTS > 1 ? second : 0], column + (WEIGHTS > 1 ? 0 : second * width), column, width - column};
    }
    int index = 0, column = 0;
    UNROLLED for (int i = 0; i < WEIGHTS - 1; ++i) {
        const int outputs = gemm.weights[i].outputs, padded = ceil_div(outputs, 64) * 64;
        if (index == i && n >= padded) ++index, n -= padded, column += outputs;
    }
    return {gemm.weights[index], n, column + n, gemm.weights[index].outputs - n};
}
