// For a prompt: turns queries and keys in place, and writes keys and values to the cache. A warp takes a head.
#include "decoding/heads.cuh"

struct Arguments {
    Layer layer;
    u32* qkv;
    const int* rows;  // of each token in the cache; -1 for padding
    const int* positions;
    u64 tokens;
};

extern "C" __global__ void __launch_bounds__(THREADS) rotate(const Arguments args) {
    wait_for_earlier_kernels();
    const u32 index = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, token = index / QKV_HEADS;
    if (token >= args.tokens) return;
    const int kv_head = int(index % QKV_HEADS) - HEADS, row = args.rows[token], position = args.positions[token];
    u32* own = args.qkv + u64(index) * (HEAD_SIZE / 2);
    Head head = Head::at(own);
    if (kv_head < KV_HEADS) {
        head = Turn(args.layer, position, kv_head >= 0)(head);
        __syncwarp();  // idle lanes read the last one's values
        head.store(own);
    }
    if (kv_head >= 0 && row >= 0) head.store_in_cache(args.layer, args.layer.start(kv_head / KV_HEADS, row, kv_head % KV_HEADS) + position);
}
