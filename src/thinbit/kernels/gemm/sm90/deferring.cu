// y = dequantize(x) @ dequantize(w).T for many rows of 8-bit x and w, with row scales and without promotion. Bound by
// the tensor cores.
//
// All blocks finish a tile at about the same time, and L2 takes longer to accept their results than they take to
// compute them. So a finished tile stays in registers as 16-bit floats, and is stored box by box during the next one.
#include "gemm/sm90/gemm.cuh"

struct Deferring {
    using Accumulator = Choice<INTEGER, int, float>::Type;

    DEVICE void copy_weights(const Operands&, u8* to, const WeightTile& w_tile, int k, Barrier& landed, u64 policy) {
        tma_load(to, w_tile.weight.codes, k * 128, w_tile.first, landed, policy);
    }

    DEVICE float row_scale(const Weight& weight, int n) { return weight.scales[n * weight.scale_stride]; }
};

struct FinishedTile {
    u32 pairs[TILES][BLOCK_M / 8][2];
    int m, n, stored = BOXES_IN_TILE;

    __device__ bool is_stored() const { return stored == BOXES_IN_TILE; }

    __device__ void store_next_box(const Operands& gemm, const Thread& thread) {
        const bool leader = threadIdx.x % 128 == 0;
        u8* buffer = shared().y_box(thread.group, 0, 0);
        if (leader) wait_until_boxes_are_read<0>();
        warpgroup_sync(thread.group);
        const auto fill = box_of_pairs(thread, [&](int tile, int j) { return uint2{pairs[tile][j][0], pairs[tile][j][1]}; });
        UNROLLED for (int box = 0; box < BOXES_IN_TILE; ++box)
            if (stored == box) fill(buffer, box % TILES, box_top(box));
        fence_async_proxy();
        warpgroup_sync(thread.group);
        if (leader) tma_store(gemm.y_map, n + (thread.group * TILES + stored % TILES) * 64, m + box_top(stored), buffer);
        ++stored;
    }
};

template <> __device__ __forceinline__ void consume<Deferring>(const Arguments& args, const TileScheduler& tiles, const Thread& thread) {
    const Operands& gemm = args.gemm;
    const int interval = max(min(OPT_INTERVAL, tiles.stages / BOXES_IN_TILE), 1);  // in stages, between two boxes
    Pipeline pipeline;
    FinishedTile finished;
    wait_for_earlier_kernels();
    for (int index = blockIdx.x / CLUSTER; index < tiles.count(); index += gridDim.x / CLUSTER) {
        Deferring::Accumulator acc[TILES][ACCUMULATORS];
        const auto issue = [&](bool accumulate) {
            pipeline.wait_until_full();
            const Descriptor x(shared().x[pipeline.stage]), w(shared().w(pipeline.stage, thread.group * TILES));
            mma_begin();
            UNROLLED for (int i = 0; i < 4 * TILES; ++i)
                mma(acc[i % TILES], w.at(i % TILES * TILE_BYTES + i / TILES * 32), x.at(i / TILES * 32), 0, accumulate || i >= TILES);
            mma_commit();
            pipeline.advance();
        };
        UNROLLED for (int i = 0; i < TILES; ++i) pin(acc[i]);
        issue(false);
        const Work work = tiles[index];
        Scaling scaling(Deferring{}, gemm, work, thread);
        warpgroup_sync(thread.group);  // the last tile's scales of x have been read
        scaling.load(gemm, work, thread);
        int due = 1;
        _Pragma("unroll 1") for (int k = 1; k < tiles.stages; ++k) {
            const int previous = pipeline.previous();
            if constexpr (OPT_LAG) issue(true), mma_wait<1>(), Pipeline::release(previous, thread.lane);
            else mma_wait<0>(), Pipeline::release(previous, thread.lane), issue(true);
            if (k == due && !finished.is_stored()) finished.store_next_box(gemm, thread), due += interval;
        }
        _Pragma("unroll 1") while (!finished.is_stored()) finished.store_next_box(gemm, thread);
        cp_async_wait(), warpgroup_sync(thread.group);
        mma_wait<0>();
        UNROLLED for (int i = 0; i < TILES; ++i) pin(acc[i]);
        Pipeline::release(pipeline.previous(), thread.lane);
        const auto values = [&](int tile, int j) { return scaling(acc, tile, j, thread); };
        if (index + gridDim.x / CLUSTER >= tiles.count()) {
            store_tile(gemm, work, thread, values, [](float4 y) { return y; });
            break;
        }
        UNROLLED for (int i = 0; i < TILES * BLOCK_M / 8; ++i) {
            const float4 y = values(i % TILES, i / TILES);
            finished.pairs[i % TILES][i / TILES][0] = to_halves<FLOAT16>(y.x, y.y);
            finished.pairs[i % TILES][i / TILES][1] = to_halves<FLOAT16>(y.z, y.w);
        }
        finished.m = work.m, finished.n = work.n, finished.stored = 0;
    }
    wait_until_boxes_are_read<0>();
}

GEMM_KERNEL(deferring, Deferring)
