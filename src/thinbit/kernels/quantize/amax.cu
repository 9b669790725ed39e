// Each block's share of a tensor's amax. Bound by memory.
#include "quantize/amax.cuh"

struct Arguments {
    const Eight* values;
    float* partials;
    u64 vectors;
};

extern "C" __global__ void __launch_bounds__(THREADS) amax(const Arguments args) {
    wait_for_earlier_kernels();
    store_partial_amax(args.values, args.vectors, args.partials);
}
