// Queries and keys to int8, and values to fp8, laid out as attend.cu wants them in shared memory. A block takes 128
// tokens of one head of one of the three, and a thread takes one token. Bound by memory.
//
// A tile is [16 bytes of the summed dimension][row][16 bytes]. Its rows are 64 queries, 128 keys, or a head's columns
// of the values. Each query has a scale, and each tile of keys or of values has one.
#include "denoising/tokens.cuh"

struct Arguments {
    Tokens from[3];
    uint4* to[3];
    float *query_scales, *tile_scales;  // [batch, head, padded tokens] and [batch, head, tile, keys or values]
    u32 tokens, heads;
};

constexpr int EIGHTS = HEAD / 8, CHUNKS = ceil_div(HEAD, 32) * 2, SAMPLES = 16;

DEVICE u32 to_int8(float a, float b, float c, float d) {
    const auto bits = [](float value) { return as_bits(value + 12582912.0f); };  // as in casts/elements.cuh
    return permute(permute(bits(a), bits(b), 0x40), permute(bits(c), bits(d), 0x40), 0x5410);
}

extern "C" __global__ void __launch_bounds__(THREADS) pack_heads(const __grid_constant__ Arguments args) {
    __shared__ __align__(16) float centre[HEAD];
    __shared__ uint4 staged[128 * (EIGHTS | 1)];
    let_next_kernel_start();
    const u32 tiles = ceil_div(args.tokens, 128), head = blockIdx.x % args.heads, part = blockIdx.x / args.heads % 3;
    const u32 batch = blockIdx.x / args.heads / 3 / tiles, first = blockIdx.x / args.heads / 3 % tiles * 128;
    const u64 tile = u64(batch * args.heads + head) * tiles + first / 128;
    const int row = threadIdx.x;
    const auto read = [&](int token) { return args.from[part].row(batch, min(token, args.tokens - 1)) + head * EIGHTS; };
    wait_for_earlier_kernels();
    UNROLLED for (int i = 0; i < EIGHTS; ++i) {
        const int index = i * 128 + row;
        copy_piece(&staged[index / EIGHTS * (EIGHTS | 1) + index % EIGHTS], reinterpret_cast<const uint4*>(read(first + index / EIGHTS) + index % EIGHTS));
    }
    // Softmax ignores a vector that is taken from every key. Their mean over a few tokens removes the large channels.
    if (row < HEAD) {
        float sum = 0;
        if (part == 1) {
            UNROLLED for (int i = 0; i < SAMPLES; ++i)
                sum += widen<FLOAT16>(reinterpret_cast<const u16*>(read(u64(2 * i + 1) * args.tokens / (2 * SAMPLES)))[row], 0);
        }
        centre[row] = sum * (1.0f / SAMPLES);
    }
    wait_for_own_copies();
    __syncthreads();

    const Eight* own = reinterpret_cast<const Eight*>(staged + row * (EIGHTS | 1));
    Eight x[EIGHTS];
    UNROLLED for (int i = 0; i < EIGHTS; ++i) x[i] = own[i];
    const auto value = [&](int i) { return i < HEAD ? value_at(x[min(i / 8, EIGHTS - 1)], i % 8) - centre[min(i, HEAD - 1)] : 0.0f; };
    float peak = 0;
    UNROLLED for (int i = 0; i < HEAD; ++i) peak = larger(peak, fabsf(value(i)));
    if (part > 0) peak = block_peak<0>(peak);
    const float scale = larger(peak / (part == 2 ? 448.0f : 127.0f), 1e-15f), factor = 1 / scale;
    if (part == 0) args.query_scales[tile * 128 + row] = scale;
    else if (row == 0) args.tile_scales[tile * 2 + part - 1] = scale;

    asm volatile("" ::: "memory");  // or every centred value stays in a register
    UNROLLED for (int i = 0; i < 4 * EIGHTS; ++i) asm volatile("" : "+r"(x[i / 4].at[i % 4]));
    if (part < 2) {
        uint4* to = args.to[part] + tile * CHUNKS * 128 + (part ? row : row / 64 * CHUNKS * 64 + row % 64);
        const auto four = [&](int i) { return to_int8(value(i) * factor, value(i + 1) * factor, value(i + 2) * factor, value(i + 3) * factor); };
        UNROLLED for (int i = 0; i < CHUNKS; ++i) to[i * (part ? 128 : 64)] = {four(16 * i), four(16 * i + 4), four(16 * i + 8), four(16 * i + 12)};
    } else {
        // A thread of attend.cu holds the weights of keys 2t, 2t + 1, 2t + 8 and 2t + 9, and passes them as 4t to 4t + 3.
        u8* to = reinterpret_cast<u8*>(staged + row / 16 * (HEAD + 1)) + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
        UNROLLED for (int i = 0; i < HEAD; i += 2) {
            const u32 pair = to_fp8_pair<4>(value_at(x[i / 8], i % 8) * factor, value_at(x[i / 8], i % 8 + 1) * factor);
            to[16 * i] = pair, to[16 * i + 16] = pair >> 8;
        }
        __syncthreads();
        for (int i = row; i < 8 * HEAD; i += 128) args.to[2][tile * 8 * HEAD + i] = staged[i + i / HEAD];
    }
}
