// y = x @ dequantize(w).T on any card from Ampere on. Bound by reading w up to some 32 rows, and by mma.sync past that.
//
// Every warp both copies, by cp.async into a multi-stage pipeline, and multiplies. The weight is the left operand, so a
// block can cover as few as 8 rows of x. `Mainloop` is that of tiled.cuh or dense.cuh, and block.cuh divides the work.
#include "gemm/portable/finish.cuh"

struct Arguments {
    Problem gemm;
    Epilogue epilogue;
};

// With programmatic dependent launch, the pipeline fills with weights while the kernel before this one still runs.
constexpr bool EARLY = __CUDA_ARCH__ >= 900 && !GROUPED;
// A lone warp refills a stage as soon as it has read it. Several do so after the next barrier.
constexpr int AHEAD = SLICE_WARPS == 1 ? STAGES : STAGES - 1;

// A thread's share of the copies of x. In a stage, the 16 bytes c of row m lie at c ^ (m % 8).
struct Input {
    static constexpr int ROWS = 32 * SLICE_WARPS / STAGE_CHUNKS, PASSES = ceil_div(BLOCK_M, ROWS);
    const u32 chunk = threadIdx.x % STAGE_CHUNKS, first_row = threadIdx.x % (32 * SLICE_WARPS) / STAGE_CHUNKS;
    const uint4* x;
    u32 gathered[GROUPED ? PASSES : 1];

    __device__ Input(const Problem& gemm, const Block& block) : x(gemm.x + chunk) {
        if constexpr (!GROUPED) x += u64(block.m + first_row) * gemm.x_chunks;
        UNROLLED for (int i = 0; i < (GROUPED ? PASSES : 0); ++i)
            gathered[i] = u32(block.y_row(gemm, min(int(first_row) + i * ROWS, block.rows - 1))) / gemm.repeats * gemm.x_chunks;
    }

    __device__ void copy(const Problem& gemm, const Block& block, u8* stage, int k) const {
        const int rows = k * STAGE_CHUNKS + chunk < gemm.x_chunks ? block.rows : 0;
        UNROLLED for (int i = 0; i < PASSES; ++i) {
            const int m = first_row + i * ROWS;
            uint4* to = reinterpret_cast<uint4*>(stage) + m * STAGE_CHUNKS + (chunk ^ u32(m) % 8);
            const u32 offset = (GROUPED ? gathered[GROUPED ? i : 0] : i * ROWS * gemm.x_chunks) + k * STAGE_CHUNKS;
            copy_if(BLOCK_M % ROWS == 0 || m < BLOCK_M, to, x + offset, m < rows);
        }
    }
};

// Runs a `FragmentEpilogue` on a warp's slots.
struct Fused {
    static constexpr bool LOADS_FIRST = TURNS <= 2;  // more would take the mainloop's registers
    const Arguments& args;
    const Block& block;
    const Warp& warp;
    Operands operands;
    Epilogue::State states[TURNS];

    __device__ Fused(const Arguments& args, const Block& block, const Warp& warp) : args(args), block(block), warp(warp) {
        operands.y = args.gemm.y, operands.rows = args.gemm.rows, operands.y_stride = args.gemm.y_stride;
    }

    __device__ Fragment fragment(int slot) const {
        const Strip strip = block.strip(args.gemm, slot * TERMS % BLOCK_STRIPS);
        const int m = block.m + slot * TERMS / BLOCK_STRIPS * 8 + warp.lane % 4 * 2, offset = warp.lane / 4;
        return {m, strip.column + offset, strip.count - offset};
    }

    __device__ void load() {
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
            const int slot = turn * WARPS + warp.index;
            if (SLOTS % WARPS && slot >= SLOTS) break;
            args.epilogue.prefetch(operands, fragment(slot), states[turn]);
            args.epilogue.load(operands, fragment(slot), states[turn]);
        }
    }

    __device__ void store(int turn, const float4 (&y)[TERMS]) { args.epilogue.store(operands, fragment(turn * WARPS + warp.index), states[turn], y); }
};

// Without programmatic dependent launch, memory would idle from the end of the mainloop until the next kernel has started.
DEVICE void prefetch(const NextWeights& next) {
    if (blockIdx.x < next.first_block) return;
    const u32 step = (gridDim.x - next.first_block) * THREADS;
    _Pragma("unroll 1") for (u32 i = (blockIdx.x - next.first_block) * THREADS + threadIdx.x; i < next.ends[2] * next.lines; i += step) {
        const u32 row = i / next.lines;
        u64 address = next.addresses[0] + u64(row) * next.row_bytes;
        UNROLLED for (int later = 1; later < 3; ++later)
            if (row >= next.ends[later - 1]) address = next.addresses[later] + u64(row - next.ends[later - 1]) * next.row_bytes;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(address + i % next.lines * 128));
    }
}

