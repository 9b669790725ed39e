// Split-KV attention over a paged cache, for up to TOKENS new tokens of each sequence, with their RoPE and their writes
// to the cache. Bound by reading the cache once.
//
// A part's queries that share a KV head are counted by token and then by head. A block takes QUERIES of them, and one
// split of the earlier keys. The first split also attends to the new tokens: to one in registers, and to several in shared
// memory.
#include "attention/paging.cuh"
#include "attention/split_kv.cuh"

static_assert(PAGE % 16 == 0 && (PAGE & (PAGE - 1)) == 0);

struct Arguments {
    LayerCache layer;
    Projected projected;
    const Part* parts;
    const int* tables;
    const u16* sinks;
    u32* out;
    Partial* partials;  // [a sequence's first part][KV head][query tile][split]
    u32* finished;      // the same without the splits
    int query_tiles, window;
};

constexpr int ROW_BYTES = HEAD_SIZE * ITEM_BYTES;

struct PagedShared {
    Shared common;
    alignas(16) u8 new_items[TOKENS > 1 ? 2 * TOKENS : 1][ROW_BYTES];  // the keys and then the values, as in the cache
    float new_scales[2 * TOKENS];
};
static_assert(sizeof(PagedShared) <= SHARED_BYTES && TOKENS <= 16);

// For the query of `token`, which sees no later one.
DEVICE void attend_to_new(Softmax& softmax, const PagedShared& shared, const u32* query, int token, int last_token, int window) {
    const auto own = [&](int i) { return min(softmax.own_key(0, i), last_token); };
    const auto key = [&](int i) {
        return Slice<4>(reinterpret_cast<const Slice<4>::Piece*>(shared.new_items[min(8 * i + softmax.g, last_token)]), softmax.t, 0);
    };
    const auto value = [&](int i) { return Slice<8>(reinterpret_cast<const Slice<8>::Piece*>(shared.new_items[TOKENS + own(i)]), softmax.g, 0); };
    const auto scale = [&](int i) { return shared.new_scales[i / 4 * TOKENS + own(i % 4)]; };
    softmax.update(query, key, value, scale, [&](int i) { return u32(token - softmax.own_key(0, i)) < window; });
}

