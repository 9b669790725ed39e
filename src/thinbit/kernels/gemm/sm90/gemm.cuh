// The warp-specialized kernel around every mainloop: a producer warp fills the pipeline, consumer warpgroups multiply,
// and `Epilogue` stores the result.
//
// A mainloop is a struct with the type `Accumulator`, and the functions `copy_weights`, `multiply` and `row_scale`. A
// GEMV has `stream_weights` and the type `Input` in place of the first.
#pragma once
#include "gemm/sm90/store.cuh"
#include "gemm/sm90/stream_k.cuh"

struct Arguments {
    Operands gemm;
    Epilogue epilogue;
    u8* workspace;  // for STREAM_K
};

// If x has fewer rows than a block, only those are copied. The rest hold anything, and their results are never stored.
DEVICE int stage_bytes(const Operands& gemm) {
    return X_BOXES * min(gemm.rows, BLOCK_M) * 128 + WARPGROUPS * TILES * TILE_BYTES + (X_GROUP_SCALES ? BLOCK_M * 4 : 0);
}

// `copy_weights` for the tiled layout.
DEVICE void copy_packed(const Operands& gemm, u8* to, const WeightTile& tile, int k, Barrier& landed, u64 policy, int count = 1) {
    const int down = tile.row(0) / 64;  // a tile past the end repeats the last, and is never stored
    bulk_copy(to, tile.weight.data + (u64(down) * ceil_div(gemm.inputs, 128) * HALVES + k) * TILE_BYTES, count * TILE_BYTES, landed, policy);
}

// The blocks of a multicast group take turns to fetch a box for all.
DEVICE void copy_inputs(const Operands& gemm, const Work& work, int k, int stage) {
    Barrier& landed = extras().full[stage];
    const int blocks = ((1 << MULTICAST) - 1) << split_k_rank() * MULTICAST;
    UNROLLED for (int box = 0; box < X_BOXES; ++box) {
        u8* to = shared().x[stage] + box * X_BOX_BYTES;
        const int column = k * STAGE_K + box * 128 / X_ITEM_BYTES;
        if constexpr (MULTICAST == 1) tma_load(to, gemm.x_map, column, work.m, landed, cache_policy(false));
        else if (u32(k * X_BOXES + box) % MULTICAST == multicast_rank()) tma_load_multicast(to, gemm.x_map, column, work.m, landed, blocks);
    }
    if constexpr (X_GROUP_SCALES) {  // stored as [group][row], with the rows padded to a multiple of 256
        const float* from = gemm.x_scales + u64(k) * (ceil_div(gemm.rows, 256) * 256) + work.m;
        bulk_copy(extras().x_scales[stage], from, BLOCK_M * 4, landed, cache_policy(false));
    }
}

template <class Mainloop> DEVICE void produce(const Operands& gemm, const TileScheduler& tiles) {
    const u64 policy = cache_policy(tiles.down == 1);
    const auto copy_weights = [&](const Work& work, int k, int stage) {
        extras().full[stage].arrive_expecting(stage_bytes(gemm));
        // Beside three warpgroups, the producer's 32 registers cannot hold every tile's address.
        _Pragma("unroll (WARPGROUPS == 3 ? 1 : 4)") for (int tile = 0; tile < WARPGROUPS * TILES; ++tile)
            Mainloop::copy_weights(gemm, shared().w(stage, tile), weight_tile(gemm, work.n + tile * 64), k, extras().full[stage], policy);
        if (BY_FRAGMENT && gemm.early_launch == 2 && k + 1 == work.end * HALVES) let_next_kernel_start();
    };
    // Weights do not depend on the kernel before this one, so the pipeline fills with them while that still runs.
    Work work = tiles.first();
    int early = min(STAGES, (work.end - work.begin) * HALVES);
    _Pragma("unroll 1") for (int stage = 0; stage < early; ++stage) copy_weights(work, work.begin * HALVES + stage, stage);
    prefetch(gemm.x_map);
    wait_for_earlier_kernels();
    if (gemm.early_launch == 0) let_next_kernel_start();

    PipelineState<1> pipeline;
    _Pragma("unroll 1") for (int turn = 0; tiles.find(turn, work); ++turn) {
        _Pragma("unroll 1") for (int k = work.begin * HALVES; k < work.end * HALVES; ++k, pipeline.advance()) {
            if (early > 0) --early;
            else pipeline.wait_until_empty(), copy_weights(work, k, pipeline.stage);
            copy_inputs(gemm, work, k, pipeline.stage);
        }
        if constexpr (REDUCES) break;
        if constexpr (BORROWED_BOXES > 0) pipeline.wait_until_empty(), extras().full[pipeline.stage].arrive(true), pipeline.advance();
    }
    // The rest of the multicast group arrives on our barriers until it is done, so this block must outlive that.
    if constexpr (MULTICAST > 1)
        for (int stage = 0; stage < STAGES; ++stage, pipeline.advance()) pipeline.wait_until_empty();
}

