// One head of one token, held by a warp: its norm, its RoPE, and its place in the cache.
#pragma once

constexpr int HEADS = KV_HEADS * GROUP, QKV_HEADS = HEADS + 2 * KV_HEADS, PAIRS = HEAD_SIZE / 2;
constexpr int ITEM_BYTES = FP8 ? 1 : 2;

// What both attention kernels know of a layer.
struct LayerCache {
    u8* cache;      // [keys or values][slot][head][position % length][HEAD_SIZE]. A paged cache's slots are its pages
    float* scales;  // of an fp8 cache: one for each head of each token
    const u32* query_norm;
    const u32* key_norm;
    const float2* cos;  // [position][ROTARY_SIZE / 2]
    const float2* sin;
    int slots, length;
    float epsilon;

    // The index of a head's first token.
    __device__ u64 start(int values, int slot, int head) const { return u64((values * slots + slot) * KV_HEADS + head) * length; }
};

// The outputs of the projections, in pairs of values. If GATED, a gate follows each head's query.
struct Projected {
    const u32 *queries, *keys, *values;
    int query_stride, kv_stride;  // between tokens

    __device__ const u32* query(int token, int head) const { return queries + u64(token) * query_stride + head * (GATED ? 2 : 1) * PAIRS; }
    __device__ const u32* key(int token, int head) const { return keys + u64(token) * kv_stride + head * PAIRS; }
    __device__ const u32* value(int token, int head) const { return values + u64(token) * kv_stride + head * PAIRS; }
};

// RoPE rotates value i with value i + ROTARY_SIZE / 2. A head is cut into quads, each of two pairs of neighbours that
// rotate with each other. Past ROTARY_SIZE, a quad is four neighbours. The lanes take the quads in turn.
constexpr int QUADS = HEAD_SIZE / 4, ROTARY_QUADS = ROTARY_SIZE / 4, TURNS = ceil_div(QUADS, 32);
DEVICE bool lane_holds(int turn) { return turn * 32 + threadIdx.x % 32 < QUADS; }
DEVICE int quad_of(int turn) { return min(int(turn * 32 + threadIdx.x % 32), QUADS - 1); }
// Where a lane's pair i lies in the head.
DEVICE int pair_index(int i) {
    const int quad = quad_of(i / 2);
    return quad < ROTARY_QUADS ? quad + i % 2 * ROTARY_QUADS : 2 * quad + i % 2;
}

struct Head {
    float values[4 * TURNS];

    __device__ static Head at(const u32* from) {
        Head head;
        UNROLLED for (int i = 0; i < 4 * TURNS; ++i) head.values[i] = to_float<FLOAT16>(from[pair_index(i / 2)], i % 2);
        return head;
    }

    __device__ float dot(const Head& other) const {
        float sum = 0;
        UNROLLED for (int i = 0; i < 4 * TURNS; ++i) sum += lane_holds(i / 4) ? values[i] * other.values[i] : 0;
        return sum_across_lanes(sum);
    }

    __device__ float inverse_rms(float epsilon) const { return rsqrtf(dot(*this) * (1.0f / HEAD_SIZE) + epsilon); }

    __device__ Head operator*(float factor) const {
        Head head;
        UNROLLED for (int i = 0; i < 4 * TURNS; ++i) head.values[i] = values[i] * factor;
        return head;
    }

    template <bool HALF = FLOAT16> __device__ void store(u32* to) const {
        UNROLLED for (int i = 0; i < 2 * TURNS; ++i)
            if (lane_holds(i / 2)) to[pair_index(i)] = to_halves<HALF>(values[2 * i], values[2 * i + 1]);
    }

    __device__ void store_in_cache(const LayerCache& layer, u64 token) const {
        if constexpr (FP8) {
            float amax = 0;
            UNROLLED for (int i = 0; i < 4 * TURNS; ++i) amax = fmaxf(amax, fabsf(values[i]));
            UNROLLED for (int step = 1; step < 32; step *= 2) amax = fmaxf(amax, __shfl_xor_sync(~0u, amax, step));
            const float scale = fmaxf(amax / 448, 1.17549435e-38f);
            if (threadIdx.x % 32 == 0) layer.scales[token] = scale;
            UNROLLED for (int i = 0; i < 2 * TURNS; ++i) {
                u16 pair;
                asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(values[2 * i + 1] / scale), "f"(values[2 * i] / scale));
                if (lane_holds(i / 2)) reinterpret_cast<u16*>(layer.cache + token * HEAD_SIZE)[pair_index(i)] = pair;
            }
        } else {
            store(reinterpret_cast<u32*>(layer.cache + token * HEAD_SIZE * 2));
        }
    }
};

