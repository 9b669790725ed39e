// The arguments of the portable GEMM, and what each block, slice and warp takes of them.
//
// A strip is 16 rows of the weight. A warp multiplies STRIPS of them by BLOCK_M / WARPS_M rows of x, and WARPS_N x WARPS_M
// warps cover the block's tile of y. K is divided three times: between `splits` blocks, between a block's SLICES, each of
// which has a pipeline of its own, and between the PARTS of one stage.
#pragma once
#include "gemm/sm90/fragment.cuh"
#include "gemm/sm90/grouped/groups.cuh"

struct Matrix {
    const u8 *data, *positions;  // the second for 2:4
    const float* scales;
    const u16* bias;
    int outputs;
    int scale_stride;  // 0 if one scale covers the tensor
};

// What the next GEMM reads first: `lines` of 128 bytes from the start of each row of its weights' codes.
struct NextWeights {
    u64 addresses[3];
    u32 ends[3];  // of each weight's rows, counted from the first weight's
    u32 row_bytes, lines;
    u32 first_block;  // of this GEMM's last wave
};

struct Problem {
    Matrix weights[WEIGHTS];
    const uint4* x;
    const float* x_scales;
    const float* x_squares;  // for DIVIDES_BY_RMS; see sm90/epilogues/residual.cuh
    u16* y;
    u64* workspace;  // for split-K: a counter for each tile, and then the partial accumulators
    const long long* ids;  // for GROUPED, if each row is a group of its own
    const int* order;      // otherwise, the rows and their groups
    const Group* groups;
    int rows, inputs;
    int x_chunks;  // how many 16 bytes a row of x has
    int y_stride;
    int down, across;  // the tiles of y
    int splits;
    int repeats;  // for GROUPED: how many rows of y each row of x has
    float epsilon;
    NextWeights next;
};

constexpr int WARPS = THREADS / 32, SLICE_WARPS = WARPS / SLICES, K_RANKS = SLICES * PARTS;
constexpr int BLOCK_STRIPS = WARPS_N * STRIPS, BLOCK_N = 16 * BLOCK_STRIPS;
constexpr int BLOCK_EIGHTS = ceil_div(BLOCK_M, 8), EIGHTS = BLOCK_EIGHTS / WARPS_M;  // of rows of x
constexpr int STAGE_CHUNKS = X_ROW_BYTES / 16, X_BYTES = BLOCK_M * X_ROW_BYTES;
constexpr int COPIED_STRIPS = ceil_div(BLOCK_STRIPS, SLICE_WARPS);  // by one warp
constexpr int BAND = 8;
static_assert(WARPS == K_RANKS * WARPS_M * WARPS_N && BLOCK_N <= THREADS && BLOCK_M <= THREADS);

// Rows from `first` on, of which only `count` exist. Their results go to y from `column` on.
struct Strip {
    const Matrix& weight;
    int first, column, count;

    __device__ int row(int offset) const { return min(first + offset, weight.outputs - 1); }
};

struct Block {
    int tile, split;
    int first_strip;
    int m, rows;     // for GROUPED, m is a place in `order`
    int begin, end;  // in stages
    int expert;
    bool has_weight;  // an id may name no expert

    // Tiles go down a band of rows before they move along N, so that blocks that run together share both operands.
    __device__ explicit Block(const Problem& gemm) : tile(blockIdx.x), split(0), expert(0), has_weight(true) {
        begin = 0, end = ceil_div(gemm.x_chunks, STAGE_CHUNKS);
        if constexpr (SPLIT_K) {
            const u32 splits = gemm.splits;
            tile = blockIdx.x / splits, split = blockIdx.x % splits;
            begin = end * split / splits, end = end * (split + 1) / splits;
        }
        u32 down = 0, across = tile;
        if (!BY_FRAGMENT && gemm.down > 1) {
            const u32 in_band = BAND * gemm.across, top = tile / in_band * BAND, height = min(gemm.down - top, u32(BAND));
            down = top + tile % in_band % height, across = tile % in_band / height;
        }
        first_strip = across * BLOCK_STRIPS, m = down * BLOCK_M, rows = min(gemm.rows - m, BLOCK_M);
        if constexpr (GROUPED) {
            const Group group = gemm.order ? gemm.groups[down] : Group{expert_of(gemm.ids[down]), int(down), 1};
            m = group.start, rows = group.count, has_weight = group.expert < EXPERTS;
            if (has_weight) expert = group.expert;
            else end = 0;
        }
    }

    __device__ int y_row(const Problem& gemm, int offset) const { return GROUPED && gemm.order ? gemm.order[m + offset] : m + offset; }

    // Several weights follow one another, each padded to 64 rows. PAIRED alternates between the strips of two weights,
    // or of the two halves of one.
    __device__ Strip strip(const Problem& gemm, int offset) const {
        const u32 index = first_strip + offset;
        if constexpr (PAIRED) {
            const int second = index % 2, column = index / 2 * 16, width = u32(gemm.weights[0].outputs) / (WEIGHTS > 1 ? 1 : 2);
            return {gemm.weights[WEIGHTS > 1 ? second : 0], column + (WEIGHTS > 1 ? 0 : second * width), column, width - column};
        }
        int n = 16 * index, which = 0, column = 0;
        UNROLLED for (int i = 0; i < WEIGHTS - 1; ++i) {
            const int outputs = gemm.weights[i].outputs, padded = ceil_div(outputs, 64) * 64;
            if (which == i && n >= padded) ++which, n -= padded, column += outputs;
        }
        return {gemm.weights[which], n, column + n, gemm.weights[which].outputs - n};
    }
};

struct Warp {
    const u32 lane = threadIdx.x % 32, index = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so the compiler knows it to be uniform
    const u32 slice = SLICES > 1 ? index / SLICE_WARPS : 0, in_slice = index % SLICE_WARPS;
    const u32 k_rank = K_RANKS > 1 ? index / (WARPS_M * WARPS_N) : 0;
    const u32 first_strip = index % WARPS_N * STRIPS, first_eight = index / WARPS_N % WARPS_M * EIGHTS;

    // Which of the block's strips is the i-th that it copies. It may be past the last.
    __device__ u32 copied_strip(int i) const { return in_slice * COPIED_STRIPS + i; }

    // Its j-th eight rows of x, and the q-th 64 bytes of those in a stage: the right operands of two MMAs.
    __device__ void load_x(u32 (&to)[4], const u8* stage, int j, int q) const {
        const u32 row = lane % (BLOCK_M < 8 ? BLOCK_M : 8);
        const u32 offset = (8 * first_eight + row) * X_ROW_BYTES + (lane / 8 + q % 2 * 4 ^ row) * 16;
        load_fragments(to, shared_address(stage) + offset + 8 * j * X_ROW_BYTES + q / 2 * 128);
    }
};

// A cp.async under a predicate, which costs less than a branch. What does not exist becomes zeros.
template <int BYTES = 16> DEVICE void copy_if(bool wanted, void* to, const void* from, bool exists = true) {
#define COPY(cache)                                                                                                    \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async." cache ".shared.global [%1], [%2], %3, %4; }" ::   \
                     "r"(int(wanted)), "r"(shared_address(to)), "l"(from), "n"(BYTES), "r"(exists ? BYTES : 0) : "memory")
    if constexpr (BYTES == 16) COPY("cg");
    else COPY("ca");
#undef COPY
}
