// A [batch, tokens, width] tensor of 16-bit floats, whose rows are dense and start on 16 bytes.
#pragma once
#include "quantize/elements.cuh"

struct Tokens {
    u16* start;
    u64 batch_stride, token_stride;  // 0 repeats

    __device__ Eight* row(int batch, int token) const {
        return reinterpret_cast<Eight*>(start + batch * batch_stride + token * token_stride);
    }
};

// From the last to the first: L2 still holds the end of what the GEMM before wrote, and the next reads the start first.
DEVICE u32 own_row() { return gridDim.x - 1 - blockIdx.x; }

template <class Value> DEVICE Eight eight_of(Value value) {
    Eight eight;
    UNROLLED for (int i = 0; i < 4; ++i) eight.at[i] = to_halves<FLOAT16>(value(2 * i), value(2 * i + 1));
    return eight;
}

// Every thread of the block gets the result. Each call in a kernel needs a CALL of its own.
template <int CALL, class Join> DEVICE float across_block(float value, Join join) {
    UNROLLED for (int step = 1; step < 32; step *= 2) value = join(value, __shfl_xor_sync(~0u, value, step));
    if constexpr (THREADS > 32) {
        __shared__ float parts[THREADS / 32];
        if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
        __syncthreads();
        value = parts[0];
        UNROLLED for (int warp = 1; warp < THREADS / 32; ++warp) value = join(value, parts[warp]);
    }
    return value;
}

template <int CALL> DEVICE float block_sum(float value) { return across_block<CALL>(value, [](float a, float b) { return a + b; }); }
template <int CALL> DEVICE float block_amax(float value) { return across_block<CALL>(value, [](float a, float b) { return larger(a, b); }); }

// For magnitudes, which sort as their bits do, with NaN last.
DEVICE void raise(float& amax, float value) { atomicMax(reinterpret_cast<int*>(&amax), int(as_bits(value) & 0x7FFFFFFF)); }
