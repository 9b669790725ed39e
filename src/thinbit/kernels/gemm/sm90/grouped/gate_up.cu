// The first half of a mixture of experts for a few tokens: routing, the gate and up GEMVs of each chosen expert, and
// the activation. Bound by reading those experts. A block computes 16 values for one expert of one token, and finds
// that expert for itself, which costs less than a kernel boundary.
#include "elementwise/activation.cuh"
#include "gemm/sm90/grouped/expert_gemv.cuh"

struct Arguments {
    Stack stack;
    Router router;
    const uint4* x;
    const float* x_squares;  // as in `Operands`
    u16* y;                  // [token][TOP_K][OUTPUTS / 2]
    float epsilon;
};

constexpr int ROW_BLOCKS = OUTPUTS / 32;

// Which of the weight's rows is the i-th of the block's 32.
DEVICE int weight_row(int i) {
    const int block = blockIdx.x % ROW_BLOCKS;
    return INTERLEAVED ? 32 * block + i : i / 16 * (OUTPUTS / 2) + 16 * block + i % 16;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gate_up(const Arguments args) {
    const int token = blockIdx.x / (ROW_BLOCKS * TOP_K), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    wait_for_earlier_kernels();
    let_next_kernel_start();  // only now, since down.cu reads the logits before it waits
    if (warp == 0) {
        const int expert = route_of(args.router, token).expert;
        if (lane < TOP_K) shared().routes[lane].expert = expert;
    } else {
        constexpr int COUNT = ceil_div(INPUTS, 64) * 4;
        float square = 0;
        UNROLLED for (int first = 0; first < COUNT; first += 32)
            square += warp == 1 && args.x_squares && first + lane < COUNT ? args.x_squares[token * COUNT + first + lane] : 0;
        copy_x<THREADS - 32>(args.x + token * (INPUTS / 8), threadIdx.x - 32);
        square = sum_across_lanes(square);
        if (threadIdx.x == 32) shared().inverse_rms = args.x_squares ? rsqrtf(square * (1.0f / INPUTS) + args.epsilon) : 1.0f;
    }
    __syncthreads();
    const int expert = shared().routes[blockIdx.x / ROW_BLOCKS % TOP_K].expert;
    const WarpGemv gemv(args.stack, expert, weight_row(warp / SPLITS * 16));
    const u16 bias = args.stack.bias && warp == 0 ? args.stack.bias[u64(expert) * OUTPUTS + weight_row(lane)] : 0;
    gemv.multiply(0, shared().inverse_rms);
    __syncthreads();
    if (warp > 0) return;
    float sum = to_float<FLOAT16>(bias, 0);
    UNROLLED for (int split = 0; split < SPLITS; ++split) sum += shared().partials[lane / 16 * SPLITS + split][lane % 16];
    const float gate = __shfl_sync(~0u, sum, INTERLEAVED ? 2 * lane : lane), up = __shfl_sync(~0u, sum, INTERLEAVED ? 2 * lane + 1 : lane + 16);
    if (lane < 16) args.y[blockIdx.x * 16 + lane] = to_halves<FLOAT16>(activate(gate, up), 0);
}
