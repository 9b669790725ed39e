// GEMV: y = x @ dequantize(w).T for one row of bfloat16 or float16 x. Bound by reading w.
#include "gemm/sm90/gemv.cuh"
#include "gemm/sm90/weight_stream.cuh"

// The block's part of x lies in shared memory. This is the index in x of its first eight values.
DEVICE int first_eight(const Work& work, const Thread& thread) { return (work.begin - thread.slice) * 16; }
DEVICE uint4& staged_eight(int index) { return reinterpret_cast<uint4*>(shared().x[0])[index]; }

// Brings x there: the constructor before earlier kernels have ended, then `fetch`, and `finish` before x is read.
template <int WIDTH> struct StagedInput;

// x as an earlier kernel stored it.
template <> struct StagedInput<0> {
    __device__ StagedInput(const Operands&, const Work&, const Thread&) {}

    // Calls visit(where, index in x) for this thread's eights.
    template <class Visit> DEVICE void for_own_eights(const Work& work, const Thread& thread, Visit visit) {
        const int first = first_eight(work, thread);
        UNROLLED for (int i = 0; i < ceil_div(ROW_BYTES / 16, CONSUMER_WARPS * 32); ++i) {
            const int index = i * CONSUMER_WARPS * 32 + threadIdx.x;
            if (first + index < work.end * 16) visit(staged_eight(index), first + index);
        }
    }

    DEVICE void fetch(const Operands& gemm, const Work& work, const Thread& thread) {
        const int eights = gemm.inputs / 8;
        for_own_eights(work, thread, [&](uint4& to, int index) { cp_async(&to, gemm.x + min(index, eights - 1), index < eights); });
    }

    DEVICE void finish(const Work& work, const Thread& thread) {
        cp_async_wait();
        if constexpr (LIFT > 0) for_own_eights(work, thread, [](uint4& x, int) { lift(x); });
    }
};

// x as the result of the prologue. A post-norm needs all of the GEMM before it, and so cannot be that one's epilogue.
// Every block computes the whole row, which takes less time than another kernel would. The first stores the sum.
template <int WIDTH> struct StagedInput {
    using Operation = RowNorm<WIDTH, CONSUMER_WARPS, true, CONSUMERS_BARRIER>;
    using Values = typename Operation::Values;
    using Squares = typename Operation::Squares;
    static_assert(sizeof(Extras) + sizeof(Squares) <= EXTRA_BYTES);
    const Operation operation;

    // Calls visit(where, index in `vectors`) for those of this thread's eights that are in the block's part of x.
    template <class Visit> DEVICE void for_own_eights(const Work& work, const Thread& thread, Visit visit) {
        const int first = first_eight(work, thread);
        UNROLLED for (int i = 0; i < Values::COUNT; ++i)
            if (Values::place(i) >= first && Values::place(i) < work.end * 16) visit(staged_eight(Values::place(i) - first), i);
    }

    // Registers are short, so the second norm's weight waits in the place of x.
    __device__ StagedInput(const Operands& gemm, const Work& work, const Thread& thread) : operation(gemm.prologue) {
        const uint4* weight = reinterpret_cast<const uint4*>(gemm.prologue.norm.weight);
        if (!weight) return;
        for_own_eights(work, thread, [&](uint4& to, int i) { cp_async(&to, weight + min(Values::place(i), WIDTH / 8 - 1)); });
    }

    __device__ void fetch(const Operands& gemm, const Work& work, const Thread& thread) const {
        Squares& squares = *reinterpret_cast<Squares*>(&extras() + 1);
        Values x(gemm.prologue.hidden);
        operation.add(x, {gemm.prologue.y}, squares);
        if (blockIdx.x == 0) x.store(gemm.prologue.sum);
        if (gemm.prologue.norm.weight) {
            Values weight(nullptr);
            cp_async_wait();
            for_own_eights(work, thread, [&](const uint4& from, int i) { weight.vectors[i] = {from.x, from.y, from.z, from.w}; });
            operation.normalize(x, weight, squares);
        }
        for_own_eights(work, thread, [&](uint4& to, int i) {
            const u32(&pairs)[4] = x.vectors[i].at;
            uint4 eight = {pairs[0], pairs[1], pairs[2], pairs[3]};
            lift(eight);
            to = eight;
        });
    }

    DEVICE void finish(const Work&, const Thread&) {}
};

struct Gemv : WeightStream {
    using Accumulator = float;
    using Input = StagedInput<PROLOGUE_COLUMNS>;

    DEVICE float row_scale(const Weight& weight, int n) { return gemv_scale(weight.scales + n); }

    DEVICE void multiply(const Operands&, const Work& work, const Thread& thread, Pipeline& pipeline, Accumulator (&acc)[TILES][ACCUMULATORS]) {
        GemvInput<SLICES> input(shared().x[0] + thread.slice * 256, extras().zeros, thread.lane);
        Input::finish(work, thread);
        consumers_sync();
        _Pragma("unroll 1") for (int k = work.begin; k < work.end; k += SLICES, pipeline.advance()) {
            u32 x[4][4];
            input.next(x);
            pipeline.wait_until_full();
            GemvTile tiles[TILES];
            UNROLLED for (int tile = 0; tile < TILES; ++tile)
                tiles[tile].load(shared().w(pipeline.stage, thread.group * TILES + tile) + thread.slice * TILE_BYTES, thread.lane);
            Pipeline::release(pipeline.stage, thread.lane);
            accumulate_gemv(tiles, x, acc);
        }
        sum_groups(acc);
    }
};

GEMM_KERNEL(gemv, Gemv)
