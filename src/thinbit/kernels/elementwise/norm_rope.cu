// RMS norm over each NORM values of a token, and then RoPE with neighbouring values as its pairs. A token's TABLE
// angles repeat along its row. NORM or TABLE is 0 to leave that out. Bound by memory.
#include "elementwise/tokens.cuh"

struct Arguments {
    Tokens x, out;
    const Eight* weight;
    const Vector<float, 8>*cos, *sin;  // [batch or 1, tokens, TABLE]. With COMPLEX, `cos` alternates each pair's cosine and sine
    u32 table_batch_rows, tokens;
    float epsilon;
};

constexpr int EIGHTS = COLUMNS / 8, DEPTH = ceil_div(EIGHTS, THREADS);
constexpr int NORM_EIGHTS = NORM ? NORM / 8 : 1, TABLE_EIGHTS = TABLE ? TABLE / 8 : 1;

extern "C" __global__ void __launch_bounds__(THREADS) norm_rope(const __grid_constant__ Arguments args) {
    let_next_kernel_start();
    const int batch = own_row() / args.tokens, token = own_row() % args.tokens;
    const u64 table_row = (u64(batch) * args.table_batch_rows + token) * TABLE_EIGHTS;
    wait_for_earlier_kernels();
    Eight x[DEPTH];
    float squares[DEPTH], total = 0;
    UNROLLED for (int i = 0; i < DEPTH; ++i) x[i] = args.x.row(batch, token)[min(i * THREADS + threadIdx.x, EIGHTS - 1)];
    UNROLLED for (int i = 0; i < DEPTH; ++i) {
        squares[i] = 0;
        UNROLLED for (int j = 0; j < 8; ++j) squares[i] += value_at(x[i], j) * value_at(x[i], j);
        total += i * THREADS + threadIdx.x < EIGHTS ? squares[i] : 0;
    }
    if constexpr (NORM == COLUMNS) total = block_sum<0>(total);

    UNROLLED for (int i = 0; i < DEPTH; ++i) {
        const u32 place = i * THREADS + threadIdx.x;
        float y[8];
        UNROLLED for (int j = 0; j < 8; ++j) y[j] = value_at(x[i], j);
        if constexpr (NORM > 0) {
            if constexpr (NORM < COLUMNS) {  // a head lies in neighbouring lanes of one warp
                total = squares[i];
                UNROLLED for (int step = 1; step < NORM_EIGHTS; step *= 2) total += __shfl_xor_sync(~0u, total, step);
            }
            const float factor = rsqrtf(total * (1.0f / (8 * NORM_EIGHTS)) + args.epsilon);
            const Eight weights = args.weight[place % NORM_EIGHTS];
            UNROLLED for (int j = 0; j < 8; ++j) y[j] *= factor * value_at(weights, j);
        }
        if constexpr (TABLE > 0) {
            const u64 at = table_row + place % TABLE_EIGHTS;
            const Vector<float, 8> cos = args.cos[at], sin = COMPLEX ? cos : args.sin[at];
            x[i] = eight_of([&](int j) { return y[j] * cos.at[COMPLEX ? j & ~1 : j] + (j % 2 ? y[j ^ 1] : -y[j ^ 1]) * sin.at[COMPLEX ? j | 1 : j]; });
        } else {
            x[i] = eight_of([&](int j) { return y[j]; });
        }
        if (place < EIGHTS) args.out.row(batch, token)[place] = x[i];
    }
}
