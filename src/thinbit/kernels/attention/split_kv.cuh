// A block's attention of a few queries over one split of their keys, and the merging of all splits.
//
// Each warp takes 16 keys at a time. Scores are q @ k.T and the result is transposed, v.T @ p.T, so that the first MMA's
// output is already the second's operand. The last block to finish merges the splits, in a fixed order.
// The cache is paged unless PAGE is 0.
#pragma once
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
    // From a row whose pieces have their index XORed with `swizzle`.
    __device__ Slice(const Piece* row, int lane, int swizzle) {
        UNROLLED for (int i = 0; i < BYTES / PIECE; ++i) pieces[i] = row[i * LANES / 8 * 8 + ((i * LANES % 8 + lane) ^ swizzle)];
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

// With WHOLE_LINES, if a row is lines of 128 bytes, a warp fetches those instead, which is half again as fast. The staging
// buffers then hold the rows in order, and are swizzled so that neither slice's reads have bank conflicts.
constexpr int ROW_PIECES = HEAD_SIZE * ITEM_BYTES / 16;
constexpr bool COALESCED = WHOLE_LINES && ROW_PIECES % 8 == 0;
DEVICE int key_swizzle(int row) { return row % 2 * 4; }
DEVICE int value_swizzle(int row) { return row & 6; }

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
    int end;
    // In a paged cache: the sequence's pages, that of the next fetch, and the first key that this lane's query sees.
    const int* table;
    int next_page, first_seen;
    int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    float accumulators[STEPS][4] = {}, max_score = NO_SCORE, total = 0;

    __device__ int own_key(int first, int i) const { return first + i / 2 * 8 + 2 * t + i % 2; }

    // Keys past the end repeat the last, since what lies there may be NaN.
    __device__ int place_of(int key) const {
        if constexpr (PAGE > 0) return next_page * (KV_HEADS * PAGE) + (min(key, end - 1) & (PAGE - 1));
        else return min(key, end - 1) + (min(key, end - 1) >= new_place);
    }

    __device__ bool sees(int key) const { return key < end && (PAGE == 0 || key >= first_seen); }

    // Keys are fetched in order, 16 from one page at a time.
    __device__ void look_up(int first) {
        if (PAGE > 0 && first < end) next_page = __ldg(table + first / max(PAGE, 1));
    }

    template <int (*SWIZZLE)(int)> __device__ void fetch_rows(void* to, const u8* head, int first) const {
        using Piece = Vector<u32, 4>;
        UNROLLED for (int i = 0; i < 4; ++i) {
            const int row = 4 * i + lane / 8;
            const Piece* from = reinterpret_cast<const Piece*>(head) + u64(u32(place_of(first + row))) * ROW_PIECES + lane % 8;
            Piece* own = static_cast<Piece*>(to) + row * ROW_PIECES + (lane % 8 ^ SWIZZLE(row));
            UNROLLED for (int line = 0; line < ROW_PIECES; line += 8) cp_async<true>(own + line, from + line);
        }
    }

    __device__ void fetch(Tile& to, int first) {
        if (first < end) {
            if constexpr (COALESCED) {
                fetch_rows<key_swizzle>(to.keys, keys, first), fetch_rows<value_swizzle>(to.values, values, first);
            } else {
                UNROLLED for (int i = 0; i < 2; ++i) Slice<4>::fetch(to.keys[i], keys, place_of(first + 8 * i + g), t);
                UNROLLED for (int i = 0; i < 4; ++i) Slice<8>::fetch(to.values[i], values, place_of(own_key(first, i)), g);
            }
            UNROLLED for (int i = 0; i < (FP8 ? 8 : 0); ++i)
                cp_async(&to.scales[i][lane], (i < 4 ? key_scales : value_scales) + place_of(own_key(first, i % 4)));
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
        look_up(first + BLOCK_KEYS);
    }

    // With 16 keys. The functions give this lane's slices of those and of the values, its scales, and its mask.
    template <class Key, class Value, class Scale, class Sees> __device__ void update(const u32* query, Key key, Value value, Scale scale, Sees sees) {
        const Slice<4> k[2] = {key(0), key(1)};
        float scores[2][4] = {}, weights[4];
        UNROLLED for (int e = 0; e < HEAD_SIZE / 4; e += 4) {
            const uint2 q = *reinterpret_cast<const uint2*>(query + Slice<4>::place_of(e, t) / 2);
            UNROLLED for (int i = 0; i < 2; ++i)
                warp_mma<HALF>(scores[i], q.x, 0, q.y, 0, operand(k[i], e, k[i], e + 1), operand(k[i], e + 2, k[i], e + 3));
        }
        const float before = max_score;
        UNROLLED for (int i = 0; i < 4; ++i) {
            weights[i] = sees(i) ? score_of(scores[i / 2][i % 2] * (FP8 ? scale(i) : 1.0f)) : NO_SCORE;
            max_score = fmaxf(max_score, weights[i]);
        }
        UNROLLED for (int step = 1; step < 4; step *= 2) max_score = fmaxf(max_score, __shfl_xor_sync(~0u, max_score, step));
        const float rescale = exp2f(before - max_score), rescales[2] = {__shfl_sync(~0u, rescale, 8 * t), __shfl_sync(~0u, rescale, 8 * t + 4)};
        total *= rescale;
        UNROLLED for (int i = 0; i < 4; ++i) {
            total += weights[i] = exp2f(weights[i] - max_score);
            if constexpr (FP8) weights[i] *= scale(4 + i);
        }
        const Slice<8> v[4] = {value(0), value(1), value(2), value(3)};
        const u32 low = to_halves<HALF>(weights[0], weights[1]), high = to_halves<HALF>(weights[2], weights[3]);
        UNROLLED for (int step = 0; step < STEPS; ++step) {
            const int e = 2 * step;
            UNROLLED for (int i = 0; i < 4; ++i) accumulators[step][i] *= rescales[i % 2];
            warp_mma<HALF>(accumulators[step], operand(v[0], e, v[1], e), operand(v[0], e + 1, v[1], e + 1), operand(v[2], e, v[3], e),
                operand(v[2], e + 1, v[3], e + 1), low, high);
        }
    }

    __device__ void accumulate(Tile& tile, int first, const u32* query) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
        if constexpr (COALESCED) __syncwarp();
        const auto key = [&](int i) {
            return COALESCED ? Slice<4>(&tile.keys[0][0][0] + (8 * i + g) * ROW_PIECES, t, key_swizzle(g)) : Slice<4>(tile.keys[i]);
        };
        const auto value = [&](int i) {
            return COALESCED ? Slice<8>(&tile.values[0][0][0] + own_key(0, i) * ROW_PIECES, g, value_swizzle(2 * t)) : Slice<8>(tile.values[i]);
        };
        update(query, key, value, [&](int i) { return tile.scales[i][lane]; }, [&](int i) { return sees(own_key(first, i)); });
        if constexpr (COALESCED) __syncwarp();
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

// A new token and the head's sink make one partial result. With NO_SCORE it has no weight beside any other.
DEVICE void start_partial(float2* own, float score, const Head& value, const u16* sinks, int head) {
    const float sink = SINKS ? to_float<FLOAT16>(sinks[head], 0) * LOG2_E : NO_SCORE;
    const float top = SINKS ? fmaxf(score, sink) : score, weight = SINKS ? exp2f(score - top) : 1.0f;
    if (threadIdx.x % 32 == 0) own[PAIRS] = {top, SINKS ? weight + exp2f(sink - top) : 1.0f};
    UNROLLED for (int i = 0; i < 2 * TURNS; ++i)
        if (lane_holds(i / 2)) own[pair_index(i)] = {value.values[2 * i] * weight, value.values[2 * i + 1] * weight};
}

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

// Calls use(item, merged) for the block's first `items`. A thread has the loads of AT_ONCE of them on their way together.
template <int MAX_COUNT, int AT_ONCE, class Parts, class Use> DEVICE void merge_items(Parts parts, int count, int items, Use use) {
    _Pragma("unroll 1") for (int first = threadIdx.x; first < items; first += AT_ONCE * THREADS) {
        Merged all[AT_ONCE];
        UNROLLED for (int i = 0; i < AT_ONCE; ++i) {
            const int item = i ? min(first + i * THREADS, items - 1) : first;
            all[i] = merge<MAX_COUNT>(parts, count, item / PAIRS, item % PAIRS);
        }
        UNROLLED for (int i = 0; i < AT_ONCE; ++i)
            if (i == 0 || first + i * THREADS < items) use(first + i * THREADS, all[i]);
    }
}

// Once each warp has stored its partial result. result_of(query * PAIRS + pair) is that pair's place in the output.
// `partials` has one for each split, and `finished` is zero between launches.
template <class Result> DEVICE void merge_splits(const Shared& shared, int own_queries, int split, int splits, Partial* partials, u32* finished, Result result_of) {
    const auto finish = [&](int item, const Merged& all) {
        const u32 gates = GATED ? shared.gates[item] : 0;
        const auto divisor = [&](int half) { return all.max_and_total.y * (GATED ? 1 + __expf(-to_float<FLOAT16>(gates, half)) : 1.0f); };
        result_of(item) = to_halves<FLOAT16>(__fdividef(all.pair.x, divisor(0)), __fdividef(all.pair.y, divisor(1)));
    };
    const auto of_warp = [&](int i) -> const Partial& { return i < WARPS ? shared.warps[i].partial : shared.of_new_token; };
    const auto of_block = [&](int i) -> const Partial& { return partials[i]; };
    constexpr int AT_ONCE = PAGE > 0 && QUERIES * PAIRS > THREADS ? 2 : 1, FEW_SPLITS = MAX_SPLITS / 2;
    const int items = own_queries * PAIRS;
    merge_items<WARPS + 1, AT_ONCE>(of_warp, WARPS + (split == 0), items, [&](int item, const Merged& all) {
        if (splits == 1) finish(item, all);
        else partials[split][item / PAIRS][item % PAIRS] = all.pair;
        if (splits > 1 && item % PAIRS == 0) partials[split][item / PAIRS][PAIRS] = all.max_and_total;
    });
    if (splits == 1) return;
    __syncthreads();
    u32 before = ~0u;
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(finished), "r"(splits - 1) : "memory");
    if (!__syncthreads_or(before == splits - 1)) return;
    if (AT_ONCE > 1 && splits <= FEW_SPLITS) merge_items<FEW_SPLITS, AT_ONCE>(of_block, splits, items, finish);
    else merge_items<MAX_SPLITS, 1>(of_block, splits, items, finish);
}
