// What follows the portable GEMM's mainloop: the reductions along K, all in a fixed order, the scales, and the stores.
#pragma once
#include "gemm/portable/block.cuh"

constexpr int FRAGMENTS = BLOCK_EIGHTS * BLOCK_STRIPS;
constexpr int SLOTS = FRAGMENTS / TERMS, TURNS = ceil_div(SLOTS, WARPS);  // a slot is a fragment of y
constexpr int HELD_RANKS = DIRECT ? 0 : FOLDS ? K_RANKS / 2 : K_RANKS;

// It takes the place of the pipeline.
struct Finish {
    float scales[BLOCK_N], biases[BLOCK_N];
    float2 row_factors[4 * BLOCK_EIGHTS];  // x's scale over its rms
    alignas(16) bool is_last;
    float4 partials[HELD_RANKS ? HELD_RANKS * FRAGMENTS : 1][32];
};
static_assert(sizeof(Finish) <= SHARED_BYTES);

DEVICE Finish& finish() { return *reinterpret_cast<Finish*>(shared_memory); }

// What turns accumulators into values of y. It is fetched before the mainloop, so that nothing waits for it afterwards.
struct Factors {
    static constexpr int SHARE = THREADS / BLOCK_M;  // of threads, for each row
    static constexpr int ROW_LANES = SHARE >= 32 ? 32 : SHARE >= 16 ? 16 : SHARE >= 8 ? 8 : SHARE >= 4 ? 4 : SHARE >= 2 ? 2 : 1;
    static constexpr int LOADS = !DIVIDES_BY_RMS ? 1 : ROW_LANES >= 8 ? 64 / ROW_LANES : 8;
    const int m = threadIdx.x / ROW_LANES;
    float scale, row_factor = 1.0f;
    u16 bias = 0;
    float4 squares[LOADS];

    __device__ Factors(const Problem& gemm, const Block& block) {
        const Strip strip = block.strip(gemm, threadIdx.x % BLOCK_N / 16);
        scale = Mainloop::stored_scale(block, strip, threadIdx.x % 16);
        if (strip.weight.bias) bias = strip.weight.bias[strip.row(threadIdx.x % 16)];
        if (X_ROW_SCALES && m < block.rows) row_factor = gemm.x_scales[block.m + m];
        if constexpr (DIVIDES_BY_RMS) load_squares(gemm, block, 0);
    }

    __device__ void load_squares(const Problem& gemm, const Block& block, int first) {
        const int fours = squares_in_row(gemm.inputs) / 4;
        UNROLLED for (int i = 0; i < LOADS; ++i) {
            const int index = first + i * ROW_LANES + threadIdx.x % ROW_LANES;
            const float4* from = reinterpret_cast<const float4*>(gemm.x_squares) + (block.m + m) * fours + index;
            squares[i] = gemm.x_squares && m < block.rows && index < fours ? __ldcg(from) : float4{};
        }
    }

    __device__ void divide_by_rms(const Problem& gemm, const Block& block) {
        if (!gemm.x_squares) return;
        float sum = 0;
        _Pragma("unroll 1") for (int next = LOADS * ROW_LANES;; next += LOADS * ROW_LANES) {
            UNROLLED for (int i = 0; i < LOADS; ++i) sum += (squares[i].x + squares[i].y) + (squares[i].z + squares[i].w);
            if (next >= squares_in_row(gemm.inputs) / 4) break;
            load_squares(gemm, block, next);
        }
        UNROLLED for (int step = 1; step < ROW_LANES; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
        row_factor *= rsqrtf(__fdividef(sum, gemm.inputs) + gemm.epsilon);
    }

    __device__ void share(const Block& block) const {
        if (threadIdx.x < BLOCK_N) {
            finish().scales[threadIdx.x] = block.has_weight ? Mainloop::row_scale(scale) : 0.0f;
            finish().biases[threadIdx.x] = to_float<FLOAT16>(bias, 0);
        }
        if (threadIdx.x % ROW_LANES == 0 && m < 8 * BLOCK_EIGHTS) reinterpret_cast<float*>(finish().row_factors)[m] = row_factor;
    }

    DEVICE float4 apply(float4 sums, int eight, int strip, int lane) {
        const int n = 16 * strip + lane / 4;
        const float2 by = X_ROW_SCALES || DIVIDES_BY_RMS ? finish().row_factors[4 * eight + lane % 4] : float2{1.0f, 1.0f};
        const auto one = [&](float sum, float factor, int half) { return sum * finish().scales[n + 8 * half] * factor + finish().biases[n + 8 * half]; };
        return {one(sums.x, by.x, 0), one(sums.y, by.y, 0), one(sums.z, by.x, 1), one(sums.w, by.y, 1)};
    }
};

// A fragment is transposed, so that four lanes store the 32 bytes of one row.
DEVICE void store_fragment(const Problem& gemm, const Block& block, int eight, int strip, int lane, float4 y) {
    u32 pairs[2] = {to_halves<FLOAT16>(y.x, y.y), to_halves<FLOAT16>(y.z, y.w)};
    UNROLLED for (int i = 0; i < 2; ++i) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pairs[i]));
    const u32 other = __shfl_xor_sync(~0u, lane % 2 ? pairs[0] : pairs[1], 1);
    const uint2 four = lane % 2 ? uint2{other, pairs[1]} : uint2{pairs[0], other};
    const int m = 8 * eight + lane / 4, column = 16 * (block.first_strip + strip) + lane % 2 * 8 + (lane & 2) * 2;
    if (m >= block.rows || column >= gemm.y_stride) return;
    u16* to = gemm.y + u64(block.y_row(gemm, m)) * gemm.y_stride + column;
    if constexpr (ALIGNED_Y) {
        *reinterpret_cast<uint2*>(to) = four;
    } else {
        _Pragma("unroll 1") for (int i = 0; i < min(gemm.y_stride - column, 4); ++i) to[i] = (i < 2 ? four.x : four.y) >> i % 2 * 16;
    }
}

