// y = dequantize(x) @ dequantize(w).T for many rows of 8-bit x and w, whose accumulators are promoted to float32 after
// every PROMOTE_STEPS instructions. Bound by the tensor cores, as long as one always has an instruction waiting.
//
// A warpgroup cuts a stage into units: those instructions for 64 rows of the left operand and MMA_ROWS of the right.
// A thread's accumulators span two rows of the left operand but a quarter of the right one's. With block scales x is
// therefore on the left, so that a unit needs two scales of x and one of w.
#include "gemm/sm90/gemm.cuh"

constexpr int LEFT_TILES = X_LEFT ? BLOCK_M / 64 / WARPGROUPS : TILES, RIGHT_ROWS = X_LEFT ? BLOCK_N : BLOCK_M;
constexpr int PIECES = RIGHT_ROWS / MMA_ROWS, UNITS = LEFT_TILES * PIECES * 4 / PROMOTE_STEPS;
constexpr int SCALE_SPAN = BLOCK_N % 128 || WEIGHTS > 1 || PAIRED ? 64 : 128;  // rows of w that surely share a scale
constexpr int W_SCALES = X_LEFT ? BLOCK_N / SCALE_SPAN : 1;
constexpr int TRIP = OPT_TRIP;
static_assert(TRIP == 1 || PARTIALS == 1 || !LEFT_IN_REGISTERS);

constexpr int TURN_BARRIER = 8;
DEVICE void take_turn(int group) {
    if constexpr (OPT_ORDERED) asm volatile("bar.sync %0, 256;" ::"r"(TURN_BARRIER + group) : "memory");
}
DEVICE void pass_turn(int group) {
    if constexpr (OPT_ORDERED) asm volatile("bar.arrive %0, 256;" ::"r"(TURN_BARRIER + (group + 1) % WARPGROUPS) : "memory");
}

struct Promoting {
    using Partial = Choice<INTEGER, int, float>::Type;
    using Accumulator = float;

    DEVICE void copy_weights(const Operands&, u8* to, const WeightTile& w_tile, int k, Barrier& landed, u64 policy) {
        if constexpr (ADJACENT_OUTPUTS) tma_load_even_rows_first(to, w_tile.weight.codes, k * 128, w_tile.first, landed, policy);
        else tma_load(to, w_tile.weight.codes, k * 128, w_tile.first, landed, policy);
    }

    DEVICE float row_scale(const Weight& weight, int n) { return weight.scales[n * weight.scale_stride]; }

    DEVICE const u8* left_tiles(int stage, const Thread& thread) {
        return (X_LEFT ? shared().x[stage] : shared().w(stage, 0)) + thread.group * LEFT_TILES * 64 * 128;
    }

    // The block scales of one stage. Those of w are fetched a stage ahead.
    struct BlockScales {
        const float* next[W_SCALES];
        float of_w[W_SCALES], products[LEFT_TILES][2][W_SCALES];

        __device__ BlockScales(const Operands& gemm, const Work& work) {
            UNROLLED for (int i = 0; i < (X_LEFT ? W_SCALES : 0); ++i) {
                const WeightTile tile = weight_tile(gemm, work.n + i * SCALE_SPAN);
                next[i] = tile.weight.scales + tile.row(0) / 128 * ceil_div(gemm.inputs, 128) + work.begin;
                of_w[i] = __ldg(next[i]++);
            }
        }

        __device__ void load(int stage, const Thread& thread, bool more) {
            UNROLLED for (int i = 0; i < 2 * LEFT_TILES; ++i) {
                const float of_x = extras().x_scales[stage][(thread.group * LEFT_TILES + i / 2) * 64 + thread.row + i % 2 * 8];
                UNROLLED for (int j = 0; j < W_SCALES; ++j) products[i / 2][i % 2][j] = of_x * of_w[j];
                pin(products[i / 2][i % 2]);
            }
            UNROLLED for (int j = 0; j < W_SCALES; ++j) if (more) of_w[j] = __ldg(next[j]++);
        }
    };

