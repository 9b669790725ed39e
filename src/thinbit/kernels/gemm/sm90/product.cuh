// The frame of every product: one warp copies operands into the ring, and the warpgroups multiply them.
//
// A kernel supplies a struct with the type `Sum`, and the functions `copy_weights`, `multiply` and `row_scale`. With
// ONE_ROW, `stream_weights` and `fetch_row` take the place of the first.
#pragma once
#include "gemm/sm90/by_image.cuh"
#include "gemm/sm90/fused.cuh"

// If x has fewer rows than a block, only those are copied. The rest hold anything, and their sums are never stored.
DEVICE int stage_bytes(const Arguments& args) {
    return X_BOXES * min(args.rows, BLOCK_M) * 128 + GROUPS * TILES * TILE_BYTES + (X_GROUP_SCALES ? BLOCK_M * 4 : 0);
}

// `copy_weights` for the tiled layout.
DEVICE void copy_unit(const Arguments& args, u8* to, const Strip& strip, int k, Barrier& landed, u64 policy, int count = 1) {
    const int tile = strip.row(0) / 64;  // a tile past the end repeats the last, and is never stored
    copy_bytes(to, strip.weight.units + (u64(tile) * ceil_div(args.inputs, 128) + k) * TILE_BYTES, count * TILE_BYTES, landed, policy);
}

// The blocks of a crew take turns to fetch a box for all.
DEVICE void copy_inputs(const Arguments& args, const Job& job, int k, int stage) {
    Barrier& landed = rest().full[stage];
    const int crew = ((1 << CREW) - 1) << part_of_k() * CREW;
    UNROLLED for (int box = 0; box < X_BOXES; ++box) {
        u8* to = shared().x[stage] + box * X_BOX_BYTES;
        const int column = k * STAGE_K + box * 128 / X_ITEM_BYTES;
        if constexpr (CREW == 1) copy_box(to, args.x, column, job.m, landed, cache_policy(false));
        else if (u32(k * X_BOXES + box) % CREW == place_in_crew()) copy_box_to_many(to, args.x, column, job.m, landed, crew);
    }
    if constexpr (X_GROUP_SCALES) {  // stored as [group][row], with the rows padded to a multiple of 256
        const float* from = args.x_scales + u64(k) * (ceil_div(args.rows, 256) * 256) + job.m;
        copy_bytes(rest().x_scales[stage], from, BLOCK_M * 4, landed, cache_policy(false));
    }
}

template <class Product> DEVICE void copy_operands(const Arguments& args, const Jobs& jobs) {
    const u64 policy = cache_policy(jobs.down == 1);
    const auto copy_weights = [&](const Job& job, int k, int stage) {
        rest().full[stage].arrive_expecting(stage_bytes(args));
        UNROLLED for (int tile = 0; tile < GROUPS * TILES; ++tile)
            Product::copy_weights(args, shared().w(stage, tile), strip_at(args, job.n + tile * 64), k, rest().full[stage], policy);
        if (FUSED && args.eager == 2 && k + 1 == job.end) let_next_kernel_start();
    };
    // Weights do not depend on the kernel before this one, so the ring fills with them while that still runs.
    const Job first = jobs[blockIdx.x / CLUSTER];
    int early = min(STAGES, first.end - first.begin);
    _Pragma("unroll 1") for (int stage = 0; stage < early; ++stage) copy_weights(first, first.begin + stage, stage);
    prefetch(args.x);
    wait_for_earlier_kernels();
    if (args.eager == 0) let_next_kernel_start();

    Place<1> ring;
    for (int index = blockIdx.x / CLUSTER; index < jobs.count(); index += gridDim.x / CLUSTER) {
        const Job job = jobs[index];
        for (int k = job.begin; k < job.end; ++k, ring.advance()) {
            if (early > 0) --early;
            else ring.wait_until_empty(), copy_weights(job, k, ring.stage);
            copy_inputs(args, job, k, ring.stage);
        }
        if constexpr (MEETS) break;
    }
    // The rest of the crew arrives on our barriers until it is done, so this block must outlive that.
    if constexpr (CREW > 1)
        for (int stage = 0; stage < STAGES; ++stage, ring.advance()) ring.wait_until_empty();
}

template <class Product> DEVICE void compute(const Arguments& args, const Jobs& jobs, const Thread& thread) {
    Ring ring{thread.team / DEPTH};
    for (int index = blockIdx.x / CLUSTER; index < jobs.count(); index += gridDim.x / CLUSTER) {
        Job job = jobs[index];
        job.begin += thread.team;
        Finish<Product> finish(args, job, thread);
        Choice<FUSED, FusedEnding, Choice<BY_IMAGE, ImageEnding, PlainEnding>::Type>::Type ending(args, job, thread);
        wait_for_earlier_kernels();
        if constexpr (ONE_ROW) Product::fetch_row(args, job, thread);
        finish.start(args, job, thread), ending.start(args, job, thread);
        typename Product::Sum sums[TILES][SUMS] = {};
        Product::multiply(args, job, thread, ring, sums);
        if constexpr (X_ROW_SCALES) wait_for_own_copies(), warpgroup_sync(thread.warpgroup);
        ending.store(args, job, thread, [&](int tile, int j) { return finish(sums, tile, j, thread); });
        if constexpr (MEETS) break;
    }
    if constexpr (BOXES > 0) wait_until_boxes_are_read<0>();
}

template <class Product> DEVICE void run_product(const Arguments& args) {
    if (args.eager == 1) let_next_kernel_start();
    const Jobs jobs(args);
    const Thread thread;
    if (thread.warp == WARPS * TEAMS && elected()) {
        UNROLLED for (int stage = 0; stage < STAGES; ++stage) rest().full[stage].init(1), rest().empty[stage].init(WARPS * DEPTH * (31 + CREW));
        if constexpr (SPLIT > 1) rest().delivered.init(1);
        if constexpr (ONE_ROW) rest().zeros = {};
        publish_barriers();
    }
    __syncthreads();
    if (SPLIT > 1 && threadIdx.x == 0) rest().delivered.arrive_expecting(chunks_owned_by(part_of_k()) * FACTORS * PARTS * 512);
    if constexpr (CLUSTER > 1) cluster_arrive_relaxed(), cluster_wait();

    if (thread.warpgroup == GROUPS * TEAMS) {
        if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 40 : 32));
        if (thread.warp == WARPS * TEAMS && elected()) {
            if constexpr (ONE_ROW) Product::stream_weights(args, jobs[blockIdx.x / CLUSTER]);
            else copy_operands<Product>(args, jobs);
        }
        __syncwarp();
        if constexpr (INBOX_IN_RING && CLUSTER > 1) cluster_arrive(), cluster_wait();
    } else {
        if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 232 : 160));
        compute<Product>(args, jobs, thread);
    }
}

#define PRODUCT_KERNEL(name, Product)                                                                                  \
    extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) name(const __grid_constant__ Arguments args) {     \
        run_product<Product>(args);                                                                                    \
    }
