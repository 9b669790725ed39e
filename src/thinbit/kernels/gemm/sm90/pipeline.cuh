// How a GEMM is tiled, and the multi-stage pipeline in shared memory through which its operands stream.
//
// A block computes BLOCK_M rows of x against BLOCK_N rows of w. The weight is the tensor core's left operand, so
// BLOCK_M can be as small as 8. Each of WARPGROUPS consumer warpgroups takes TILES tiles of 64 weight rows, and one
// producer warp issues the TMA copies. A cluster is SPLIT_K multicast groups of MULTICAST blocks, which share x. Where
// one warpgroup dequantizes too slowly for memory, a block has SLICES sets of them, which take its stages in turn
// (sliced-K).
//
// In a GEMV, x stays in shared memory, and a stage holds a tile for every slice: small copies cost too much time.
#pragma once
#include "gemm/sm90/operands.cuh"

constexpr int BLOCK_N = WARPGROUPS * TILES * 64;
constexpr int WARPS = WARPGROUPS * 4;  // of one slice
constexpr int CONSUMER_WARPS = WARPS * SLICES;
constexpr int CLUSTER = SPLIT_K * MULTICAST;
constexpr int ACCUMULATORS = BLOCK_M / 2;  // of one thread for one tile
constexpr int DEPTH = GEMV ? SLICES : 1;   // how often a stage holds STAGE_K columns
constexpr int X_BOX_BYTES = BLOCK_M * 128;
constexpr int X_BOXES = STAGE_K * X_ITEM_BYTES / 128;

// Where a thread's accumulators lie: weight rows `row` and `row + 8` of each tile, and of every 8 rows of x the two
// from `column` on. `group` is its warpgroup within its slice.
struct Thread {
    int warp, warpgroup, slice, group, lane, row, column;

    __device__ Thread()
        : warp(__shfl_sync(~0u, threadIdx.x / 32, 0)), warpgroup(__shfl_sync(~0u, threadIdx.x / 128, 0)),
          slice(SLICES > 1 ? u32(warpgroup) / WARPGROUPS : 0), group(warpgroup - slice * WARPGROUPS),
          lane(threadIdx.x % 32), row(warp % 4 * 16 + lane / 4), column(lane % 4 * 2) {}

    // The tile's output feature that `row` (0) or `row + 8` (1) computes.
    __device__ int output(int half) const { return ADJACENT_OUTPUTS ? row + lane / 4 + half : row + half * 8; }
};

constexpr int CONSUMERS_BARRIER = 15;
DEVICE void consumers_sync() { asm volatile("bar.sync %0, %1;" ::"n"(CONSUMERS_BARRIER), "n"(CONSUMER_WARPS * 32) : "memory"); }
DEVICE int multicast_rank() { return blockIdx.x % MULTICAST; }
DEVICE int split_k_rank() { return blockIdx.x / MULTICAST % SPLIT_K; }

// One block's tile of y: where it starts in x and in w, and its range of K in stages.
struct Work {
    int m, n, begin, end;
    int y_stage;  // with BORROWED_BOXES, the stage that holds them
};

DEVICE WeightTile own_tile(const Operands& gemm, const Work& work, const Thread& thread, int tile) {
    return weight_tile(gemm, work.n + (thread.group * TILES + tile) * 64);
}

// Consecutive tiles walk down a band of x before they move along w, so that the running blocks share both through L2.
struct TileScheduler {
#if OPT_BAND
    static constexpr int BAND = OPT_BAND / BLOCK_M;
#else
    static constexpr int BAND = 2048 / BLOCK_M;
#endif
    int down, across, stages, last_m, batch_rows;

    __device__ explicit TileScheduler(const Operands& gemm)
        : down(BY_FRAGMENT && BLOCK_M <= 32 ? 1 : ceil_div(gemm.rows, BLOCK_M)), across(ceil_div(gemm.outputs, BLOCK_N * MULTICAST)),
          stages(ceil_div(gemm.inputs, STAGE_K)), last_m(max(gemm.rows - BLOCK_M, 0)), batch_rows(gemm.batch_rows) {
        if constexpr (BATCHED) down = gemm.rows / batch_rows * ceil_div(batch_rows, BLOCK_M);
        // TMA is slow to fill rows past the end with zeros, so the last block overlaps the one before it. Not under
        // the residual's epilogue, which adds to y.
        if constexpr (X_GROUP_SCALES) last_m = ceil_div(last_m, 4) * 4;  // their copy must start on 16 bytes
    }

    __device__ int count() const { return down * across; }

    __device__ Work operator[](int index) const {
        int m = 0, n = index;
        if (down > 1) {
            const u32 band = u32(index) / (BAND * across), top = band * BAND, place = index - top * across;
            const u32 height = min(BAND, int(down - top));
            m = top + place % height;
            n = band % 2 ? across - 1 - place / height : place / height;
        }
        const int rank = split_k_rank(), in_batch = ceil_div(batch_rows, BLOCK_M);
        m = BATCHED ? m / in_batch * batch_rows + m % in_batch * BLOCK_M : BY_FRAGMENT && !DIVIDES_BY_RMS ? m * BLOCK_M : min(m * BLOCK_M, last_m);
        return {m, (n * MULTICAST + multicast_rank()) * BLOCK_N, stages * rank / SPLIT_K, stages * (rank + 1) / SPLIT_K};
    }
};