// The bounds let a block of eight warps fit beside those of a GEMM.
constexpr bool NARROW = HEAD_SIZE <= 128 && THREADS == 256;
extern "C" __global__ void __launch_bounds__(NARROW ? 320 : THREADS, NARROW ? 2 : 1) paged_attention(const __grid_constant__ Arguments args) {
    PagedShared& paged = *reinterpret_cast<PagedShared*>(shared_memory);
    Shared& shared = paged.common;
    let_next_kernel_start();
    const LayerCache& layer = args.layer;
    const int units = KV_HEADS * args.query_tiles, part_index = blockIdx.x / units, unit = blockIdx.x % units;
    const int kv_head = unit / args.query_tiles, first_query = unit % args.query_tiles * QUERIES, warp = threadIdx.x / 32;

    // The parts and the earlier keys were written before this pass, so they are read while the kernel before still runs.
    const Part part = args.parts[part_index];
    const int own_queries = min(QUERIES, part.count * GROUP - first_query), split = part.split;
    const auto token_of = [&](int query) { return TOKENS == 1 ? 0 : (first_query + min(query, own_queries - 1)) / GROUP; };
    const auto head_of = [&](int query) { return kv_head * GROUP + (first_query + min(query, own_queries - 1)) % GROUP; };
    const int oldest = max(part.start + 1 - args.window, 0) / 16 * 16, seen = part.start - oldest;
    const int splits = max(min(ceil_div(seen + (TOKENS > 1) * 16, 2 * BLOCK_KEYS), part.splits), 1);  // new tokens take a warp's turn too
    if (own_queries <= 0 || split >= splits) {
        if (blockIdx.x == 0) wait_for_earlier_kernels();  // the next kernel waits only for this one
        return;
    }
    const int split_keys = ceil_div(ceil_div(seen, splits), 16) * 16, begin = oldest + split * split_keys;
    const u64 keys = layer.start(0, 0, kv_head), values = layer.start(1, 0, kv_head);
    const int* table = args.tables + part.table;
    Softmax softmax{layer.cache + keys * ROW_BYTES, layer.cache + values * ROW_BYTES, layer.scales + keys, layer.scales + values, 0, min(part.start, begin + split_keys), table};
    softmax.first_seen = part.start + token_of(softmax.g) + 1 - args.window;
    WarpStorage& storage = shared.warps[warp];
    softmax.look_up(begin + 16 * warp);
    UNROLLED for (int i = 0; i < STAGES; ++i) softmax.fetch(storage.tiles[i], begin + i * BLOCK_KEYS + 16 * warp);

    const int last_token = token_of(QUERIES);
    const bool caches = split == 0 && first_query + QUERIES >= part.count * GROUP;  // the last tile has every token
    const auto place_of = [&](int token) { return u32(table[(part.start + token) / PAGE]) * (KV_HEADS * PAGE) + (part.start + token) % PAGE; };
    const auto heads_of = [&](int token) { return TokenHeads(layer, args.projected, part.row + token, part.rope_start + token); };
    const int first_new = min(warp, last_token);
    u32 place = place_of(first_new);
    TokenHeads of_query = heads_of(token_of(warp)), of_new = heads_of(TOKENS == 1 ? 0 : first_new);
    wait_for_earlier_kernels();

    for (int item = threadIdx.x; GATED && item < own_queries * PAIRS; item += THREADS)
        cp_async(shared.gates + item, args.projected.query(part.row + token_of(item / PAIRS), head_of(item / PAIRS)) + PAIRS + item % PAIRS);
    if constexpr (TOKENS == 1) {
        of_query.sum_squares();
        UNROLLED for (int turn = 0; turn < ceil_div(QUERIES, WARPS); ++turn) {
            const int index = turn * WARPS + warp;
            if (index >= QUERIES) break;
            const Head query = of_query.query(head_of(index)), key = of_query.key(kv_head), value = of_query.value(kv_head);
            query.store<HALF>(shared.queries[index]);
            start_partial(shared.of_new_token[index], score_of(query.dot(key)), value, args.sinks, head_of(index));
            if (index == 0 && caches) key.store_in_cache(layer, keys + place), value.store_in_cache(layer, values + place);
        }
    } else {
        // All loads come before the first store, so that they are on their way together.
        of_query.sum_squares_in_warp(), of_new.sum_squares_in_warp();
        const auto summed = [&](int token) {
            TokenHeads heads = heads_of(token);
            heads.sum_squares_in_warp();
            return heads;
        };
        const int second_new = min(warp + WARPS, last_token);
        const TokenHeads of_second = summed(second_new);
        const Head first[3] = {of_new.key(kv_head), of_new.value(kv_head), of_query.query(head_of(warp))};
        const Head second[2] = {of_second.key(kv_head), of_second.value(kv_head)};
        const auto store_new = [&](int token, const Head& key, const Head& value) {
            const LayerCache in_shared{paged.new_items[0], paged.new_scales};
            key.store_in_cache(in_shared, token), value.store_in_cache(in_shared, TOKENS + token);
            if (!caches) return;
            if (token >= WARPS) place = place_of(token);
            key.store_in_cache(layer, keys + place), value.store_in_cache(layer, values + place);
        };
        if (warp <= last_token) store_new(warp, first[0], first[1]);
        if (warp + WARPS <= last_token) store_new(second_new, second[0], second[1]);
        _Pragma("unroll 1") for (int token = warp + 2 * WARPS; 2 * WARPS < TOKENS && split == 0 && token <= last_token; token += WARPS) {
            const TokenHeads heads = summed(token);
            store_new(token, heads.key(kv_head), heads.value(kv_head));
        }
        UNROLLED for (int turn = 0; turn < ceil_div(QUERIES, WARPS); ++turn) {
            const int index = turn * WARPS + warp;
            if (index >= QUERIES) break;
            (turn ? summed(token_of(index)).query(head_of(index)) : first[2]).store<HALF>(shared.queries[index]);
            start_partial(shared.of_new_token[index], NO_SCORE, Head{}, args.sinks, head_of(index));
        }
    }
    __syncthreads();

    const u32* query = shared.queries[min(softmax.g, QUERIES - 1)];
    if (TOKENS > 1 && split == 0 && warp == WARPS - 1) attend_to_new(softmax, paged, query, token_of(softmax.g), last_token, args.window);
    _Pragma("unroll 1") for (int first = begin + 16 * warp, round = 0; first < softmax.end; first += BLOCK_KEYS, ++round)
        softmax.accumulate(storage.tiles[round % STAGES], first, query);
    if constexpr (GATED) cp_async_wait();
    __syncwarp();
    softmax.store(storage.partial);
    __syncthreads();

    const auto result_of = [&](int item) -> u32& {
        return args.out[((part.row + token_of(item / PAIRS)) * HEADS + head_of(item / PAIRS)) * PAIRS + item % PAIRS];
    };
    const int first_unit = (part_index - split) * units;
    merge_splits(shared, own_queries, split, splits, args.partials + first_unit + unit * part.splits, args.finished + first_unit + unit, result_of);
}