// TMA writes whole 16 bytes, and a box that hung over the end of one weight's columns would overwrite the next one's.
DEVICE bool takes_boxes(const Operands& gemm) {
    bool aligned = u64(gemm.y) % 16 == 0 && gemm.y_stride % 8 == 0;
    UNROLLED for (int i = 0; i < WEIGHTS; ++i) aligned &= gemm.weights[i].outputs % (PAIRED || i == WEIGHTS - 1 ? 8 : 64) == 0;
    return aligned;
}

// Runs a `FragmentEpilogue` on a block's tile. The consumer warps take the reduced fragments in turn, or each its own.
template <class Inner> struct ByFragment {
    static constexpr int TURNS = ceil_div(ceil_div(FRAGMENTS, SPLIT_K), CONSUMER_WARPS);
    // The registers hold the states of HELD turns, and beside a tall tile's accumulators only after the mainloop.
    static constexpr int HELD = TURNS < 8 ? TURNS : 8;
    static constexpr bool EARLY = TILES * BLOCK_M <= 64 || (WARPGROUPS == 1 && RESIDENT == 1 && TILES * BLOCK_M <= 128);
    const Inner& inner;
    typename Inner::State states[HELD];

    __device__ ByFragment(const Inner& inner, const Operands& gemm, const Work& work, const Thread& thread) : inner(inner) {
        UNROLLED for (int turn = 0; turn < (EARLY ? HELD : 0); ++turn) inner.prefetch(gemm, fragment(turn, gemm, work, thread), states[turn]);
    }

    DEVICE Fragment fragment(int turn, const Operands& gemm, const Work& work, const Thread& thread) {
        if constexpr (!IN_PLACE) return fragment_in(turn * CONSUMER_WARPS + thread.warp, gemm, work, thread);
        const WeightTile tile = own_tile(gemm, work, thread, turn * TERMS % TILES);
        return {work.m + turn * TERMS / TILES * 8 + thread.column, tile.column + thread.row, tile.count - thread.row};
    }

    __device__ void load(const Operands& gemm, const Work& work, const Thread& thread, Scaling&) {
        UNROLLED for (int turn = 0; turn < (EARLY ? HELD : 0); ++turn) inner.load(gemm, fragment(turn, gemm, work, thread), states[turn]);
    }

    template <class Values> DEVICE void store_by_tma(const Operands& gemm, const Work& work, const Thread& thread, Values values) {
        const auto finished = [=](int tile, int j) {
            float4 y[TERMS];
            UNROLLED for (int term = 0; term < TERMS; ++term) y[term] = values(tile + term, j);
            return Inner::value(y);
        };
        const auto send = [&](int n, int top, const u8* box) { send_box(gemm, weight_tile(gemm, n).column, work.m + top, box); };
        store_boxes(work, thread, box_of_floats(thread, finished), send);
    }

    template <class Values> __device__ void store(const Operands& gemm, Work work, const Thread& thread, Values values) {
        if constexpr (BLOCK_M > 32) work.m = unhoisted(work.m), work.n = unhoisted(work.n);
        if constexpr (BOXES > 0)
            if (takes_boxes(gemm)) return store_by_tma(gemm, work, thread, values);
        if constexpr (!IN_PLACE) scatter_partials(thread, values);
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
            const int slot = turn * CONSUMER_WARPS + thread.warp;
            if (!IN_PLACE && slot >= own_fragments()) break;
            UNROLLED for (int later = turn; later < turn + HELD && later < TURNS; ++later) {
                if (turn % HELD || (EARLY && turn == 0)) break;
                inner.prefetch(gemm, fragment(later, gemm, work, thread), states[later % HELD]);
                inner.load(gemm, fragment(later, gemm, work, thread), states[later % HELD]);
            }
            float4 y[TERMS];
            UNROLLED for (int term = 0; term < TERMS; ++term)
                y[term] = IN_PLACE ? values(turn * TERMS % TILES + term, turn * TERMS / TILES) : reduce(slot, term, thread);
            inner.store(gemm, fragment(turn, gemm, work, thread), states[turn % HELD], y);
        }
        if constexpr (IN_PLACE && X_ROW_SCALES) warpgroup_sync(thread.group);  // before the next tile's scales replace these
    }
};

