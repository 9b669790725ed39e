// [plain, activation(gate) * up] as the next GEMM's input. `plain` can be empty, and `up` is optional. Bound by memory.
#include "elementwise/token_row.cuh"
#include "gemm/sm90/epilogues/activation.cuh"

struct Arguments {
    Tokens plain, gate, up;
    Operand out;
    Activation activation;
};

extern "C" __global__ void __launch_bounds__(THREADS) gate(const __grid_constant__ Arguments args) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const Eight *plain = args.plain.row(0, own_row()), *gates = args.gate.row(0, own_row()) - PLAIN / 8, *ups = args.up.row(0, own_row());
    Eight x[DEPTH], up[DEPTH];
    UNROLLED for (int i = 0; i < DEPTH; ++i) {
        x[i] = (place(i) < PLAIN / 8 ? plain : gates)[place(i)];
        if constexpr (UP) up[i] = ups[max(place(i) - PLAIN / 8, 0)];
    }
    UNROLLED for (int i = 0; i < DEPTH; ++i)
        if (place(i) >= PLAIN / 8) x[i] = eight_of([&](int j) { return args.activation(value_at(x[i], j), UP ? 0.5f * value_at(up[i], j) : 0.5f); });
    args.out.store(x);
}
