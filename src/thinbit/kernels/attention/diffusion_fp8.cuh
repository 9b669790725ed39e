// The operands of FP8 attention. A tile holds 128 keys and their values, as the tensor cores read them from shared memory.
#pragma once
#include "elementwise/tokens.cuh"

constexpr int KEYS = 128, STEPS = ceil_div(HEAD, 32), KEY_BYTES = HEAD <= 64 ? 64 : 128;

// From a few tokens of a head.
struct alignas(16) HeadStatistics {
    float key_mean[HEAD];
    float balance[HEAD];  // multiplies the queries and divides the keys
};

struct KeyTile {
    u8 k[KEYS * KEY_BYTES];  // int8, [key, channel]
    // e4m3, [channel, key]. Each 16 keys are in the order 0, 1, 8, 9, 2, 3, 10, 11 ..., in which threads hold their scores.
    // Of the 8 further rows, the even ones are 1 for each key that exists, so that the MMA also sums the weights. In the
    // odd ones, whose sums nothing reads, every 8 bytes are the scales of the keys and the values.
    u8 v[(HEAD + 8) * KEYS];

    __device__ float2 scales() const { return *reinterpret_cast<const float2*>(v + (HEAD + 1) * KEYS); }
};

// Where wgmma looks for a byte of a matrix with rows of 64 or 128 bytes.
template <int ROW_BYTES> DEVICE int swizzled(int row, int byte) {
    const int offset = row * ROW_BYTES + byte;
    return offset ^ (offset >> 3 & (ROW_BYTES - 16));
}

DEVICE float scale_for(float amax, float largest) { return larger(__fdividef(amax, largest), 1e-15f); }
