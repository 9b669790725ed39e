// Stores silu(gate) * up.
#include "gemm/sm90/fragment.cuh"

struct Epilogue : FragmentEpilogue {
    static __device__ float4 value(const float4 (&y)[2]) {
        const float4 gate = y[0], up = y[1];
        return {silu(gate.x) * up.x, silu(gate.y) * up.y, silu(gate.z) * up.z, silu(gate.w) * up.w};
    }

    __device__ void store(const Operands& gemm, const Fragment& fragment, State&, const float4 (&y)[2]) const { fragment.store(gemm, gemm.y, value(y)); }
};
