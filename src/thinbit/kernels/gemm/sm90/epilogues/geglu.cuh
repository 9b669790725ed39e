// Stores gelu(gate) * up.
#include "gemm/sm90/fragment.cuh"

struct Epilogue : FragmentEpilogue {
    static __device__ float4 value(const float4 (&y)[2]) {
        const float4 gate = y[0], up = y[1];
        return {gelu(gate.x, up.x), gelu(gate.y, up.y), gelu(gate.z, up.z), gelu(gate.w, up.w)};
    }

    __device__ void store(const Operands& gemm, const Fragment& fragment, State&, const float4 (&y)[2]) const { fragment.store(gemm, gemm.y, value(y)); }
};
