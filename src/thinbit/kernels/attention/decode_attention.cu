// Split-KV attention for one new token in every slot, with its RoPE and its write to the cache. Bound by latency, and
// with thousands of tokens by reading the cache once.
//
// A block takes up to QUERIES query heads that share their keys, and one split of those keys; each warp takes 16 at a time.
// Scores are q @ k.T and the result is transposed, v.T @ p.T, so that the first MMA's output is already the
// second's operand. The last block of a head to finish merges the splits, in a fixed order.
#include "attention/kv_heads.cuh"

constexpr int WARPS = THREADS / 32, BLOCK_KEYS = WARPS * 16;
constexpr int HEAD_GROUPS = ceil_div(GROUP, QUERIES), STEPS = HEAD_SIZE / 16;
constexpr bool HALF = FLOAT16 && !FP8;  // weights times fp8's scales are too small for float16
constexpr float NO_SCORE = -1e30f, LOG2_E = 1.44269504f;

// From q @ k to the exponent of its weight, in base 2.
DEVICE float score_of(float product) {
    if constexpr (SOFT_CAP > 0) return tanhf(product * (SCALE / SOFT_CAP)) * (SOFT_CAP * LOG2_E);
    else return product * (SCALE * LOG2_E);
}

// For each query, the weighted sum of some values in pairs, and then the online softmax's maximum and sum.
using Partial = float2[QUERIES][PAIRS + 1];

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

// A lane's values of one key or value that LANES lanes share. They interleave pieces of up to 16 bytes. On its
// way from the cache, each piece waits in a staging buffer in shared memory that only this lane uses.
template <int LANES> struct Slice {
    static constexpr int BYTES = HEAD_SIZE * ITEM_BYTES / LANES, PIECE = BYTES % 16 == 0 ? 16 : BYTES % 8 == 0 ? 8 : 4;
    using Piece = Vector<u32, PIECE / 4>;
    using Staging = Piece[BYTES / PIECE][32];
    Piece pieces[BYTES / PIECE];

    DEVICE void fetch(Staging& staging, const u8* head, int token, int lane) {
        const Piece* from = reinterpret_cast<const Piece*>(head + u64(token) * (HEAD_SIZE * ITEM_BYTES)) + lane;
        UNROLLED for (int i = 0; i < BYTES / PIECE; ++i) cp_async<true>(&staging[i][threadIdx.x % 32], from + i * LANES);
    }
    __device__ Slice(const Staging& staging) {
        UNROLLED for (int i = 0; i < BYTES / PIECE; ++i) pieces[i] = staging[i][threadIdx.x % 32];
    }
    __device__ u32 word_of(int value) const {
        const int word = value * ITEM_BYTES / 4;
        return pieces[word / (PIECE / 4)].at[word % (PIECE / 4)];
    }
    DEVICE int place_of(int value, int lane) {
        constexpr int COUNT = PIECE / ITEM_BYTES;
        return (value / COUNT * LANES + lane) * COUNT + value % COUNT;
    }
};

// Value i of `low` and value j of `high`, as the tensor core takes them. e4m3's bits are moved to bfloat16's places.
template <class Slice> DEVICE u32 operand(const Slice& low, int i, const Slice& high, int j) {
    if constexpr (!FP8) return i != j ? low.word_of(i) : permute(low.word_of(i), high.word_of(j), i % 2 ? 0x7632 : 0x5410);
    u32 pair = permute(low.word_of(i), high.word_of(j), 0xC480 + i % 4 * 0x11 + j % 4 * 0x1100) << 4 & 0x87F087F0;
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x7B807B80), "r"(0x80008000));  // times 2^120
    return pair;
}

// The 16 keys and values that a warp takes at a time.
struct Tile {
    Slice<4>::Staging keys[2];
    Slice<8>::Staging values[4];
    float scales[FP8 ? 8 : 1][FP8 ? 32 : 4];  // of a lane's four keys, and of their values
};