template <class Any> DEVICE decltype(auto) for_tile(const Any& epilogue, const Operands& gemm, const Work& work, const Thread& thread) {
    if constexpr (BY_FRAGMENT) return ByFragment<Any>(epilogue, gemm, work, thread);
    else return epilogue;
}

template <class Mainloop> DEVICE void consume(const Arguments& args, const TileScheduler& tiles, const Thread& thread) {
    const Operands& gemm = args.gemm;
    Pipeline pipeline{thread.slice / DEPTH};
    Work work;
    _Pragma("unroll 1") for (int turn = PING_PONG ? thread.warpgroup : 0; tiles.find(turn, work); turn += TILES_AT_ONCE) {
        work.begin += thread.slice;
        work.followed = PING_PONG && tiles.has_turn(turn + 1);
        Scaling scaling(Mainloop{}, gemm, work, thread);
        auto&& epilogue = for_tile(args.epilogue, gemm, work, thread);
        if constexpr (GEMV) {
            const typename Mainloop::Input input(gemm, work, thread);
            wait_for_earlier_kernels();
            input.fetch(gemm, work, thread);
        } else {
            wait_for_earlier_kernels();
        }
        scaling.load(gemm, work, thread);
        epilogue.load(gemm, work, thread, scaling);
        typename Mainloop::Accumulator acc[TILES][ACCUMULATORS] = {};
        if (PING_PONG && turn > 0) pipeline.skip(tiles.stages), wait_for_turn(thread);
        Mainloop::multiply(gemm, work, thread, pipeline, acc);
        if constexpr (X_ROW_SCALES) cp_async_wait(), warpgroup_sync(thread.warpgroup);
        if constexpr (BORROWED_BOXES > 0) work.y_stage = pipeline.borrow();
        if (finishes_tile(args.workspace, tiles, work, thread, acc[0]))
            epilogue.store(gemm, work, thread, [&](int tile, int j) { return scaling(acc, tile, j, thread); });
        if constexpr (REDUCES) break;
    }
    if constexpr (BORROWED_BOXES > 0) pipeline.give_back();
    else if constexpr (BOXES > 0) wait_until_boxes_are_read<0>();
}

template <class Mainloop> DEVICE void run_gemm(const Arguments& args) {
    const Operands& gemm = args.gemm;
    if (gemm.early_launch == 1) let_next_kernel_start();
    const Thread thread;
    if (thread.warp == CONSUMER_WARPS && elected()) {
        UNROLLED for (int stage = 0; stage < STAGES; ++stage)
            extras().full[stage].init(1), extras().empty[stage].init(WARPS * DEPTH * (31 + MULTICAST));
        if constexpr (SPLIT_K > 1) extras().partials_arrived.init(1);
        if constexpr (GEMV) extras().zeros = {};
        if constexpr (STREAM_K) stream_k_share() = TileScheduler(gemm).share();
        fence_barrier_init();
    }
    __syncthreads();
    if (SPLIT_K > 1 && threadIdx.x == 0) extras().partials_arrived.arrive_expecting(own_fragments() * sizeof(partials()[0]));
    if constexpr (CLUSTER > 1) cluster_arrive_relaxed(), cluster_wait();

    if (thread.warpgroup == CONSUMER_WARPS / 4) {
        if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(WARPGROUPS * TILES_AT_ONCE == 2 ? 40 : 32));
        if (thread.warp == CONSUMER_WARPS && elected()) {
            const TileScheduler tiles(gemm);
            if constexpr (GEMV) Mainloop::stream_weights(gemm, tiles.first());
            else produce<Mainloop>(gemm, tiles);
        }
        __syncwarp();
        if constexpr (PARTIALS_REUSE_STAGES && CLUSTER > 1) cluster_arrive(), cluster_wait();
    } else {
        if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(WARPGROUPS * TILES_AT_ONCE == 2 ? 232 : 160));
        consume<Mainloop>(args, TileScheduler(gemm), thread);
    }
}

#define GEMM_KERNEL(name, Mainloop)                                                                                    \
    extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) name(const __grid_constant__ Arguments args) {     \
        run_gemm<Mainloop>(args);                                                                                      \
    }
