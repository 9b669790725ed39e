// The scale for a kernel that stores fp8 codes as it goes, before any token's amax is known.
//
// It comes from an amax bound: by Cauchy-Schwarz, no output of a linear layer exceeds the L2 norm of its input times
// that of its largest weight row, plus its largest bias. fp8's normal values span a factor of 28,000, so a loose bound
// costs little.
#pragma once

struct BoundedScale {
    const float* input_norms;    // the largest of each image's tokens
    const float2* weight_bound;  // the largest row norm and bias; without them, `input_norms` are the bounds
    float* scales;               // receives each token's scale, for the GEMM that reads the codes

    __device__ float scale(int image) const {
        const float2 by = weight_bound ? *weight_bound : float2{1, 0};
        const float scale = fmaf(input_norms[image], by.x, by.y) * (1.0f / 448);
        return scale < 1e-30f ? 1e-30f : scale;  // keeps a NaN
    }
};

// Four e4m3 codes. The first takes the lowest byte.
DEVICE u32 four_codes(float a, float b, float c, float d) {
    u32 codes;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(codes) : "f"(a), "f"(b), "f"(c), "f"(d));
    return codes;
}
