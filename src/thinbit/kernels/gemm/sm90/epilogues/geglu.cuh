// Stores gelu(gate) * up.
#include "gemm/sm90/fragment.cuh"

struct Epilogue : FragmentEpilogue {
    __device__ void store(const Operands& gemm, const Fragment& fragment, State&, const float4 (&y)[2]) const {
        const float4 gate = y[0], up = y[1];
        fragment.store(gemm, gemm.y, {gelu(gate.x, up.x), gelu(gate.y, up.y), gelu(gate.z, up.z), gelu(gate.w, up.w)});
    }
};
