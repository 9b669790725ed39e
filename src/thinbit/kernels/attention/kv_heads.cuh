// One head of one token, held by a warp: its QK-norm, its RoPE, and its place in the cache.
#pragma once

constexpr int HEADS = KV_HEADS * GROUP, QKV_HEADS = HEADS + 2 * KV_HEADS;
constexpr int ITEM_BYTES = FP8 ? 1 : 2;

// What both attention kernels know of a layer.
struct LayerCache {
    u8* cache;      // [keys or values][slot][head][length][HEAD_SIZE]
    float* scales;  // of an fp8 cache: one for each head of each token
    const u32* query_norm;
    const u32* key_norm;
    const float2* cos;  // [position][HEAD_SIZE / 2]
    const float2* sin;
    int slots, length;
    float epsilon;
    int window;

    // The index of a head's first token.
    __device__ u64 start(int values, int slot, int head) const { return u64((values * slots + slot) * KV_HEADS + head) * length; }
};

// RoPE rotates value i with value i + HEAD_SIZE / 2. A lane holds two neighbours of each half.
constexpr int QUARTER = HEAD_SIZE / 4;
DEVICE bool lane_holds() { return threadIdx.x % 32 < QUARTER; }
DEVICE int pair_index(int half) { return half * QUARTER + min(int(threadIdx.x % 32), QUARTER - 1); }

struct Head {
    float values[4];

    __device__ static Head at(const u32* from) {
        Head head;
        UNROLLED for (int i = 0; i < 4; ++i) head.values[i] = to_float<FLOAT16>(from[pair_index(i / 2)], i % 2);
        return head;
    }

    __device__ float dot(const Head& other) const {
        float sum = 0;
        UNROLLED for (int i = 0; i < 4; ++i) sum += values[i] * other.values[i];
        return sum_across_lanes(lane_holds() ? sum : 0);
    }

    template <bool HALF = FLOAT16> __device__ void store(u32* to) const {
        UNROLLED for (int half = 0; half < 2; ++half)
            if (lane_holds()) to[pair_index(half)] = to_halves<HALF>(values[2 * half], values[2 * half + 1]);
    }

    __device__ void store_in_cache(const LayerCache& layer, u64 token) const {
        if constexpr (FP8) {
            float amax = 0;
            UNROLLED for (int i = 0; i < 4; ++i) amax = fmaxf(amax, fabsf(values[i]));
            UNROLLED for (int step = 1; step < 32; step *= 2) amax = fmaxf(amax, __shfl_xor_sync(~0u, amax, step));
            const float scale = fmaxf(amax / 448, 1.17549435e-38f);
            if (threadIdx.x % 32 == 0) layer.scales[token] = scale;
            UNROLLED for (int half = 0; half < 2; ++half) {
                u16 pair;
                asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(values[2 * half + 1] / scale), "f"(values[2 * half] / scale));
                if (lane_holds()) reinterpret_cast<u16*>(layer.cache + token * HEAD_SIZE)[pair_index(half)] = pair;
            }
        } else {
            store(reinterpret_cast<u32*>(layer.cache + token * HEAD_SIZE * 2));
        }
    }
};

// QK-norm and RoPE of a query or a key. It reads nothing that a step's earlier kernels write.
struct Rope {
    Head norm_weight;
    float2 cos, sin;
    float epsilon;

    __device__ Rope(const LayerCache& layer, int position, bool of_key) : epsilon(layer.epsilon) {
        const u64 index = u64(position) * QUARTER + pair_index(0);
        cos = layer.cos[index], sin = layer.sin[index];
        if constexpr (QK_NORM) norm_weight = Head::at(of_key ? layer.key_norm : layer.query_norm);
    }

    __device__ Head operator()(Head head) const {
        float* v = head.values;
        if constexpr (QK_NORM) {
            const float factor = rsqrtf(head.dot(head) * (1.0f / HEAD_SIZE) + epsilon);
            UNROLLED for (int i = 0; i < 4; ++i) v[i] *= factor * norm_weight.values[i];
        }
        return {{v[0] * cos.x - v[2] * sin.x, v[1] * cos.y - v[3] * sin.y, v[2] * cos.x + v[0] * sin.x, v[3] * cos.y + v[1] * sin.y}};
    }
};