    DEVICE void multiply(const Operands& gemm, const Work& work, const Thread& thread, Pipeline& pipeline, float (&acc)[LEFT_TILES][RIGHT_ROWS / 2]) {
        Partial partials[PARTIALS][MMA_ROWS / 2];
        u32 fragments[4][4];
        static_assert(!LEFT_IN_REGISTERS || LEFT_TILES == 1);
        BlockScales scales(gemm, work);

        const auto load_left = [&](int stage) {
            const u32 row = shared_address(left_tiles(stage, thread)) + (thread.warp % 4 * 16 + thread.lane % 16) * 128;
            UNROLLED for (int step = 0; step < (LEFT_IN_REGISTERS ? 4 : 0); ++step)
                load_fragments(fragments[step], row + ((2 * step + thread.lane / 16) ^ thread.lane % 8) * 16);
        };
        const Descriptor first_left(left_tiles(0, thread)), first_right(X_LEFT ? shared().w(0, 0) : shared().x[0]);
        Descriptor left = first_left, right = first_right;
        const auto enter_stage = [&] {
            left = first_left.after(pipeline.stage * LEFT_TILES * WARPGROUPS * 64 * 128), right = first_right.after(pipeline.stage * RIGHT_ROWS * 128);
            pipeline.wait_until_full();
        };
        const auto issue = [&](int unit) {
            const int piece = unit % PIECES, tile = unit / PIECES % LEFT_TILES, first = unit % UNITS / (PIECES * LEFT_TILES) * PROMOTE_STEPS;
            Partial(&partial)[MMA_ROWS / 2] = partials[unit % PARTIALS];
            pin(partial);
            take_turn(thread.group);
            mma_begin();
            UNROLLED for (int step = first; step < first + PROMOTE_STEPS; ++step) {
                const u64 other = right.at(piece * MMA_ROWS * 128 + step * 32);
#if OPT_RS
                mma(partial, fragments[step], other, step > first);
#else
                mma(partial, left.at(tile * 64 * 128 + step * 32), other, 0, step > first);
#endif
            }
            mma_commit();
            pass_turn(thread.group);
        };
        const auto promote = [&](int unit) {
            const int first = unit % PIECES * MMA_ROWS / 2, tile = unit / PIECES % LEFT_TILES;
            UNROLLED for (int j = 0; j < MMA_ROWS / 2; ++j) {
                const float scale = X_LEFT ? scales.products[tile][j / 2 % 2][X_LEFT ? (first + j) * 2 / SCALE_SPAN : 0] : 1.0f;
                acc[tile][first + j] += float(partials[unit % PARTIALS][j]) * scale;
            }
            pin(acc[tile]);
        };
        // Whatever else a stage needs is done while its instructions run, up to the wait for the next stage.
        const auto run_stages = [&](int count, bool more_follow) {
            if constexpr (PARTIALS == 2) issue(0);
            UNROLLED for (int unit = 0; unit < count * UNITS; ++unit) {
                const int stage = pipeline.stage, ahead = unit + PARTIALS - 1;
                const bool last = unit % UNITS == UNITS - 1, more = more_follow || unit / UNITS + 1 < count;
                if (PARTIALS == 1 || !last) issue(ahead);
                if (X_LEFT && unit % UNITS == 0) scales.load(stage, thread, more);
                if (last) pipeline.advance();
                if (last && more) enter_stage();
                if (PARTIALS == 2 && last && ahead < count * UNITS) issue(ahead);
                if (PARTIALS == 2 && ahead < count * UNITS) mma_wait<1>();
                else mma_wait<0>();
                pin(partials[unit % PARTIALS]);
                if (last && more) load_left(pipeline.stage);
                if (last) Pipeline::release(stage, thread.lane);
                promote(unit);
            }
        };

        enter_stage();
        load_left(pipeline.stage);
        int stages = work.end - work.begin;
        if constexpr (TRIP > 1) _Pragma("unroll 1") for (; stages > TRIP; stages -= TRIP) run_stages(TRIP, true);
        _Pragma("unroll 1") for (; stages > 0; --stages) run_stages(1, stages > 1);
    }
};

using RowAccumulators = float[LEFT_TILES][RIGHT_ROWS / 2];

DEVICE void divide_and_add_bias(const Operands& gemm, const Work& work, const Thread& thread, RowAccumulators& acc) {
    if (DIVIDES_BY_RMS && gemm.x_squares) {
        UNROLLED for (int i = 0; i < LEFT_TILES * RIGHT_ROWS / 2; ++i) {
            const int tile = i / (RIGHT_ROWS / 2), j = i % (RIGHT_ROWS / 2);
            acc[tile][j] *= extras().inverse_rms[(thread.group * LEFT_TILES + tile) * 64 + thread.row + j / 2 % 2 * 8];
        }
    }
    UNROLLED for (int n = 0; n < RIGHT_ROWS; n += 64) {
        const WeightTile tile = weight_tile(gemm, unhoisted(work.n) + n);
        if (!tile.weight.bias) continue;
        UNROLLED for (int i = 0; i < 16; ++i) {
            const float bias = to_float<FLOAT16>(tile.weight.bias[tile.row(i / 2 * 8 + thread.column + i % 2)], 0);
            UNROLLED for (int j = 0; j < 2 * LEFT_TILES; ++j) acc[j / 2][n / 2 + i / 2 * 4 + j % 2 * 2 + i % 2] += bias;
        }
    }
}

