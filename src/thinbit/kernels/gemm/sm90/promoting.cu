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

struct Promoting {
    using Partial = Choice<INTEGER, int, float>::Type;
    using Accumulator = float;

    DEVICE void copy_weights(const Operands&, u8* to, const WeightTile& w_tile, int k, Barrier& landed, u64 policy) {
        if constexpr (ADJACENT_OUTPUTS) tma_load_even_rows_first(to, w_tile.weight.codes, k * 128, w_tile.first, landed, policy);
        else tma_load(to, w_tile.weight.codes, k * 128, w_tile.first, landed, policy);
    }

    DEVICE float row_scale(const Weight& weight, int n) { return weight.scales[n * weight.scale_stride]; }

    // Loads are slow while the tensor cores keep shared memory busy, so a stage's scales are read during the one before.
    struct BlockScales {
        const float* next[W_SCALES];
        float of_x[LEFT_TILES][2], of_w[W_SCALES], products[LEFT_TILES][2][W_SCALES];

        __device__ BlockScales(const Operands& gemm, const Work& work) {
            UNROLLED for (int i = 0; i < (X_LEFT ? W_SCALES : 0); ++i) {
                const WeightTile tile = weight_tile(gemm, work.n + i * SCALE_SPAN);
                // threadIdx.y is 0. It keeps the scale out of a uniform register, for which the warp would wait at once.
                // Three warpgroups have no other registers to spare.
                const int first = work.begin + (WARPGROUPS < 3 ? threadIdx.y : 0);
                next[i] = tile.weight.scales + tile.row(0) / 128 * ceil_div(gemm.inputs, 128) + first;
                of_w[i] = __ldg(next[i]++);
            }
        }

        __device__ void load_x(int stage, const Thread& thread) {
            const float* from = extras().x_scales[stage] + thread.group * LEFT_TILES * 64 + thread.row;
            UNROLLED for (int i = 0; i < 2 * LEFT_TILES; ++i) of_x[i / 2][i % 2] = from[i / 2 * 64 + i % 2 * 8];
        }

        __device__ void multiply_and_load_w(bool more) {
            UNROLLED for (int i = 0; i < 2 * LEFT_TILES; ++i) {
                UNROLLED for (int j = 0; j < W_SCALES; ++j) products[i / 2][i % 2][j] = of_x[i / 2][i % 2] * of_w[j];
                pin(products[i / 2][i % 2]);
            }
            UNROLLED for (int j = 0; j < W_SCALES; ++j)
                if (more) of_w[j] = __ldg(next[j]++);
        }
    };

    // One warpgroup promotes while another multiplies. The wait for the next stage is over before the last unit ends.
    DEVICE void multiply(const Operands& gemm, const Work& work, const Thread& thread, Pipeline& pipeline, float (&acc)[LEFT_TILES][RIGHT_ROWS / 2]) {
        constexpr int LEFT_BYTES = LEFT_TILES * 64 * 128;
        const Descriptor x(shared().x[0]), w(shared().w(0, 0));
        const Descriptor first_left = (X_LEFT ? x : w).after(thread.group * LEFT_BYTES), first_right = X_LEFT ? w : x;
        Descriptor left = first_left, right = first_right;
        BlockScales scales(gemm, work);
        const auto enter_stage = [&] {
            left = first_left.after(pipeline.stage * WARPGROUPS * LEFT_BYTES), right = first_right.after(pipeline.stage * RIGHT_ROWS * 128);
            pipeline.wait_until_full();
            if constexpr (X_LEFT) scales.load_x(pipeline.stage, thread);
        };
        enter_stage();
        _Pragma("unroll 1") for (int stages = work.end - work.begin; stages > 0; --stages) {
            const int stage = pipeline.stage;
            UNROLLED for (int unit = 0; unit < UNITS; ++unit) {
                const int top = unit % PIECES * MMA_ROWS, tile = unit / PIECES % LEFT_TILES, first = unit / (PIECES * LEFT_TILES) * PROMOTE_STEPS;
                const bool last = unit == UNITS - 1;
                Partial partial[MMA_ROWS / 2];
                pin(partial);
                mma_begin();
                UNROLLED for (int step = first; step < first + PROMOTE_STEPS; ++step)
                    mma(partial, left.at(tile * 64 * 128 + step * 32), right.at(top * 128 + step * 32), 0, step > first);
                mma_commit();
                if (X_LEFT && unit == 0) scales.multiply_and_load_w(stages > 1);
                if (last) pipeline.advance();
                if (last && stages > 1) enter_stage();
                mma_wait<0>();
                pin(partial);
                if (last) Pipeline::release(stage, thread.lane);
                UNROLLED for (int j = 0; j < MMA_ROWS / 2; ++j) {
                    const float scale = X_LEFT ? scales.products[tile][j / 2 % 2][X_LEFT ? (top + 2 * j) / SCALE_SPAN : 0] : 1.0f;
                    acc[tile][top / 2 + j] += float(partial[j]) * scale;
                }
                pin(acc[tile]);
            }
        }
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
            if constexpr (X_LEFT && BY_FRAGMENT) y[0] = Any::value(y);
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
            if (lane == 0) send_box(gemm, tile.column, m, buffer);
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

using Chosen = Choice<X_LEFT, PromotingRows, Promoting>::Type;
GEMM_KERNEL(promoting, Chosen)
