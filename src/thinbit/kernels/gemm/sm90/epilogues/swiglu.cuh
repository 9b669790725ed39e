// Stores silu(gate) * up.
#include "gemm/sm90/fragment.cuh"

struct Epilogue : FragmentEpilogue {
    __device__ void store(const Operands& gemm, const Fragment& fragment, State&, const float4 (&y)[2]) const {
        const float4 gate = y[0], up = y[1];
        fragment.store(gemm, gemm.y, {silu(gate.x) * up.x, silu(gate.y) * up.y, silu(gate.z) * up.z, silu(gate.w) * up.w});
    }
};
