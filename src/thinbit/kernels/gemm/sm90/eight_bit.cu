// y = dequantize(x) @ dequantize(w).T where both are fp8 or both int8, and w may be 2:4 sparse. Bound by reading w up to
// 128 rows, and by the tensor cores past that. Both operands are read in the canonical layout. The decoding loop
// also runs 16-bit floats through it, which have no scales.
//
// A stage holds 128 bytes of each weight row, which is four instructions. FP8 tensor cores keep about 14 bits of an
// accumulator, so after PROMOTE_STEPS instructions it is promoted to float32; 0 means never. One warpgroup promotes
// while the other multiplies.
#include "gemm/sm90/gemm.cuh"

static_assert(!PING_PONG || (PROMOTE_STEPS == 0 && WARPGROUPS == 1 && BOXES > 0 && !STREAM_K && !BY_FRAGMENT));

struct EightBit {
    using Partial = Choice<INTEGER, int, float>::Type;
    using Accumulator = Choice<PROMOTE_STEPS == 0, Partial, float>::Type;
    static constexpr int X_STEP_BYTES = SPARSE ? 64 : 32;

    DEVICE void copy_weights(const Operands&, u8* to, const WeightTile& w_tile, int k, Barrier& landed, u64 policy) {
        if constexpr (ADJACENT_OUTPUTS) tma_load_even_rows_first(to, w_tile.weight.codes, k * 128, w_tile.first, landed, policy);
        else tma_load(to, w_tile.weight.codes, k * 128, w_tile.first, landed, policy);
        if constexpr (SPARSE) tma_load(to + 8192, w_tile.weight.positions, k * 32, w_tile.first, landed, cache_policy(false));
    }

    DEVICE float row_scale(const Weight& weight, int n) {
        return X_GROUP_SCALES || X_ITEM_BYTES == 2 ? 1.0f : weight.scales[n * weight.scale_stride];
    }

    // A tile's operands in one stage.
    struct Tile {
        Descriptor w, x;
        u32 positions[4];

        __device__ Tile(int stage, int tile, const Thread& thread) : w(shared().w(stage, tile)), x(shared().x[stage]) {
            // Of four neighbouring lanes, the odd ones describe `row + 8`, and the last two the step's second half.
            const u32* words = reinterpret_cast<const u32*>(shared().w(stage, tile) + 8192);
            UNROLLED for (int step = 0; step < (SPARSE ? 4 : 0); ++step) {
                const u32 word = words[(thread.row + thread.lane % 2 * 8) * 8 + step * 2 + thread.lane / 2 % 2];
                positions[step] = word ? word : 0x44444444;  // zeros, from outside the matrix, are no valid pattern
            }
            if constexpr (SPARSE) pin(positions), __syncwarp();
        }

        template <class Accumulators> __device__ void multiply(Accumulators& acc, int step, int m, bool accumulate) const {
            const int byte = step * X_STEP_BYTES;
            mma(acc, w.at(step * 32), x.at(byte / 128 * X_BOX_BYTES + m * 128 + byte % 128), positions[step], accumulate);
        }
    };

    template <class Accumulators> DEVICE void accumulate(const Work& work, const Thread& thread, Pipeline& pipeline, Accumulators& acc) {
        UNROLLED for (int i = 0; i < TILES; ++i) pin(acc[i]);
        _Pragma("unroll 1") for (int k = work.begin; k < work.end; k += SLICES, pipeline.advance()) {
            pipeline.wait_until_full();
            const Tile tiles[2] = {{pipeline.stage, thread.group * TILES, thread}, {pipeline.stage, thread.group * TILES + TILES - 1, thread}};
            mma_begin();
            UNROLLED for (int i = 0; i < 4 * TILES; ++i) tiles[i % TILES].multiply(acc[i % TILES], i / TILES, 0, true);
            mma_commit();
            if constexpr (PING_PONG) {  // a lone warpgroup must have its next instructions waiting
                if (k + 1 == work.end && work.followed) pass_turn(thread);
                mma_wait<1>();
                Pipeline::release(pipeline.previous(), thread.lane, k > work.begin);
            } else {
                mma_wait<0>();
                Pipeline::release(pipeline.stage, thread.lane);
            }
        }
        if constexpr (PING_PONG) mma_wait<0>(), Pipeline::release(pipeline.previous(), thread.lane);
        UNROLLED for (int i = 0; i < TILES; ++i) pin(acc[i]);
    }

    template <class Accumulators> DEVICE void promote(const Operands& gemm, const Work& work, const Thread& thread, Pipeline& pipeline, Accumulators& acc) {
        constexpr int STEPS = PROMOTE_STEPS ? PROMOTE_STEPS : 4, PIECES = BLOCK_M / MMA_ROWS;
        _Pragma("unroll 1") for (int k = work.begin; k < work.end; k += SLICES, pipeline.advance()) {
            float w_scales[TILES][2];
            UNROLLED for (int i = 0; i < (X_GROUP_SCALES ? 2 * TILES : 0); ++i) {
                const WeightTile w_tile = own_tile(gemm, work, thread, i / 2);
                const int n = w_tile.row(thread.row + i % 2 * 8);
                w_scales[i / 2][i % 2] = w_tile.weight.scales[n / W_SCALE_ROWS * ceil_div(gemm.inputs, 128) + k];
            }
            pipeline.wait_until_full();
            UNROLLED for (int i = 0; i < TILES; ++i) {
                const Tile tile(pipeline.stage, thread.group * TILES + i, thread);
                UNROLLED for (int turn = 0; turn < PIECES * 4 / STEPS; ++turn) {
                    const int m = turn % PIECES * MMA_ROWS, first = turn / PIECES * STEPS;
                    Partial partial[MMA_ROWS / 2];
                    pin(partial);
                    mma_begin();
                    UNROLLED for (int step = 0; step < STEPS; ++step) tile.multiply(partial, first + step, m, step > 0);
                    mma_commit();
                    mma_wait<0>();
                    pin(partial);
                    const bool last = i == TILES - 1 && turn == PIECES * 4 / STEPS - 1;
                    if (last && !X_GROUP_SCALES) Pipeline::release(pipeline.stage, thread.lane);
                    UNROLLED for (int j = 0; j < MMA_ROWS / 2; ++j) {
                        float scale = 1.0f;
                        if constexpr (X_GROUP_SCALES)
                            scale = w_scales[i][W_SCALE_ROWS > 1 ? 0 : j / 2 % 2] *
                                    extras().x_scales[pipeline.stage][m + j / 4 * 8 + thread.column + j % 2];
                        acc[i][m / 2 + j] += float(partial[j]) * scale;
                    }
                    pin(acc[i]);
                    if (last && X_GROUP_SCALES) __syncwarp(), Pipeline::release(pipeline.stage, thread.lane);
                }
            }
        }
    }

    template <class Accumulators> DEVICE void multiply(const Operands& gemm, const Work& work, const Thread& thread, Pipeline& pipeline, Accumulators& acc) {
        if constexpr (PROMOTE_STEPS == 0) accumulate(work, thread, pipeline, acc);
        else promote(gemm, work, thread, pipeline, acc);
    }
};

GEMM_KERNEL(eight_bit, EightBit)
