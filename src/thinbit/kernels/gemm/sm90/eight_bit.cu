// y = decode(x) @ decode(w).T where both are fp8 or both int8, and w may be 2:4 sparse. Bound by reading w up to
// 128 rows, and by the tensor cores past that. Both operands are read in the canonical layout. The decoding loop
// also runs 16-bit floats through it, which have no scales.
//
// A stage holds 128 bytes of each weight row, which is four instructions. FP8 tensor cores keep about 14 bits of a
// sum, so after PROMOTE_STEPS of them it is added into float32; 0 means never. One warpgroup adds while the other
// multiplies.
#include "gemm/sm90/product.cuh"

struct EightBit {
    using Partial = Choice<INTEGER, int, float>::Type;
    using Sum = Choice<PROMOTE_STEPS == 0, Partial, float>::Type;
    static constexpr int X_STEP_BYTES = SPARSE ? 64 : 32;

    DEVICE void copy_weights(const Arguments&, u8* to, const Strip& strip, int k, Barrier& landed, u64 policy) {
        if constexpr (GELU) copy_box_even_rows_first(to, strip.weight.codes, k * 128, strip.first, landed, policy);
        else copy_box(to, strip.weight.codes, k * 128, strip.first, landed, policy);
        if constexpr (SPARSE) copy_box(to + 8192, strip.weight.positions, k * 32, strip.first, landed, cache_policy(false));
    }

    DEVICE float row_scale(const Weight& weight, int n) {
        return X_GROUP_SCALES || X_ITEM_BYTES == 2 ? 1.0f : weight.scales[n * weight.scale_stride];
    }

    // A tile's operands in one stage.
    struct Tile {
        Operand w, x;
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

        template <class Sums> __device__ void multiply(Sums& sums, int step, int m, bool accumulate) const {
            const int byte = step * X_STEP_BYTES;
            mma(sums, w.at(step * 32), x.at(byte / 128 * X_BOX_BYTES + m * 128 + byte % 128), positions[step], accumulate);
        }
    };

    template <class Sums> DEVICE void accumulate(const Job& job, const Thread& thread, Ring& ring, Sums& sums) {
        UNROLLED for (int i = 0; i < TILES; ++i) pin(sums[i]);
        _Pragma("unroll 1") for (int k = job.begin; k < job.end; k += TEAMS, ring.advance()) {
            ring.wait_until_full();
            const Tile tiles[2] = {{ring.stage, thread.group * TILES, thread}, {ring.stage, thread.group * TILES + TILES - 1, thread}};
            mma_begin();
            UNROLLED for (int i = 0; i < 4 * TILES; ++i) tiles[i % TILES].multiply(sums[i % TILES], i / TILES, 0, true);
            mma_commit();
            mma_wait<0>();
            Ring::release(ring.stage, thread.lane);
        }
        UNROLLED for (int i = 0; i < TILES; ++i) pin(sums[i]);
    }

    template <class Sums> DEVICE void promote(const Arguments& args, const Job& job, const Thread& thread, Ring& ring, Sums& sums) {
        constexpr int STEPS = PROMOTE_STEPS ? PROMOTE_STEPS : 4, PIECES = BLOCK_M / MMA_ROWS;
        _Pragma("unroll 1") for (int k = job.begin; k < job.end; k += TEAMS, ring.advance()) {
            float w_scales[TILES][2];
            UNROLLED for (int i = 0; i < (X_GROUP_SCALES ? 2 * TILES : 0); ++i) {
                const Strip strip = strip_of(args, job, thread, i / 2);
                const int n = strip.row(thread.row + i % 2 * 8);
                w_scales[i / 2][i % 2] = strip.weight.scales[n / W_SCALE_ROWS * ceil_div(args.inputs, 128) + k];
            }
            ring.wait_until_full();
            UNROLLED for (int i = 0; i < TILES; ++i) {
                const Tile tile(ring.stage, thread.group * TILES + i, thread);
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
                    if (last && !X_GROUP_SCALES) Ring::release(ring.stage, thread.lane);
                    UNROLLED for (int j = 0; j < MMA_ROWS / 2; ++j) {
                        float scale = 1.0f;
                        if constexpr (X_GROUP_SCALES)
                            scale = w_scales[i][W_SCALE_ROWS > 1 ? 0 : j / 2 % 2] *
                                    rest().x_scales[ring.stage][m + j / 4 * 8 + thread.column + j % 2];
                        sums[i][m / 2 + j] += float(partial[j]) * scale;
                    }
                    pin(sums[i]);
                    if (last && X_GROUP_SCALES) __syncwarp(), Ring::release(ring.stage, thread.lane);
                }
            }
        }
    }

    template <class Sums> DEVICE void multiply(const Arguments& args, const Job& job, const Thread& thread, Ring& ring, Sums& sums) {
        if constexpr (PROMOTE_STEPS == 0) accumulate(job, thread, ring, sums);
        else promote(args, job, thread, ring, sums);
    }
};

PRODUCT_KERNEL(eight_bit, EightBit)