template <class Loop> DEVICE void run_gemm(const Arguments& args) {
    const Problem& gemm = args.gemm;
    if constexpr (GROUPED) wait_for_earlier_kernels();
    const Block block(gemm);
    if (GROUPED && block.rows == 0) return;
    const Warp warp;
    const Loop mainloop(gemm, block, warp);
    const Input input(gemm, block);
    u8* const stages = shared_memory + warp.slice * (STAGES * STAGE_BYTES);
    const int first = block.begin + warp.slice;
    const auto fill = [&](int stage, int k, bool weights) {
        if (k < block.end) {
            if (weights) mainloop.copy_weights(gemm, warp, stages + stage * STAGE_BYTES, k);
            input.copy(gemm, block, stages + stage * STAGE_BYTES, k);
            if constexpr (X_GROUP_SCALES) Loop::copy_x_scales(gemm, block, stages + stage * STAGE_BYTES, k);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };

    constexpr int FIRST_STAGES = EARLY ? AHEAD : 1;
    _Pragma("unroll 1") for (int stage = 0; stage < FIRST_STAGES && first + stage * SLICES < block.end; ++stage)
        mainloop.copy_weights(gemm, warp, stages + stage * STAGE_BYTES, first + stage * SLICES);
    if constexpr (EARLY) wait_for_earlier_kernels();
    let_next_kernel_start();
    // Memory serves requests in order, so these small ones go before most of the pipeline's.
    Factors factors(gemm, block);
    const Counter counter(gemm, block);
    Fused fused(args, block, warp);
    _Pragma("unroll 1") for (int stage = 0; stage < AHEAD; ++stage) fill(stage, first + stage * SLICES, stage >= FIRST_STAGES);
    if constexpr (BY_FRAGMENT && Fused::LOADS_FIRST) fused.load();  // it stalls the warp, so the pipeline fills first
    if constexpr (DIVIDES_BY_RMS) factors.divide_by_rms(gemm, block);
    if constexpr (SPLIT_K) counter.mark();

    typename Loop::Accumulator acc[STRIPS][EIGHTS][4] = {};
    // Slices of several warps share the block's barrier, so all take as many turns as the first.
    constexpr bool IN_STEP = SLICE_WARPS > 1 && SLICES > 1;
    const int end = block.end + (IN_STEP ? warp.slice : 0);
    _Pragma("unroll 1") for (int k = first, stage = 0; k < end; k += SLICES, stage = stage + 1 == STAGES ? 0 : stage + 1) {
        asm volatile("cp.async.wait_group %0;" ::"n"(AHEAD - 1) : "memory");
        if constexpr (SLICE_WARPS == 1) __syncwarp();
        else __syncthreads();
        if (IN_STEP && k >= block.end) continue;
        const int free = AHEAD == STAGES ? stage : stage ? stage - 1 : STAGES - 1, next = k + AHEAD * SLICES;
        if constexpr (AHEAD < STAGES) fill(free, next, true);
        if constexpr (GEMV) mainloop.multiply_row(warp, stages + stage * STAGE_BYTES, acc);
        else mainloop.multiply(warp, stages + stage * STAGE_BYTES, acc);
        if constexpr (AHEAD == STAGES) __syncwarp(), fill(free, next, true);
    }
    if constexpr (BY_FRAGMENT && !EARLY) prefetch(gemm.next);
    if constexpr (GEMV) Loop::sum_columns(acc);
    __syncthreads();
    factors.share(block);

    if constexpr (DIRECT) {
        __syncthreads();
        UNROLLED for (int i = 0; i < STRIPS * EIGHTS; ++i) {
            const int eight = warp.first_eight + i / STRIPS, strip = warp.first_strip + i % STRIPS;
            store_fragment(gemm, block, eight, strip, warp.lane, Factors::apply(as_float4(acc[i % STRIPS][i / STRIPS]), eight, strip, warp.lane));
        }
    } else {
        float4 sums[TURNS][TERMS];
        reduce_in_block(warp, acc, sums);
        if (SPLIT_K && !reduce_across_blocks(gemm, block, warp, counter, sums)) return;
        if constexpr (BY_FRAGMENT && !Fused::LOADS_FIRST) fused.load();
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
            const int slot = turn * WARPS + warp.index, eight = slot * TERMS / BLOCK_STRIPS, strip = slot * TERMS % BLOCK_STRIPS;
            if (SLOTS % WARPS && slot >= SLOTS) break;
            UNROLLED for (int term = 0; term < TERMS; ++term) sums[turn][term] = Factors::apply(sums[turn][term], eight, strip + term, warp.lane);
            if constexpr (BY_FRAGMENT) fused.store(turn, sums[turn]);
            else store_fragment(gemm, block, eight, strip, warp.lane, sums[turn][0]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) portable_gemm(const __grid_constant__ Arguments args) { run_gemm<Mainloop>(args); }
