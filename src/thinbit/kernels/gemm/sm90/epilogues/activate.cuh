// Stores activation(result).
#include "gemm/sm90/epilogues/activation.cuh"
#include "gemm/sm90/store.cuh"

struct Epilogue : TileEpilogue {
    Activation activation;

    template <class Values> __device__ void store(const Operands& gemm, const Work& work, const Thread& thread, Values values) const {
        store_tile(gemm, work, thread, values, [&](float4 y) {
            return float4{activation(y.x), activation(y.y), activation(y.z), activation(y.w)};
        });
    }
};
