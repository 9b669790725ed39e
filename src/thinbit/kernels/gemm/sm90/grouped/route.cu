// Every token's experts and their weights. A warp takes a token.
#include "gemm/sm90/grouped/routing.cuh"

struct Arguments {
    Router router;
    long long* ids;
    float* weights;
    int tokens;
};

extern "C" __global__ void __launch_bounds__(THREADS) route(const Arguments args) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const int token = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (token >= args.tokens) return;
    const Route own = route_of(args.router, token);
    if (lane < TOP_K) args.ids[token * TOP_K + lane] = own.expert, args.weights[token * TOP_K + lane] = own.weight;
}
