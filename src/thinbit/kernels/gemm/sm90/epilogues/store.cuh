// Stores y as it is.
#include "gemm/sm90/store.cuh"

struct Epilogue : TileEpilogue {
    template <class Values> __device__ void store(const Operands& gemm, const Work& work, const Thread& thread, Values values) const {
        store_tile(gemm, work, thread, values, [](float4 y) { return y; });
    }
};
