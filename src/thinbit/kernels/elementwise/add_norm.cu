// add_norm.cuh with a block for each row. Bound by memory, and for few rows by latency.
#include "elementwise/add_norm.cuh"

struct Arguments {
    AddNorm add_norm;
    Vec8* x;  // null leaves the norm out
};

extern "C" __global__ void __launch_bounds__(THREADS) add_norm(const __grid_constant__ Arguments args) {
    using Operation = RowNorm<COLUMNS, THREADS / 32, POST_NORM>;
    __shared__ Operation::Squares squares;
    let_next_kernel_start();
    const Operation operation(args.add_norm);
    const Operation::Values weight(args.add_norm.norm.weight);
    wait_for_earlier_kernels();
    const u64 start = u64(blockIdx.x) * (COLUMNS / 8);
    Operation::Values hidden(args.add_norm.hidden, start);
    if (args.add_norm.y) {
        operation.add(hidden, {args.add_norm.y, start}, squares);
        hidden.store(args.add_norm.sum + start);
    }
    if (!args.x) return;
    operation.normalize(hidden, weight, squares);
    hidden.store(args.x + start);
}
