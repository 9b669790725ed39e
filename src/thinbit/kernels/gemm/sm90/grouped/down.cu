// The second half of a mixture of experts for a few tokens: the down GEMVs, their weighted sum with any shared expert's
// result, and a `FragmentEpilogue`. A block computes 16 columns for one token, over all of its experts, in a fixed
// order. It repeats the routing, and so fetches its weights while gate_up.cu still runs.
#include "gemm/sm90/grouped/expert_gemv.cuh"

struct Arguments {
    Stack stack;
    Router router;
    const uint4* x;  // [token][TOP_K][INPUTS]
    const u16 *shared_y, *shared_logit;  // both may be null
    u16* y;
    Epilogue epilogue;
};

constexpr int ROW_BLOCKS = ceil_div(OUTPUTS, 64) * 4;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) down(const __grid_constant__ Arguments args) {
    const int token = blockIdx.x / ROW_BLOCKS, first_row = blockIdx.x % ROW_BLOCKS * 16, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    let_next_kernel_start();
    if (warp == 0) {
        const Route own = route_of(args.router, token);
        if (lane < TOP_K) shared().routes[lane] = own;
    }
    __syncthreads();
    const Route route = shared().routes[warp / SPLITS];
    const WarpGemv gemv(args.stack, route.expert, first_row);

    // The first warp finishes. To its epilogue, this token is the last row.
    const int column = first_row + lane / 4, columns[2] = {min(column, OUTPUTS - 1), min(column + 8, OUTPUTS - 1)};
    const Fragment fragment{token + lane % 4 * 2, column, OUTPUTS - column};
    Operands gemm;
    gemm.y = args.y, gemm.rows = token + 1, gemm.y_stride = OUTPUTS;
    Epilogue::State state;
    float sums[2] = {};
    if (warp == 0) {
        args.epilogue.prefetch(gemm, fragment, state);
        UNROLLED for (int i = 0; i < 2 * TOP_K; ++i) {
            const Route each = shared().routes[i / 2];
            if (args.stack.bias) sums[i % 2] += each.weight * to_float<FLOAT16>(args.stack.bias[u64(each.expert) * OUTPUTS + columns[i % 2]], 0);
        }
    }
    wait_for_earlier_kernels();
    if (warp == 0) args.epilogue.load(gemm, fragment, state);
    u16 shared_logit = 0, shared_y[2] = {};
    if (warp == 0 && args.shared_y) {
        shared_logit = args.shared_logit[token];
        UNROLLED for (int half = 0; half < 2; ++half) shared_y[half] = args.shared_y[token * OUTPUTS + columns[half]];
    }
    copy_x<THREADS>(args.x + token * (TOP_K * INPUTS / 8), threadIdx.x);
    __syncthreads();
    gemv.multiply(warp / SPLITS, route.weight);
    __syncthreads();
    if (warp > 0) return;
    UNROLLED for (int i = 0; i < 2 * WARPS; ++i) sums[i % 2] += shared().partials[i / 2][lane / 4 + i % 2 * 8];
    UNROLLED for (int half = 0; half < 2; ++half) sums[half] += __fdividef(to_float<FLOAT16>(shared_y[half], 0), 1 + __expf(-to_float<FLOAT16>(shared_logit, 0)));
    const float4 y[1] = {{sums[0], 0, sums[1], 0}};
    args.epilogue.store(gemm, fragment, state, y);
}
