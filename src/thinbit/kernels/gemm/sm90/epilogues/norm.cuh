// Stores y, which DIVIDES_BY_RMS has made the GEMM of an RMS-normed x.
#include "gemm/sm90/fragment.cuh"

struct Epilogue : FragmentEpilogue {
    static __device__ float4 value(const float4 (&y)[1]) { return y[0]; }

    __device__ void store(const Operands& gemm, const Fragment& fragment, State&, const float4 (&y)[1]) const { fragment.store(gemm, gemm.y, value(y)); }
};
