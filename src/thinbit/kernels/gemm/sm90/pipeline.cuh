// How a GEMM is tiled, and the multi-stage pipeline in shared memory through which its operands stream.
//
// A block computes BLOCK_M rows of x against BLOCK_N rows of w. The weight is the tensor core's left operand, so
// BLOCK_M can be as small as 8. Each of WARPGROUPS consumer warpgroups takes TILES tiles of 64 weight rows, and one
// producer warp issues the TMA copies. A cluster is SPLIT_K multicast groups of MULTICAST blocks, which share x. Where
// one warpgroup dequantizes too slowly for memory, a block has SLICES sets of them, which take its stages in turn
// (sliced-K).
//
// With PING_PONG, a block has two consumer warpgroups that take its tiles of y in turn, so that one multiplies while
// the other stores. WARPGROUPS is then 1.
//
// K is shared out in steps of HALVES stages. That is 2 where a stage holds half the columns of a tile of the tiled layout.
//
// In a GEMV, x stays in shared memory, and a stage holds a tile for every slice: small copies cost too much time.
#pragma once
#include "gemm/sm90/operands.cuh"

constexpr int BLOCK_N = WARPGROUPS * TILES * 64;
constexpr int WARPS = WARPGROUPS * 4;  // of one slice
constexpr int TILES_AT_ONCE = PING_PONG ? 2 : 1;  // of y
constexpr int CONSUMER_WARPS = WARPS * SLICES * TILES_AT_ONCE;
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
          slice(SLICES > 1 ? u32(warpgroup) / WARPGROUPS : 0), group(PING_PONG ? 0 : warpgroup - slice * WARPGROUPS),
          lane(threadIdx.x % 32), row(warp % 4 * 16 + lane / 4), column(lane % 4 * 2) {}

    // The tile's output feature that `row` (0) or `row + 8` (1) computes.
    __device__ int output(int half) const { return ADJACENT_OUTPUTS ? row + lane / 4 + half : row + half * 8; }
};

constexpr int CONSUMERS_BARRIER = 15;
DEVICE void consumers_sync() { asm volatile("bar.sync %0, %1;" ::"n"(CONSUMERS_BARRIER), "n"(CONSUMER_WARPS * 32) : "memory"); }

// With PING_PONG, a warpgroup starts on a tile once the other has issued the last instructions of the one before.
constexpr int TURN_BARRIERS = 8;
DEVICE void wait_for_turn(const Thread& thread) { asm volatile("bar.sync %0, 256;" ::"r"(TURN_BARRIERS + thread.warpgroup) : "memory"); }
DEVICE void pass_turn(const Thread& thread) { asm volatile("bar.arrive %0, 256;" ::"r"(TURN_BARRIERS + 1 - thread.warpgroup) : "memory"); }

DEVICE int multicast_rank() { return blockIdx.x % MULTICAST; }
DEVICE int split_k_rank() { return blockIdx.x / MULTICAST % SPLIT_K; }

// One block's tile of y: where it starts in x and in w, and its range of K in steps.
struct Work {
    int m, n, begin, end;
    int helpers;  // with STREAM_K, how many of the clusters before this one have the rest of K
    int y_stage;  // with BORROWED_BOXES, the stage that holds them
    bool followed;  // with PING_PONG, whether the other warpgroup has a tile after it
};

DEVICE WeightTile own_tile(const Operands& gemm, const Work& work, const Thread& thread, int tile) {
    return weight_tile(gemm, work.n + (thread.group * TILES + tile) * 64);
}

// A tall tile's fragments go to their epilogue as they are, if each is complete in one warp.
constexpr bool IN_PLACE = BY_FRAGMENT && BLOCK_M > 32 && SPLIT_K * SLICES == 1 && (X_LEFT || TILES % TERMS == 0);
// With REDUCES, accumulators are summed in (distributed) shared memory, and a block has only one tile.
constexpr bool REDUCES = SPLIT_K > 1 || (BY_FRAGMENT && !IN_PLACE);
constexpr int FRAGMENTS_ACROSS = WARPS * TILES / TERMS, FRAGMENTS = FRAGMENTS_ACROSS * BLOCK_M / 8;
using Partials = float4[ceil_div(FRAGMENTS, SPLIT_K)][TERMS][SPLIT_K * SLICES][32];

