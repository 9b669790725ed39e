// Keys and values to `KeyTile`s. A block takes either of one tile, and a thread 8 channels of the 4 keys that share a word of
// values. Bound by memory.
//
// A key past the end repeats the last one, so that it raises no maximum, and counts for nothing.
#include "attention/diffusion_fp8.cuh"
#include "gemm/sm90/bounded_scale.cuh"

struct Arguments {
    Tokens kv[2];
    const int* key_counts;
    const HeadStatistics* statistics;
    KeyTile* tiles;
    int heads, keys;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) quantize_kv(const __grid_constant__ Arguments args) {
    let_next_kernel_start();
    const u32 tiles = ceil_div(args.keys, KEYS), head = own_row() % args.heads, of_values = own_row() / args.heads % 2;
    const u32 index = own_row() / args.heads / 2 % tiles, batch = own_row() / args.heads / 2 / tiles;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, word = warp / STEPS * 8 + lane % 8, eight = warp % STEPS * 4 + lane / 8;
    const int own = min(eight, HEAD / 8 - 1);
    const auto key = [&](int i) { return word / 4 * 16 + word % 4 * 2 + i / 2 * 8 + i % 2; };
    wait_for_earlier_kernels();
    const int last = (args.key_counts ? args.key_counts[batch] : args.keys) - 1 - int(index) * KEYS;
    if (last < 0) return;
    Eight given[4];
    UNROLLED for (int i = 0; i < 4; ++i) given[i] = args.kv[of_values].row(batch, index * KEYS + min(key(i), last))[head * (HEAD / 8) + own];
    const HeadStatistics& statistics = args.statistics[batch * args.heads + head];
    const auto channels = [&](const float* of) { return reinterpret_cast<const Vector<float, 8>*>(of)[own]; };
    const auto mean = channels(statistics.key_mean), balance = channels(statistics.balance);
    float smoothed[4][8], amax = 0;
    UNROLLED for (int j = 0; j < 8; ++j) {
        const float less = of_values ? 0 : mean.at[j], inverse = of_values ? 1 : __fdividef(1, balance.at[j]);
        UNROLLED for (int i = 0; i < 4; ++i) amax = larger(amax, fabsf(smoothed[i][j] = (value_at(given[i], j) - less) * inverse));
    }
    const float scale = scale_for(block_amax<0>(amax), of_values ? 448 : 127), factor = eight == own ? __fdividef(1, scale) : 0;
    UNROLLED for (int i = 0; i < 32; ++i) smoothed[i / 8][i % 8] *= factor;

    KeyTile& tile = args.tiles[u64(batch * args.heads + head) * tiles + index];
    const auto store_word = [&](int row, u32 codes) { *reinterpret_cast<u32*>(tile.v + swizzled<KEYS>(row, 4 * word)) = codes; };
    if (eight < 4 && word % 2 == of_values) store_word(HEAD + 2 * eight + 1, as_bits(scale));
    if (!of_values) {
        UNROLLED for (int i = 0; i < 4; ++i) *reinterpret_cast<u64*>(tile.k + swizzled<KEY_BYTES>(key(i), 8 * eight)) = to_codes(smoothed[i]);
        return;
    }
    u32 exists = 0;
    UNROLLED for (int i = 0; i < 4; ++i) exists |= key(i) <= last ? 0xFFu << 8 * i : 0;
    UNROLLED for (int j = 0; j < 8; ++j)
        if (eight == own) store_word(8 * eight + j, four_codes(smoothed[0][j], smoothed[1][j], smoothed[2][j], smoothed[3][j]) & exists);
    if (eight < 4) store_word(HEAD + 2 * eight, 0x38383838 & exists);
}
