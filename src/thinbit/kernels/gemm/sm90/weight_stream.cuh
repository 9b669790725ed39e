// The producer of a mainloop whose consumers fetch x themselves.
#pragma once
#include "gemm/sm90/gemm.cuh"

struct WeightStream {
    // Memory serves requests in order. With more on their way than it needs to stay busy, the kernel before this one
    // would wait microseconds for each input and each cold instruction, so a block has only `in_flight_kb` under way.
    DEVICE void stream_weights(const Operands& gemm, const Work& work) {
        const u64 policy = cache_policy(true);
        const int allowed = min(max(gemm.in_flight_kb * 1024 / (WARPGROUPS * TILES * DEPTH * TILE_BYTES), 1), STAGES);
        PipelineState<1> pipeline, oldest;
        _Pragma("unroll 1") for (int k = work.begin; k < work.end; k += DEPTH, pipeline.advance()) {
            if (k >= work.begin + allowed * DEPTH) oldest.wait_until_full(), oldest.advance();
            pipeline.wait_until_empty();
            const int count = min(DEPTH, work.end - k);
            Barrier& landed = extras().full[pipeline.stage];
            landed.arrive_expecting(WARPGROUPS * TILES * count * TILE_BYTES);
            UNROLLED for (int tile = 0; tile < WARPGROUPS * TILES; ++tile)
                copy_packed(gemm, shared().w(pipeline.stage, tile), weight_tile(gemm, work.n + tile * 64), k, landed, policy, count);
        }
        if (gemm.early_launch == 2) let_next_kernel_start();
    }
};
