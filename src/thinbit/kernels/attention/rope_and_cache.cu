// For prefill: applies the norms and RoPE, and writes keys and values to the cache too. A warp takes a head at a time.
#include "attention/kv_heads.cuh"

struct Arguments {
    LayerCache layer;
    Projected projected;
    u32* out;          // [token][queries, keys and values][HEAD_SIZE]
    const int* slots;  // each token's slot in the cache; -1 for padding
    const int* positions;
    int tokens;
};

extern "C" __global__ void __launch_bounds__(THREADS) rope_and_cache(const __grid_constant__ Arguments args) {
    wait_for_earlier_kernels();
    const LayerCache& layer = args.layer;
    const int token = blockIdx.x / TOKEN_BLOCKS, slot = args.slots[token], position = args.positions[token];
    const bool overwritten = layer.length < args.tokens - token && args.slots[token + layer.length] == slot;
    TokenHeads heads(layer, args.projected, token, position);
    heads.sum_squares();
    for (int index = blockIdx.x % TOKEN_BLOCKS * (THREADS / 32) + threadIdx.x / 32; index < QKV_HEADS; index += TOKEN_BLOCKS * (THREADS / 32)) {
        const int kv_head = index - HEADS;
        const Head head = kv_head < 0 ? heads.query(index) : kv_head < KV_HEADS ? heads.key(kv_head) : heads.value(kv_head - KV_HEADS);
        head.store(args.out + (u64(token) * QKV_HEADS + index) * PAIRS);
        if (kv_head >= 0 && slot >= 0 && !overwritten)
            head.store_in_cache(layer, layer.start(kv_head / KV_HEADS, slot, kv_head % KV_HEADS) + position % layer.length);
    }
}