// What a warp has in shared memory. Its partial result takes the place of its tiles.
union WarpStorage {
    Tile tiles[STAGES];
    Partial partial;
};
struct Shared {
    WarpStorage warps[WARPS];
    Partial of_new_token;
    alignas(16) u32 queries[QUERIES][PAIRS + 4];
    u32 gates[GATED ? QUERIES * PAIRS : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ __align__(16) u8 shared_memory[];

// One warp's online softmax over its keys. Lane 4g + t scores keys 2t, 2t + 1, 2t + 8 and 2t + 9 of each 16 for query g.
struct Softmax {
    const u8 *keys, *values;
    const float *key_scales, *value_scales;
    int new_place;  // in the ring. Keys are counted without it, since it holds the token that just left the window
    int end, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    float accumulators[STEPS][4] = {}, max_score = NO_SCORE, total = 0;

    __device__ int own_key(int first, int i) const { return first + i / 2 * 8 + 2 * t + i % 2; }

    // Keys past the end repeat the last, since what lies there may be NaN.
    __device__ int place_of(int key) const { return min(key, end - 1) + (min(key, end - 1) >= new_place); }

    __device__ void fetch(Tile& to, int first) const {
        if (first < end) {
            UNROLLED for (int i = 0; i < 2; ++i) Slice<4>::fetch(to.keys[i], keys, place_of(first + 8 * i + g), t);
            UNROLLED for (int i = 0; i < 4; ++i) Slice<8>::fetch(to.values[i], values, place_of(own_key(first, i)), g);
            UNROLLED for (int i = 0; i < (FP8 ? 8 : 0); ++i)
                cp_async(&to.scales[i][lane], (i < 4 ? key_scales : value_scales) + place_of(own_key(first, i % 4)));
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    __device__ void accumulate(Tile& tile, int first, const u32* query) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
        const Slice<4> k[2] = {tile.keys[0], tile.keys[1]};
        float scores[2][4] = {}, weights[4];
        UNROLLED for (int e = 0; e < HEAD_SIZE / 4; e += 4) {
            const uint2 q = *reinterpret_cast<const uint2*>(query + Slice<4>::place_of(e, t) / 2);
            UNROLLED for (int i = 0; i < 2; ++i)
                warp_mma<HALF>(scores[i], q.x, 0, q.y, 0, operand(k[i], e, k[i], e + 1), operand(k[i], e + 2, k[i], e + 3));
        }
        const float before = max_score;
        UNROLLED for (int i = 0; i < 4; ++i) {
            weights[i] = own_key(first, i) < end ? score_of(scores[i / 2][i % 2] * (FP8 ? tile.scales[i][lane] : 1.0f)) : NO_SCORE;
            max_score = fmaxf(max_score, weights[i]);
        }
        UNROLLED for (int step = 1; step < 4; step *= 2) max_score = fmaxf(max_score, __shfl_xor_sync(~0u, max_score, step));
        const float rescale = exp2f(before - max_score), rescales[2] = {__shfl_sync(~0u, rescale, 8 * t), __shfl_sync(~0u, rescale, 8 * t + 4)};
        total *= rescale;
        UNROLLED for (int i = 0; i < 4; ++i) {
            total += weights[i] = exp2f(weights[i] - max_score);
            if constexpr (FP8) weights[i] *= tile.scales[4 + i][lane];
        }
        const Slice<8> v[4] = {tile.values[0], tile.values[1], tile.values[2], tile.values[3]};
        const u32 low = to_halves<HALF>(weights[0], weights[1]), high = to_halves<HALF>(weights[2], weights[3]);
        UNROLLED for (int step = 0; step < STEPS; ++step) {
            const int e = 2 * step;
            UNROLLED for (int i = 0; i < 4; ++i) accumulators[step][i] *= rescales[i % 2];
            warp_mma<HALF>(accumulators[step], operand(v[0], e, v[1], e), operand(v[0], e + 1, v[1], e + 1), operand(v[2], e, v[3], e),
                operand(v[2], e + 1, v[3], e + 1), low, high);
        }
        fetch(tile, first + STAGES * BLOCK_KEYS);
    }

    __device__ void store(Partial& to) {
        UNROLLED for (int step = 1; step < 4; step *= 2) total += __shfl_xor_sync(~0u, total, step);
        if (t == 0 && g < QUERIES) to[g][PAIRS] = {max_score, total};
        UNROLLED for (int i = 0; i < 2 * STEPS; ++i) {
            const int step = i / 2, query = 2 * t + i % 2;
            if (query < QUERIES) to[query][Slice<8>::place_of(2 * step, g) / 2] = {accumulators[step][i % 2], accumulators[step][i % 2 + 2]};
        }
    }
};

struct Merged { float2 pair, max_and_total; };

template <int MAX_COUNT, class Parts> DEVICE Merged merge(Parts parts, int count, int query, int pair) {
    float2 pairs[MAX_COUNT], tails[MAX_COUNT];
    float max_score = NO_SCORE;
    UNROLLED for (int i = 0; i < MAX_COUNT; ++i) {
        pairs[i] = {0, 0}, tails[i] = {NO_SCORE, 0};
        if (i < count) pairs[i] = parts(i)[query][pair], tails[i] = parts(i)[query][PAIRS];
    }
    UNROLLED for (int i = 0; i < MAX_COUNT; ++i) max_score = fmaxf(max_score, tails[i].x);
    Merged all{{0, 0}, {max_score, 0}};
    UNROLLED for (int i = 0; i < MAX_COUNT; ++i) {
        const float rescale = exp2f(tails[i].x - max_score);
        all.pair.x += pairs[i].x * rescale, all.pair.y += pairs[i].y * rescale, all.max_and_total.y += tails[i].y * rescale;
    }
    return all;
}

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
        // The new token and the sink make one partial result.
        const float sink = SINKS ? to_float<FLOAT16>(args.sinks[head], 0) * LOG2_E : NO_SCORE;
        const float score = score_of(query.dot(key)), top = SINKS ? fmaxf(score, sink) : score, weight = SINKS ? exp2f(score - top) : 1.0f;
        float2* own = shared.of_new_token[index];
        if (threadIdx.x % 32 == 0) own[PAIRS] = {top, SINKS ? weight + exp2f(sink - top) : 1.0f};
        UNROLLED for (int i = 0; i < 2 * TURNS; ++i)
            if (lane_holds(i / 2)) own[pair_index(i)] = {value.values[2 * i] * weight, value.values[2 * i + 1] * weight};
        if (index == 0 && split == 0 && head_group == 0) key.store_in_cache(layer, keys + new_place), value.store_in_cache(layer, values + new_place);
    }
    __syncthreads();
    _Pragma("unroll 1") for (int first = begin + 16 * warp, round = 0; first < softmax.end; first += BLOCK_KEYS, ++round)
        softmax.accumulate(storage.tiles[round % STAGES], first, shared.queries[min(softmax.g, QUERIES - 1)]);
    if constexpr (GATED) cp_async_wait();
    __syncwarp();
    softmax.store(storage.partial);
    __syncthreads();

    const auto finish = [&](int item, const Merged& all) {
        const u32 gates = GATED ? shared.gates[item] : 0;
        const auto divisor = [&](int half) { return all.max_and_total.y * (GATED ? 1 + __expf(-to_float<FLOAT16>(gates, half)) : 1.0f); };
        args.out[(slot * HEADS + first_query) * PAIRS + item] = to_halves<FLOAT16>(__fdividef(all.pair.x, divisor(0)), __fdividef(all.pair.y, divisor(1)));
    };
    Partial* partials = args.partials + unit * args.splits;
    const auto of_warp = [&](int i) -> const Partial& { return i < WARPS ? shared.warps[i].partial : shared.of_new_token; };
    const auto of_block = [&](int i) -> const Partial& { return partials[i]; };
    _Pragma("unroll 1") for (int item = threadIdx.x; item < own_queries * PAIRS; item += THREADS) {
        const Merged all = merge<WARPS + 1>(of_warp, WARPS + (split == 0), item / PAIRS, item % PAIRS);
        if (splits == 1) finish(item, all);
        else partials[split][item / PAIRS][item % PAIRS] = all.pair;
        if (splits > 1 && item % PAIRS == 0) partials[split][item / PAIRS][PAIRS] = all.max_and_total;
    }
    if (splits == 1) return;
    __syncthreads();
    u32 before = ~0u;
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(args.finished + unit), "r"(splits - 1) : "memory");
    if (!__syncthreads_or(before == splits - 1)) return;
    _Pragma("unroll 1") for (int item = threadIdx.x; item < own_queries * PAIRS; item += THREADS)
        finish(item, merge<MAX_SPLITS>(of_block, splits, item / PAIRS, item % PAIRS));
}
