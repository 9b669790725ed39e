// RMS norm and RoPE on each head of a token's queries and keys, with neighbouring values as RoPE's pairs. With MOVES
// the values are copied too. Bound by memory.
#include "elementwise/tokens.cuh"

struct Arguments {
    Tokens qkv[3], out[3];
    const Eight* norms[2];
    const Vector<float, 8>*cos, *sin;  // [tokens, HEAD]
    u32 tokens;
    float epsilon;
};

constexpr int EIGHTS = COLUMNS / 8, DEPTH = ceil_div(EIGHTS, THREADS), LANES = HEAD / 8, PARTS = MOVES ? 3 : 2;

extern "C" __global__ void __launch_bounds__(THREADS) qk_norm_rope(const __grid_constant__ Arguments args) {
    let_next_kernel_start();
    const int batch = own_row() / args.tokens, token = own_row() % args.tokens, lane = threadIdx.x % LANES;
    wait_for_earlier_kernels();
    Eight x[PARTS][DEPTH];
    UNROLLED for (int i = 0; i < PARTS * DEPTH; ++i)
        x[i / DEPTH][i % DEPTH] = args.qkv[i / DEPTH].row(batch, token)[min(i % DEPTH * THREADS + threadIdx.x, EIGHTS - 1)];
    const Vector<float, 8> cos = args.cos[token * LANES + lane], sin = args.sin[token * LANES + lane];
    UNROLLED for (int part = 0; part < PARTS; ++part) {
        const Eight weights = args.norms[part % 2][lane];
        UNROLLED for (int i = 0; i < DEPTH; ++i) {
            Eight eight = x[part][i];
            if (part < 2) {
                float squares = 0, normed[8];
                UNROLLED for (int j = 0; j < 8; ++j) squares += value_at(eight, j) * value_at(eight, j);
                UNROLLED for (int step = 1; step < LANES; step *= 2) squares += __shfl_xor_sync(~0u, squares, step);
                const float factor = rsqrtf(squares * (1.0f / HEAD) + args.epsilon);
                UNROLLED for (int j = 0; j < 8; ++j) normed[j] = value_at(eight, j) * factor * value_at(weights, j);
                eight = eight_of([&](int j) { return normed[j] * cos.at[j] + (j % 2 ? normed[j ^ 1] : -normed[j ^ 1]) * sin.at[j]; });
            }
            if (i * THREADS + threadIdx.x < EIGHTS) args.out[part].row(batch, token)[i * THREADS + threadIdx.x] = eight;
        }
    }
}
