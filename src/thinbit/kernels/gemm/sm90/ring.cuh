// How a product's block is tiled, and the ring of shared memory through which its operands stream.
//
// A block computes BLOCK_M rows of x against BLOCK_N rows of w. The weight is the tensor core's left operand, so
// BLOCK_M can be as small as 8. Each of GROUPS warpgroups takes TILES tiles of 64 weight rows, and one more warp
// issues the copies. A cluster is SPLIT parts of K, each a CREW of blocks that share x. Where one warpgroup decodes
// too slowly for memory, a block has TEAMS sets of them, which take its stages in turn.
//
// With ONE_ROW, x stays in shared memory, and a stage holds a unit for every team: small copies cost too much time.
#pragma once
#include "gemm/sm90/arguments.cuh"

constexpr int BLOCK_N = GROUPS * TILES * 64;
constexpr int WARPS = GROUPS * 4;  // of one team
constexpr int CLUSTER = SPLIT * CREW, PARTS = SPLIT * TEAMS;
constexpr int SUMS = BLOCK_M / 2;  // of one thread for one tile
constexpr int DEPTH = ONE_ROW ? TEAMS : 1;  // how often a stage holds STAGE_K columns
constexpr bool BY_IMAGE = ADDS || GELU;  // each image's tokens start a new block
constexpr int X_BOX_BYTES = BLOCK_M * 128;
constexpr int X_BOXES = STAGE_K * X_ITEM_BYTES / 128;

// Where a thread's sums lie: weight rows `row` and `row + 8` of each tile, and of every 8 rows of x the two from `column`.
struct Thread {
    int warp, warpgroup, team, group, lane, row, column;

    __device__ Thread()
        : warp(__shfl_sync(~0u, threadIdx.x / 32, 0)), warpgroup(__shfl_sync(~0u, threadIdx.x / 128, 0)),
          team(TEAMS > 1 ? u32(warpgroup) / GROUPS : 0), group(warpgroup - team * GROUPS),
          lane(threadIdx.x % 32), row(warp % 4 * 16 + lane / 4), column(lane % 4 * 2) {}

    // Of its tile, for `row` and for `row + 8`.
    __device__ int output(int half) const { return GELU ? row + lane / 4 + half : row + half * 8; }
};

DEVICE void computing_threads_sync() { asm volatile("bar.sync 15, %0;" ::"n"(WARPS * TEAMS * 32) : "memory"); }
DEVICE int place_in_crew() { return blockIdx.x % CREW; }
DEVICE int part_of_k() { return blockIdx.x / CREW % SPLIT; }

// One block's part of the product: where it starts in x and in w, and its range of K in stages.
struct Job {
    int m, n, begin, end;
};

DEVICE Strip strip_of(const Arguments& args, const Job& job, const Thread& thread, int tile) {
    return strip_at(args, job.n + (thread.group * TILES + tile) * 64);
}

// Consecutive jobs walk down a band of x before they move along w, so that the blocks at work share both through L2.
struct Jobs {
    static constexpr int BAND = 2048 / BLOCK_M;
    int down, across, stages, last_m, tokens;

    __device__ explicit Jobs(const Arguments& args)
        : down(FUSED ? 1 : ceil_div(args.rows, BLOCK_M)), across(ceil_div(args.outputs, BLOCK_N * CREW)),
          stages(ceil_div(args.inputs, STAGE_K)), last_m(max(args.rows - BLOCK_M, 0)), tokens(args.tokens) {
        if constexpr (BY_IMAGE) down = args.rows / tokens * ceil_div(tokens, BLOCK_M);
        // The copy engine is slow to fill rows past the end with zeros, so the last block overlaps the one before it.
        if constexpr (X_GROUP_SCALES) last_m = ceil_div(last_m, 4) * 4;  // their copy must start on 16 bytes
    }

    __device__ int count() const { return down * across; }

    __device__ Job operator[](int index) const {
        int m = 0, n = index;
        if (down > 1) {
            const int band = index / (BAND * across), top = band * BAND, place = index - top * across;
            const int height = min(BAND, down - top);
            m = top + place % height;
            n = band % 2 ? across - 1 - place / height : place / height;
        }
        const int part = part_of_k(), in_image = ceil_div(tokens, BLOCK_M);
        m = BY_IMAGE ? m / in_image * tokens + m % in_image * BLOCK_M : min(m * BLOCK_M, last_m);
        return {m, (n * CREW + place_in_crew()) * BLOCK_N, stages * part / SPLIT, stages * (part + 1) / SPLIT};
    }
};

// A chunk is 16 outputs by 8 rows of x: one float4 a lane, or two where a gate and an up row make one output.
constexpr int FACTORS = GATED ? 2 : 1;
constexpr int CHUNKS_ACROSS = WARPS * TILES / FACTORS, CHUNKS = CHUNKS_ACROSS * BLOCK_M / 8;
constexpr bool MEETS = SPLIT > 1 || FUSED;  // the sums go through an inbox, and a block has one job
using Inbox = float4[ceil_div(CHUNKS, SPLIT)][FACTORS][PARTS][32];

struct Shared {
    u8 x[ONE_ROW ? 1 : STAGES][ONE_ROW ? ROW_BYTES : X_BOXES * X_BOX_BYTES];
    u8 boxes[GROUPS * BOXES * BOX_ROWS * 128 + STAGES * GROUPS * TILES * DEPTH * TILE_BYTES];  // results on their way out, then weights
    u8 rest[REST_BYTES];

    __device__ u8* result_box(int group, int index) { return boxes + (group * BOXES + index) * BOX_ROWS * 128; }
    __device__ u8* w(int stage, int tile) { return result_box(GROUPS, 0) + (stage * GROUPS * TILES + tile) * DEPTH * TILE_BYTES; }
};

struct Rest {
    alignas(16) float x_scales[X_SCALE_COPIES ? X_SCALE_COPIES : 1][X_SCALE_COPIES ? BLOCK_M : 4];
    uint4 zeros;
    float norms[NORMED ? BLOCK_M : 2];
    Barrier full[STAGES], empty[STAGES], delivered;
    float4 inbox[MEETS && !INBOX_IN_RING ? sizeof(Inbox) / 16 : 1];
};
static_assert(sizeof(Rest) <= REST_BYTES && sizeof(Shared) == SHARED_BYTES);
static_assert(!INBOX_IN_RING || sizeof(Inbox) <= SHARED_BYTES - REST_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }
DEVICE Rest& rest() { return *reinterpret_cast<Rest*>(shared().rest); }

// A place in the ring. The copying warp and each computing warp keep their own.
template <int STEP> struct Place {
    static_assert(STAGES % STEP == 0);
    int stage = 0;
    u32 parity = 0;

    __device__ void advance() {
        if ((stage += STEP) >= STAGES) stage -= STAGES, parity ^= 1;
    }
    __device__ int previous() const { return stage - STEP + (stage < STEP ? STAGES : 0); }
    __device__ void wait_until_full() const { rest().full[stage].wait(parity); }
    __device__ void wait_until_empty() const { rest().empty[stage].wait(parity ^ 1); }

    // Every lane of a team releases the stage. Each warp tells the other blocks of the crew, since all of them write to it.
    DEVICE void release(int stage, int lane, bool due = true) {
        rest().empty[stage].arrive(due);
        if constexpr (CREW > 1)
            rest().empty[stage].arrive_in(part_of_k() * CREW + lane % CREW, due && lane < CREW && lane != place_in_crew());
    }
};
using Ring = Place<TEAMS / DEPTH>;