// From one token's projections to its heads. The constructor reads nothing that a step's earlier kernels write.
struct TokenHeads {
    const LayerCache& layer;
    const Projected& from;
    int token;
    float2 cos[TURNS], sin[TURNS];
    Head norm_weights[2];
    float growth, inverse_rms[2];

    __device__ TokenHeads(const LayerCache& layer, const Projected& from, int token, int position) : layer(layer), from(from), token(token) {
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
            const u64 index = u64(position) * ROTARY_QUADS + quad_of(turn);
            cos[turn] = {1, 1}, sin[turn] = {0, 0};
            if (quad_of(turn) < ROTARY_QUADS) cos[turn] = layer.cos[index], sin[turn] = layer.sin[index];
        }
        if constexpr (QK_NORM && !NORMS_SPAN_HEADS) norm_weights[0] = Head::at(layer.query_norm), norm_weights[1] = Head::at(layer.key_norm);
        growth = GROWTH == 0 ? 1.0f : 1 + GROWTH * __logf(1 + position / GROWTH_PERIOD);
    }

    // The whole block calls it, before it asks for any head.
    __device__ void sum_squares() {
        if constexpr (NORMS_SPAN_HEADS) {
            __shared__ float of_warps[2][THREADS / 32];
            float squares[2] = {};
            UNROLLED for (int i = 0; i < 2; ++i) {
                const int pairs = (i ? KV_HEADS : HEADS) * PAIRS;
                UNROLLED for (int first = 0; first < pairs; first += THREADS) {
                    const u32 pair = first + threadIdx.x < pairs ? (i ? from.key(token, 0) : from.query(token, 0))[first + threadIdx.x] : 0;
                    UNROLLED for (int half = 0; half < 2; ++half) squares[i] += to_float<FLOAT16>(pair, half) * to_float<FLOAT16>(pair, half);
                }
            }
            UNROLLED for (int i = 0; i < 2; ++i)
                inverse_rms[i] = rsqrtf(sum_across_block(squares[i], of_warps[i]) * (1.0f / ((i ? KV_HEADS : HEADS) * HEAD_SIZE)) + layer.epsilon);
        }
    }

    // The same, for a warp that has a token of its own.
    __device__ void sum_squares_in_warp() {
        UNROLLED for (int i = 0; i < (NORMS_SPAN_HEADS ? 2 : 0); ++i) {
            const int count = i ? KV_HEADS : HEADS;
            float squares = 0;
            _Pragma("unroll 8") for (int at = threadIdx.x % 32; at < count * PAIRS; at += 32) {
                const u32 pair = (i ? from.key(token, 0) : from.query(token, 0))[at];
                UNROLLED for (int half = 0; half < 2; ++half) squares += to_float<FLOAT16>(pair, half) * to_float<FLOAT16>(pair, half);
            }
            inverse_rms[i] = rsqrtf(sum_across_lanes(squares) / (count * HEAD_SIZE) + layer.epsilon);
        }
    }

    __device__ Head query(int index) const { return rotated<0>(Head::at(from.query(token, index)), index) * growth; }
    __device__ Head key(int index) const { return rotated<1>(Head::at(from.key(token, index)), index); }
    __device__ Head value(int index) const {
        const Head head = Head::at(from.value(token, index));
        return NORMED_VALUES ? head * head.inverse_rms(layer.epsilon) : head;
    }

    template <int IS_KEY> __device__ Head rotated(Head head, int index) const {
        if constexpr (QK_NORM) {
            const Head weight = NORMS_SPAN_HEADS ? Head::at((IS_KEY ? layer.key_norm : layer.query_norm) + index * PAIRS) : norm_weights[IS_KEY];
            const float factor = NORMS_SPAN_HEADS ? inverse_rms[IS_KEY] : head.inverse_rms(layer.epsilon);
            UNROLLED for (int i = 0; i < 4 * TURNS; ++i) head.values[i] *= factor * (weight.values[i] + NORM_OFFSET);
        }
        Head result;
        UNROLLED for (int i = 0; i < 4 * TURNS; ++i) {
            const float c = i % 2 ? cos[i / 4].y : cos[i / 4].x, s = i % 2 ? sin[i / 4].y : sin[i / 4].x;
            result.values[i] = head.values[i] * c + head.values[i ^ 2] * (i & 2 ? s : -s);
        }
        return result;
    }
};
