// For a kernel that stores fp8 codes as it goes, before any token's peak is known.
//
// The scale comes from a bound instead: no output of a linear layer passes the length of its input times that of its
// longest weight row, plus its largest bias. fp8's normal values span a factor of 28,000, so a loose bound costs little.
#pragma once

struct Rounding {
    const float* lengths;  // of each image's longest input
    const float2* reach;   // that weight row's length, and that bias; without them, `lengths` are the bounds
    float* scales;         // of each token, for the product that reads the codes

    __device__ float scale(int image) const {
        const float2 by = reach ? *reach : float2{1, 0};
        const float scale = fmaf(lengths[image], by.x, by.y) * (1.0f / 448);
        return scale < 1e-30f ? 1e-30f : scale;  // keeps a NaN
    }
};

// The first takes the lowest byte.
DEVICE u32 four_codes(float a, float b, float c, float d) {
    u32 codes;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(codes) : "f"(a), "f"(b), "f"(c), "f"(d));
    return codes;
}
