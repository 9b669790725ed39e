// [plain, gelu(gated)] as the next GEMM's input. Either part can be empty. Bound by memory.
#include "elementwise/token_row.cuh"

struct Arguments {
    Tokens plain, gated;
    Operand out;
    u32 tokens;
};

extern "C" __global__ void __launch_bounds__(THREADS) activate(const __grid_constant__ Arguments args) {
    let_next_kernel_start();
    const int batch = own_row() / args.tokens, token = own_row() % args.tokens;
    wait_for_earlier_kernels();
    const Eight *plain = args.plain.row(batch, token), *gated = args.gated.row(batch, token) - PLAIN / 8;
    Eight x[DEPTH];
    UNROLLED for (int i = 0; i < DEPTH; ++i) x[i] = (place(i) < PLAIN / 8 ? plain : gated)[place(i)];
    UNROLLED for (int i = 0; i < DEPTH; ++i)
        if (PLAIN < COLUMNS && place(i) >= PLAIN / 8) x[i] = eight_of([&](int j) { return gelu(value_at(x[i], j)); });
    args.out.store(x);
}