template <class Number> DEVICE float4 as_float4(const Number (&acc)[4]) { return {float(acc[0]), float(acc[1]), float(acc[2]), float(acc[3])}; }

// The warps take the block's slots in turn, and each gets the sums of its own. With FOLDS, shared memory has room for
// only half of the warps' accumulators, so the other half adds its own to them.
template <class Accumulators> DEVICE void reduce_in_block(const Warp& warp, const Accumulators& acc, float4 (&sums)[TURNS][TERMS]) {
    UNROLLED for (int round = 0; round <= FOLDS; ++round) {
        if (!FOLDS || warp.k_rank / max(HELD_RANKS, 1) == round) {
            const int first = (warp.k_rank - round * HELD_RANKS) * FRAGMENTS + warp.first_eight * BLOCK_STRIPS + warp.first_strip;
            UNROLLED for (int i = 0; i < STRIPS * EIGHTS; ++i) {
                float4& to = finish().partials[first + i / STRIPS * BLOCK_STRIPS + i % STRIPS][warp.lane];
                to = round ? to + as_float4(acc[i % STRIPS][i / STRIPS]) : as_float4(acc[i % STRIPS][i / STRIPS]);
            }
        }
        __syncthreads();
    }
    UNROLLED for (int i = 0; i < TURNS * TERMS; ++i) {
        const int slot = i / TERMS * WARPS + warp.index, fragment = slot * TERMS + i % TERMS;
        if (SLOTS % WARPS && slot >= SLOTS) break;
        float4 sum = finish().partials[fragment][warp.lane];
        UNROLLED for (int rank = 1; rank < HELD_RANKS; ++rank) sum = sum + finish().partials[rank * FRAGMENTS + fragment][warp.lane];
        sums[i / TERMS][i % TERMS] = sum;
    }
}

// Counts the blocks of a tile that have stored their partials. The workspace is fresh from the allocator, so launches
// on other streams cannot share it, and no launch is spent on zeroing it: a word counts only once it bears the MARK.
struct Counter {
    static constexpr u64 MARK = 0xFFC5'7A3B'FFD1'6E00;  // as floats, two NaNs that no arithmetic gives
    u64* word;
    u64 found = MARK;

    __device__ Counter(const Problem& gemm, const Block& block) : word(gemm.workspace + block.tile) {
        if (SPLIT_K && threadIdx.x == 0) asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(found) : "l"(word) : "memory");
    }

    // It fails only if another block has marked it first.
    __device__ void mark() const {
        if (found >> 8 != MARK >> 8) atomicCAS(word, found, MARK);
    }

    // The last block takes the mark off again.
    __device__ bool arrives_last(int splits) const {
        u64 before;
        asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(word) : "memory");
        const bool last = before == MARK + splits - 1;
        if (last) *word = 0;
        return last;
    }
};

// Whether this block was its tile's last, which adds up all blocks' sums in the order of K.
DEVICE bool reduce_across_blocks(const Problem& gemm, const Block& block, const Warp& warp, const Counter& counter, float4 (&sums)[TURNS][TERMS]) {
    float4* const partials = reinterpret_cast<float4*>(gemm.workspace) + ceil_div(gemm.down * gemm.across, 16) * 8;
    float4* const own = partials + (block.tile * gemm.splits * FRAGMENTS + warp.index * TERMS) * 32 + warp.lane;
    const auto exists = [&](int i) { return SLOTS % WARPS == 0 || i / TERMS * WARPS + warp.index < SLOTS; };
    const auto place = [&](int split, int i) { return own + (split * FRAGMENTS + i / TERMS * WARPS * TERMS + i % TERMS) * 32; };
    UNROLLED for (int i = 0; i < TURNS * TERMS; ++i) {
        if (exists(i)) __stcg(place(block.split, i), sums[i / TERMS][i % TERMS]);
        sums[i / TERMS][i % TERMS] = {};
    }
    __syncthreads();
    if (threadIdx.x == 0) finish().is_last = counter.arrives_last(gemm.splits);
    __syncthreads();
    if (!finish().is_last) return false;
    constexpr int MOST_IN_PAIRS = __CUDA_ARCH__ >= 1000 ? 8 : 16;  // with more, loading two splits at once spills
    constexpr int AT_ONCE = TURNS * TERMS > MOST_IN_PAIRS ? 1 : TURNS * TERMS > 4 ? 2 : 4;
    _Pragma("unroll 1") for (int first = 0; first < gemm.splits; first += AT_ONCE) {
        float4 loaded[AT_ONCE][TURNS * TERMS];
        UNROLLED for (int j = 0; j < AT_ONCE * TURNS * TERMS; ++j) {
            const int split = first + j % AT_ONCE, i = j / AT_ONCE;
            loaded[j % AT_ONCE][i] = exists(i) && split < gemm.splits ? __ldcg(place(split, i)) : float4{};
        }
        UNROLLED for (int j = 0; j < AT_ONCE * TURNS * TERMS; ++j) {
            float4& sum = sums[j / AT_ONCE / TERMS][j / AT_ONCE % TERMS];
            sum = sum + loaded[j % AT_ONCE][j / AT_ONCE];
        }
    }
    return true;
}