// A tall tile's fragments go to their epilogue as they are, if each is complete in one warp.
constexpr bool IN_PLACE = BY_FRAGMENT && BLOCK_M > 32 && SPLIT_K * SLICES == 1 && TILES % TERMS == 0;
// With REDUCES, accumulators are summed in (distributed) shared memory, and a block has only one tile.
constexpr bool REDUCES = SPLIT_K > 1 || (BY_FRAGMENT && !IN_PLACE);
constexpr int FRAGMENTS_ACROSS = WARPS * TILES / TERMS, FRAGMENTS = FRAGMENTS_ACROSS * BLOCK_M / 8;
using Partials = float4[ceil_div(FRAGMENTS, SPLIT_K)][TERMS][SPLIT_K * SLICES][32];

// A warpgroup stages y in BOXES boxes for TMA. Those that have no room of their own borrow a stage, which the producer
// hands over empty after each tile. With room for the whole tile, no warp waits for L2 to accept a box.
constexpr int OWN_BOXES = BOXES - BORROWED_BOXES, BOX_BYTES = BOX_ROWS * 128;

struct Shared {
    u8 x[GEMV ? 1 : STAGES][GEMV ? ROW_BYTES : X_BOXES * X_BOX_BYTES];
    u8 boxes[WARPGROUPS * OWN_BOXES * BOX_BYTES + STAGES * WARPGROUPS * TILES * DEPTH * TILE_BYTES];  // of y, then of w
    u8 extras[EXTRA_BYTES];

    __device__ u8* y_box(int group, int index, int stage) {
        constexpr int IN_X = sizeof(x[0]) / BOX_BYTES;
        const int slot = (index - OWN_BOXES) * WARPGROUPS + group;
        if (index < OWN_BOXES) return boxes + (group * OWN_BOXES + index) * BOX_BYTES;
        return slot < IN_X ? x[stage] + slot * BOX_BYTES : w(stage, 0) + (slot - IN_X) * BOX_BYTES;
    }
    __device__ u8* w(int stage, int tile) { return boxes + WARPGROUPS * OWN_BOXES * BOX_BYTES + (stage * WARPGROUPS * TILES + tile) * DEPTH * TILE_BYTES; }
};

struct Extras {
    alignas(16) float x_scales[X_SCALE_COPIES ? X_SCALE_COPIES : 1][X_SCALE_COPIES ? BLOCK_M : 4];
    uint4 zeros;
    float inverse_rms[DIVIDES_BY_RMS ? BLOCK_M : 2];
    Barrier full[STAGES], empty[STAGES], partials_arrived;
    float4 partials[REDUCES && !PARTIALS_REUSE_STAGES ? sizeof(Partials) / 16 : 1];
};
static_assert(sizeof(Extras) <= EXTRA_BYTES && sizeof(Shared) == SHARED_BYTES);
static_assert(!PARTIALS_REUSE_STAGES || sizeof(Partials) <= SHARED_BYTES - EXTRA_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }
DEVICE Extras& extras() { return *reinterpret_cast<Extras*>(shared().extras); }

// A position in the pipeline. The producer and each consumer warp keep their own.
template <int STEP> struct PipelineState {
    static_assert(STAGES % STEP == 0);
    int stage = 0;
    u32 parity = 0;
    int borrowed = 0, due = 0;  // a stage that holds boxes of y, and after how many more it goes back

    __device__ int borrow() {
        if (due > 0) give_back();
        wait_until_full();
        borrowed = stage;
        advance();
        due = BORROWED_FOR;
        return borrowed;
    }
    __device__ void give_back() {
        wait_until_boxes_are_read<0>();
        __syncwarp();
        release(borrowed, threadIdx.x % 32);
        due = 0;
    }

    __device__ void advance() {
        if (BORROWED_BOXES > 0 && due > 0 && --due == 0) give_back();
        if ((stage += STEP) >= STAGES) stage -= STAGES, parity ^= 1;
    }
    __device__ int previous() const { return stage - STEP + (stage < STEP ? STAGES : 0); }
    __device__ void wait_until_full() const { extras().full[stage].wait(parity); }
    __device__ void wait_until_empty() const { extras().empty[stage].wait(parity ^ 1); }

    // Every lane of a slice releases the stage. Each warp also tells the rest of its multicast group, which writes to it.
    DEVICE void release(int stage, int lane, bool due = true) {
#if OPT_ONE_LANE
        if constexpr (MULTICAST > 1) extras().empty[stage].arrive_in(split_k_rank() * MULTICAST + lane % MULTICAST, due && lane < MULTICAST);
        else extras().empty[stage].arrive(due && lane == 0);
        return;
#endif
        extras().empty[stage].arrive(due);
        if constexpr (MULTICAST > 1)
            extras().empty[stage].arrive_in(split_k_rank() * MULTICAST + lane % MULTICAST, due && lane < MULTICAST && lane != multicast_rank());
    }
};
using Pipeline = PipelineState<SLICES / DEPTH>;
