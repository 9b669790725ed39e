// Split-KV attention for one new token in every slot, with its RoPE and its write to the cache. Bound by latency, and
// with thousands of tokens by reading the cache once.
//
// A block takes up to QUERIES query heads that share their keys, and one split of those keys.
#include "attention/split_kv.cuh"

struct Arguments {
    LayerCache layer;
    Projected projected;
    const int* positions;
    const u16* sinks;
    u32* out;
    Partial* partials;
    u32* finished;  // for each slot and head group; zero between launches
    int splits;
};

// The bounds hold smaller heads to 96 registers, so that a block fits beside those of a GEMM.
extern "C" __global__ void __launch_bounds__(HEAD_SIZE <= 128 ? 320 : THREADS, HEAD_SIZE <= 128 ? 2 : 1) decode_attention(const __grid_constant__ Arguments args) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
    let_next_kernel_start();
    const LayerCache& layer = args.layer;
    const int units = layer.slots * KV_HEADS * HEAD_GROUPS, unit = blockIdx.x % units, split = blockIdx.x / units;
    const int slot = unit / (KV_HEADS * HEAD_GROUPS), kv_head = unit / HEAD_GROUPS % KV_HEADS, head_group = unit % HEAD_GROUPS;
    const int warp = threadIdx.x / 32, own_queries = min(QUERIES, GROUP - QUERIES * head_group), first_query = kv_head * GROUP + QUERIES * head_group;

    // The position and the cache were written by earlier steps, so they are read while the kernel before still runs.
    const int position = args.positions[slot], seen = min(position, layer.length - 1), new_place = position % layer.length;
    const int splits = max(min(ceil_div(seen, 2 * BLOCK_KEYS), args.splits), 1);
    if (split >= splits) return;
    const int split_keys = ceil_div(ceil_div(seen, splits), 16) * 16, begin = split * split_keys;
    const u64 keys = layer.start(0, slot, kv_head), values = layer.start(1, slot, kv_head);
    constexpr int BYTES = HEAD_SIZE * ITEM_BYTES;
    Softmax softmax{layer.cache + keys * BYTES, layer.cache + values * BYTES, layer.scales + keys, layer.scales + values, new_place, min(seen, begin + split_keys)};
    TokenHeads heads(layer, args.projected, slot, position);
    WarpStorage& storage = shared.warps[warp];
    UNROLLED for (int i = 0; i < STAGES; ++i) softmax.fetch(storage.tiles[i], begin + i * BLOCK_KEYS + 16 * warp);
    const int beyond = begin + STAGES * BLOCK_KEYS;  // the keys that do not fit the pipeline yet can wait in L2
    for (int byte = threadIdx.x * 64; byte < min(softmax.end - beyond, BLOCK_KEYS / 2) * BYTES; byte += THREADS * 64) {
        const u64 offset = u64(beyond) * BYTES + byte;
        asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(softmax.keys + offset), "l"(softmax.values + offset));
    }
    wait_for_earlier_kernels();

    for (int item = threadIdx.x; GATED && item < own_queries * PAIRS; item += THREADS)
        cp_async(shared.gates + item, args.projected.query(slot, first_query + item / PAIRS) + PAIRS + item % PAIRS);
    heads.sum_squares();
    UNROLLED for (int turn = 0; turn < ceil_div(QUERIES, WARPS); ++turn) {
        const int index = turn * WARPS + warp, head = first_query + min(index, own_queries - 1);
        if (index >= QUERIES) break;
        const Head query = heads.query(head), key = heads.key(kv_head), value = heads.value(kv_head);
        query.store<HALF>(shared.queries[index]);
        start_partial(shared.of_new_token[index], score_of(query.dot(key)), value, args.sinks, head);
        if (index == 0 && split == 0 && head_group == 0) key.store_in_cache(layer, keys + new_place), value.store_in_cache(layer, values + new_place);
    }
    __syncthreads();
    _Pragma("unroll 1") for (int first = begin + 16 * warp, round = 0; first < softmax.end; first += BLOCK_KEYS, ++round)
        softmax.accumulate(storage.tiles[round % STAGES], first, shared.queries[min(softmax.g, QUERIES - 1)]);
    if constexpr (GATED) cp_async_wait();
    __syncwarp();
    softmax.store(storage.partial);
    __syncthreads();

    const auto result_of = [&](int item) -> u32& { return args.out[(slot * HEADS + first_query) * PAIRS + item]; };
    merge_splits(shared, own_queries, split, splits, args.partials + unit * args.splits, args.finished + unit, result_of);
}
