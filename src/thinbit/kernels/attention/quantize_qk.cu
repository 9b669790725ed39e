// Queries and keys to int8, laid out as diffusion_attention.cu wants them in shared memory. A block takes KEYS tokens of one head
// of either, and a thread takes one token. Bound by memory.
//
// The codes are [batch, head, 8 tokens, 16 columns, token, column]. Each query has a scale, and each tile of keys.
#include "elementwise/tokens.cuh"

struct Arguments {
    Tokens qk[2];
    uint4* codes[2];
    float* scales[2];
    u32 tokens, heads;
};

constexpr int EIGHTS = HEAD / 8, CHUNKS = ceil_div(HEAD, 32) * 2, SAMPLES = 16;
constexpr int PITCH = EIGHTS | 1;  // odd, so that the threads' rows start in different banks

extern "C" __global__ void __launch_bounds__(THREADS) quantize_qk(const __grid_constant__ Arguments args) {
    __shared__ __align__(16) float centre[HEAD];
    __shared__ Eight staged[KEYS * PITCH];
    let_next_kernel_start();
    const u32 tiles = ceil_div(args.tokens, KEYS), head = own_row() % args.heads, keys = own_row() / args.heads % 2;
    const u32 batch = own_row() / args.heads / 2 / tiles, first = own_row() / args.heads / 2 % tiles * KEYS;
    const u64 tile = u64(batch * args.heads + head) * tiles + first / KEYS;
    const int row = min(threadIdx.x, KEYS - 1);
    const auto read = [&](u32 token) { return args.qk[keys].row(batch, min(token, args.tokens - 1)) + head * EIGHTS; };
    wait_for_earlier_kernels();
    for (int i = threadIdx.x; i < KEYS * EIGHTS; i += THREADS) cp_async(&staged[i / EIGHTS * PITCH + i % EIGHTS], read(first + i / EIGHTS) + i % EIGHTS);
    // Softmax ignores a vector that is taken from every key. Their mean over a few tokens removes the large channels.
    for (int column = threadIdx.x; column < HEAD; column += THREADS) {
        float sum = 0;
        if (keys) {
            UNROLLED for (int i = 0; i < SAMPLES; ++i)
                sum += to_float<FLOAT16>(reinterpret_cast<const u16*>(read((2 * i + 1) * args.tokens / (2 * SAMPLES)))[column], 0);
        }
        centre[column] = sum * (1.0f / SAMPLES);
    }
    cp_async_wait();
    __syncthreads();

    float amax = 0;
    UNROLLED for (int i = 0; i < EIGHTS; ++i) {
        const Eight eight = staged[row * PITCH + i];
        UNROLLED for (int j = 0; j < 8; ++j) amax = larger(amax, fabsf(value_at(eight, j) - centre[8 * i + j]));
    }
    const float tile_amax = block_amax<0>(amax), scale = larger((keys ? tile_amax : amax) / 127, 1e-15f), factor = 1 / scale;
    if (threadIdx.x >= KEYS) return;
    if (!keys) args.scales[0][tile * KEYS + row] = scale;
    else if (row == 0) args.scales[1][tile] = scale;

    const auto codes = [&](int i) -> u64 {
        if (i >= EIGHTS) return 0;
        const Eight eight = staged[row * PITCH + i];
        float scaled[8];
        UNROLLED for (int j = 0; j < 8; ++j) scaled[j] = (value_at(eight, j) - centre[8 * i + j]) * factor;
        return to_codes(scaled);
    };
    uint4* to = args.codes[keys] + (tile * KEYS + row / 8 * 8) * CHUNKS + row % 8;
    UNROLLED for (int i = 0; i < CHUNKS; ++i) {
        const u64 low = codes(2 * i), high = codes(2 * i + 1);
        to[8 * i] = {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
    }
}