// With x on the left a warp has 16 whole rows of each tile, which it stores by itself, in boxes of 64 columns.
template <class Any> DEVICE void store_rows(const Operands& gemm, const Work& work, const Thread& thread, const RowAccumulators& acc) {
    constexpr int ACROSS = RIGHT_ROWS / 64 / TERMS, HELD = BOXES ? BOXES : 1;
    const int lane = unhoisted(thread.lane);
    UNROLLED for (int box = 0; box < LEFT_TILES * ACROSS; ++box) {
        const auto pairs = [&](int j) {
            float4 y[TERMS];
            UNROLLED for (int term = 0; term < TERMS; ++term) {
                const float* four = acc[box / ACROSS] + (box % ACROSS * TERMS + term) * 32 + j * 4;
                y[term] = {four[0], four[1], four[2], four[3]};
            }
            if constexpr (BY_FRAGMENT) y[0] = Any::value(y);
            return uint2{to_halves<FLOAT16>(y[0].x, y[0].y), to_halves<FLOAT16>(y[0].z, y[0].w)};
        };
        u8* buffer = shared().y_box(thread.group, box % HELD, work.y_stage) + thread.warp % 4 * 16 * 128;
        if (box == 0) wait_until_boxes_are_read<0>();
        else if (box >= HELD) wait_until_boxes_are_read<HELD - 1>();
        __syncwarp();
        UNROLLED for (int j = 0; j < 4; ++j) {
            const uint2 a = pairs(2 * j), b = pairs(2 * j + 1);
            store_fragments(buffer + lane % 16 * 128 + ((2 * j + lane / 16) ^ lane % 8) * 16, a.x, a.y, b.x, b.y);
        }
        fence_async_proxy();
        __syncwarp();
        const int m = work.m + (thread.group * LEFT_TILES + box / ACROSS) * 64 + thread.warp % 4 * 16;
        const WeightTile tile = weight_tile(gemm, work.n + box % ACROSS * TERMS * 64);
        if (!BY_FRAGMENT || takes_boxes(gemm)) {
            if (lane == 0) tma_store(gemm.y_map, tile.column, m, buffer);
        } else {
            _Pragma("unroll 1") for (int i = lane; i < min(16, gemm.rows - m) * 64; i += 32) {
                const u16 value = reinterpret_cast<const u16*>(buffer)[i ^ i / 64 % 8 * 8];
                if (i % 64 < tile.count) gemm.y[u64(m + i / 64) * gemm.y_stride + tile.column + i % 64] = value;
            }
            fence_async_proxy();
        }
    }
}

struct PromotingRows : Promoting {};

// Every scale is applied on promotion.
template <> __device__ __forceinline__ void consume<PromotingRows>(const Arguments& args, const TileScheduler& tiles, const Thread& thread) {
    const Operands& gemm = args.gemm;
    Pipeline pipeline;
    Work work;
    wait_for_earlier_kernels();
    _Pragma("unroll 1") for (int turn = 0; tiles.find(turn, work); ++turn) {
        if (DIVIDES_BY_RMS && gemm.x_squares) Scaling::load_inverse_rms(gemm, work, thread);
        RowAccumulators acc = {};
        Promoting::multiply(gemm, work, thread, pipeline, acc);
        if constexpr (BORROWED_BOXES > 0) work.y_stage = pipeline.borrow();
        if (!finishes_tile(args.workspace, tiles, work, thread, acc[0])) continue;
        divide_and_add_bias(gemm, work, thread, acc);
        store_rows<Epilogue>(gemm, work, thread, acc);
    }
    if constexpr (BORROWED_BOXES > 0) pipeline.give_back();
    else wait_until_boxes_are_read<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) promoting(const __grid_constant__ Arguments args) {
    if (threadIdx.x / 128 == WARPGROUPS - 1) pass_turn(WARPGROUPS - 1);
    run_gemm<Choice<X_LEFT, PromotingRows, Promoting>::Type>(args);
}
