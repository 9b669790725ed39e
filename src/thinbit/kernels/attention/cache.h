// A block's KV cache on a CPU, as llm/kv_cache.py lays it out.
#pragma once

typedef struct Cache Cache;
struct Cache {
    Array items;  // a row for each of [keys or values, slot, head, place]
    float* scales;  // of those rows, in E4M3
    int slots, kv_heads, length, size;
};

// As in paging.cuh. A paged cache's slots are its pages.
typedef struct Part Part;
struct Part {
    int row, count, start, table, rope_start, split, splits, unused;
};

enum { KEYS, VALUES };

INLINE size_t first_place(const Cache* cache, int side, int slot, int head) {
    return (((size_t)side * cache->slots + slot) * cache->kv_heads + head) * cache->length;
}

// One of q, k, v or the gates: [token, head, head size], in float32.
typedef struct Heads Heads;
struct Heads {
    float* data;
    u64 token_stride, head_stride;
};

INLINE float* head_at(Heads heads, int token, int head) { return heads.data + token * heads.token_stride + head * heads.head_stride; }