// A warpgroup stages y in BOXES boxes for TMA. Those that have no room of their own borrow a stage, which the producer
// hands over empty after each tile. With room for the whole tile, no warp waits for L2 to accept a box.
constexpr int OWN_BOXES = BOXES - BORROWED_BOXES, BOX_BYTES = BOX_ROWS * 128;
constexpr int OWN_BYTES = WARPGROUPS * TILES_AT_ONCE * OWN_BOXES * BOX_BYTES;

struct Shared {
    u8 x[GEMV ? 1 : STAGES][GEMV ? ROW_BYTES : X_BOXES * X_BOX_BYTES];
    u8 boxes[OWN_BYTES + STAGES * WARPGROUPS * TILES * DEPTH * TILE_BYTES];  // of y, then of w
    u8 extras[EXTRA_BYTES];

    __device__ u8* y_box(int group, int index, int stage) {
        constexpr int IN_X = sizeof(x[0]) / BOX_BYTES;
        const int slot = (index - OWN_BOXES) * WARPGROUPS + group;
        if (index < OWN_BOXES) return boxes + (group * OWN_BOXES + index) * BOX_BYTES;
        return slot < IN_X ? x[stage] + slot * BOX_BYTES : w(stage, 0) + (slot - IN_X) * BOX_BYTES;
    }
    __device__ u8* w(int stage, int tile) { return boxes + OWN_BYTES + (stage * WARPGROUPS * TILES + tile) * DEPTH * TILE_BYTES; }
};

// A cluster's work under stream-K: a part of one tile, its tiles of the whole waves, and the end of another tile.
struct Share {
    struct Piece {
        int tile, begin, end, helpers;
    } pieces[2];
    int first_wave, after_waves, turns;
};

struct Extras {
    alignas(16) float x_scales[X_SCALE_COPIES ? X_SCALE_COPIES : 1][X_SCALE_COPIES ? BLOCK_M : 4];
    uint4 zeros;
    float inverse_rms[DIVIDES_BY_RMS ? BLOCK_M : 2];
    Barrier full[STAGES], empty[STAGES], partials_arrived;
    float4 partials[REDUCES && !PARTIALS_REUSE_STAGES ? sizeof(Partials) / 16 : 1];
};
static_assert(sizeof(Extras) + STREAM_K * sizeof(Share) <= EXTRA_BYTES && sizeof(Shared) == SHARED_BYTES);
static_assert(!PARTIALS_REUSE_STAGES || sizeof(Partials) <= SHARED_BYTES - EXTRA_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }
DEVICE Share& stream_k_share() { return reinterpret_cast<Share*>(shared_memory + SHARED_BYTES)[-1]; }
DEVICE Extras& extras() { return *reinterpret_cast<Extras*>(shared().extras); }

// A position in the pipeline. The producer and each consumer warp keep their own.
template <int STEP> struct PipelineState {
    static_assert(STAGES % STEP == 0);
    int stage = 0;
    u32 parity = 0;
    bool borrowing = false;  // the previous stage holds boxes of y

    // The stage goes back at the end of the next one.
    __device__ int borrow() {
        wait_until_full();
        advance();
        borrowing = true;
        return previous();
    }
    __device__ void give_back() {
        wait_until_boxes_are_read<0>();
        __syncwarp();
        release(previous(), threadIdx.x % 32);
        borrowing = false;
    }

    __device__ void advance() {
        if (BORROWED_BOXES > 0 && borrowing) give_back();
        if ((stage += STEP) >= STAGES) stage -= STAGES, parity ^= 1;
    }
    __device__ void skip(int stages) { stage += stages, parity ^= u32(stage) / STAGES & 1, stage = u32(stage) % STAGES; }
    __device__ int previous() const { return stage - STEP + (stage < STEP ? STAGES : 0); }
    __device__ void wait_until_full() const { extras().full[stage].wait(parity); }
    __device__ void wait_until_empty() const { extras().empty[stage].wait(parity ^ 1); }

    // Every lane of a slice releases the stage. Each warp also tells the rest of its multicast group, which writes to it.
    DEVICE void release(int stage, int lane, bool due = true) {
        extras().empty[stage].arrive(due);
        if constexpr (MULTICAST > 1)
            extras().empty[stage].arrive_in(split_k_rank() * MULTICAST + lane % MULTICAST, due && lane < MULTICAST && lane != multicast_rank());
    }
};
using Pipeline = PipelineState<SLICES / DEPTH>;
