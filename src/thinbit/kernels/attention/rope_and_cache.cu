// For prefill: applies RoPE to queries and keys in place, and writes keys and values to the cache. A warp takes a head.
#include "attention/kv_heads.cuh"

struct Arguments {
    LayerCache layer;
    u32* qkv;
    const int* slots;  // each token's slot in the cache; -1 for padding
    const int* positions;
    u64 tokens;
};

extern "C" __global__ void __launch_bounds__(THREADS) rope_and_cache(const Arguments args) {
    wait_for_earlier_kernels();
    const u32 index = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, token = index / QKV_HEADS;
    if (token >= args.tokens) return;
    const int kv_head = int(index % QKV_HEADS) - HEADS, slot = args.slots[token], position = args.positions[token];
    u32* own = args.qkv + u64(index) * (HEAD_SIZE / 2);
    Head head = Head::at(own);
    if (kv_head < KV_HEADS) {
        head = Rope(args.layer, position, kv_head >= 0)(head);
        __syncwarp();  // idle lanes read the last one's values
        head.store(own);
    }
    if (kv_head >= 0 && slot >= 0) head.store_in_cache(args.layer, args.layer.start(kv_head / KV_HEADS, slot, kv_head % KV_HEADS) + position);
}
