// Split-KV attention over a paged cache, for up to TOKENS new tokens of each sequence, with their RoPE and their writes
// to the cache. Bound by reading the cache once.
//
// A part's queries that share a KV head are counted by token and then by head. A block takes QUERIES of them, and one
// split of the earlier keys. The first split also attends to the new tokens, which it has in shared memory.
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

struct PagedShared {
    Shared common;
    u32 new_keys[TOKENS][PAIRS], new_values[TOKENS][PAIRS];
};
static_assert(sizeof(PagedShared) <= SHARED_BYTES);

constexpr int QUERY_TURNS = ceil_div(QUERIES, WARPS);

// The new tokens up to the query's own, and the sink, make one partial result.
DEVICE void attend_to_new(const Arguments& args, PagedShared& shared, const Head& query, int index, int token, int head) {
    const float sink = SINKS ? to_float<FLOAT16>(args.sinks[head], 0) * LOG2_E : NO_SCORE;
    float scores[TOKENS], top = sink;
    UNROLLED for (int i = 0; i < TOKENS; ++i) {
        const float score = score_of(query.dot(Head::at(shared.new_keys[min(i, token)])));
        scores[i] = i <= token && token - i < args.window ? score : NO_SCORE;
        top = fmaxf(top, scores[i]);
    }
    Head sum = {};
    float total = SINKS ? exp2f(sink - top) : 0.0f;
    UNROLLED for (int i = 0; i < TOKENS; ++i) {
        const float weight = exp2f(scores[i] - top);
        const Head value = Head::at(shared.new_values[min(i, token)]);
        total += weight;
        UNROLLED for (int j = 0; j < 4 * TURNS; ++j) sum.values[j] += weight * value.values[j];
    }
    float2* own = shared.common.of_new_token[index];
    if (threadIdx.x % 32 == 0) own[PAIRS] = {top, total};
    UNROLLED for (int i = 0; i < 2 * TURNS; ++i)
        if (lane_holds(i / 2)) own[pair_index(i)] = {sum.values[2 * i], sum.values[2 * i + 1]};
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
    const int splits = max(min(ceil_div(seen, 2 * BLOCK_KEYS), part.splits), 1);
    if (own_queries <= 0 || split >= splits) {
        if (blockIdx.x == 0) wait_for_earlier_kernels();  // the next kernel waits only for this one
        return;
    }
    const int split_keys = ceil_div(ceil_div(seen, splits), 16) * 16, begin = oldest + split * split_keys;
    const u64 keys = layer.start(0, 0, kv_head), values = layer.start(1, 0, kv_head);
    const int* table = args.tables + part.table;
    constexpr int BYTES = HEAD_SIZE * ITEM_BYTES;
    Softmax softmax{layer.cache + keys * BYTES, layer.cache + values * BYTES, layer.scales + keys, layer.scales + values, 0, min(part.start, begin + split_keys), table};
    softmax.first_seen = part.start + token_of(softmax.g) + 1 - args.window;
    WarpStorage& storage = shared.warps[warp];
    softmax.look_up(begin + 16 * warp);
    UNROLLED for (int i = 0; i < STAGES; ++i) softmax.fetch(storage.tiles[i], begin + i * BLOCK_KEYS + 16 * warp);

    // The last warps take the new keys and values, since the first have queries.
    const int last_token = token_of(QUERIES), first_new = WARPS - 1 - warp;
    const auto place_of = [&](int token) { return u64(table[(part.start + token) / PAGE]) * (KV_HEADS * PAGE) + (part.start + token) % PAGE; };
    u64 place = place_of(min(first_new, last_token));
    TokenHeads of_query(layer, args.projected, part.row + token_of(warp), part.rope_start + token_of(warp));
    wait_for_earlier_kernels();

    for (int item = threadIdx.x; GATED && item < own_queries * PAIRS; item += THREADS)
        cp_async(shared.gates + item, args.projected.query(part.row + token_of(item / PAIRS), head_of(item / PAIRS)) + PAIRS + item % PAIRS);
    if constexpr (TOKENS == 1) of_query.sum_squares();
    else of_query.sum_squares_in_warp();
    const auto heads_of = [&](int token) {
        if constexpr (TOKENS == 1) return of_query;
        TokenHeads heads(layer, args.projected, part.row + token, part.rope_start + token);
        heads.sum_squares_in_warp();
        return heads;
    };
    Head queries[QUERY_TURNS];
    UNROLLED for (int turn = 0; turn < QUERY_TURNS; ++turn) {
        const int index = turn * WARPS + warp;
        if (index < QUERIES) queries[turn] = (turn ? heads_of(token_of(index)) : of_query).query(head_of(index));
    }
    _Pragma("unroll 1") for (int token = first_new; split == 0 && token <= last_token; token += WARPS) {
        const TokenHeads heads = heads_of(token);
        const Head key = heads.key(kv_head), value = heads.value(kv_head);
        key.store(paged.new_keys[token]), value.store(paged.new_values[token]);
        if (first_query + QUERIES < part.count * GROUP) continue;  // the last tile has every token
        if (token >= WARPS) place = place_of(token);
        key.store_in_cache(layer, keys + place), value.store_in_cache(layer, values + place);
    }
    UNROLLED for (int turn = 0; turn < QUERY_TURNS; ++turn)
        if (const int index = turn * WARPS + warp; index < QUERIES) queries[turn].store<HALF>(shared.queries[index]);
    __syncthreads();
    UNROLLED for (int turn = 0; turn < QUERY_TURNS; ++turn)
        if (const int index = turn * WARPS + warp; split == 0 && index < own_queries) attend_to_new(args, paged, queries[turn], index, token_of(index), head_of(index));

    _Pragma("unroll 1") for (int first = begin + 16 * warp, round = 0; first < softmax.end; first += BLOCK_KEYS, ++round)
        softmax.accumulate(storage.tiles[round % STAGES], first, shared.queries[min(softmax.g, QUERIES - 1)]);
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
