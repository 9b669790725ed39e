// x += gate * change, then layer_norm(x) * (1 + scale) + shift as the next GEMM's input. Each part can be left out.
// Bound by memory. MEASURES raises each image's entry of `max_norms` to its results' largest L2 norm.
#include "elementwise/token_row.cuh"

struct Arguments {
    Tokens x, change, gate, shift, scale;
    Operand out;
    float* max_norms;
    u32 tokens;
    float epsilon;
};

extern "C" __global__ void __launch_bounds__(THREADS) modulate(const __grid_constant__ Arguments args) {
    let_next_kernel_start();
    const int batch = own_row() / args.tokens, token = own_row() % args.tokens;
    wait_for_earlier_kernels();
    Eight* const row = args.x.row(batch, token);
    const float largest = MEASURES && threadIdx.x == 0 ? __ldcg(args.max_norms + batch) : 0;  // so far
    Eight x[DEPTH];
    UNROLLED for (int i = 0; i < DEPTH; ++i) x[i] = row[place(i)];
    if constexpr (ADDS) {
        Eight change[DEPTH];
        UNROLLED for (int i = 0; i < DEPTH; ++i) change[i] = args.change.row(batch, token)[place(i)];
        UNROLLED for (int i = 0; i < DEPTH; ++i) {
            const Eight gate = GATED ? args.gate.row(batch, 0)[place(i)] : Eight{};
            x[i] = eight_of([&](int j) { return value_at(x[i], j) + value_at(change[i], j) * (GATED ? value_at(gate, j) : 1.0f); });
        }
        UNROLLED for (int i = 0; i < DEPTH; ++i)
            if (inside(i)) row[place(i)] = x[i];
    }
    if constexpr (NORMED) {
        float sum = 0, squares = 0;
        UNROLLED for (int i = 0; i < 8 * DEPTH; ++i) sum += inside(i / 8) ? value_at(x[i / 8], i % 8) : 0;
        const float mean = block_sum<1>(sum) * (1.0f / COLUMNS);
        UNROLLED for (int i = 0; i < 8 * DEPTH; ++i) {
            const float centred = inside(i / 8) ? value_at(x[i / 8], i % 8) - mean : 0;
            squares += centred * centred;
        }
        const float factor = rsqrtf(block_sum<2>(squares) * (1.0f / COLUMNS) + args.epsilon);
        UNROLLED for (int i = 0; i < DEPTH; ++i) {
            const Eight shift = args.shift.row(batch, 0)[place(i)], scale = args.scale.row(batch, 0)[place(i)];
            x[i] = eight_of([&](int j) {
                return fmaf(value_at(x[i], j) - mean, fmaf(value_at(scale, j), factor, factor), value_at(shift, j));
            });
        }
    }
    if constexpr (NORMED || CODES) args.out.store(x);
    if constexpr (MEASURES) {
        float squares = 0;
        UNROLLED for (int i = 0; i < 8 * DEPTH; ++i) squares += inside(i / 8) ? value_at(x[i / 8], i % 8) * value_at(x[i / 8], i % 8) : 0;
        const float norm = sqrtf(block_sum<3>(squares));
        if (threadIdx.x == 0 && !(norm <= largest)) raise(args.max_norms[batch], norm);
    }
}
