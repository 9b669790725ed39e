// y = x @ dequantize(w).T for bfloat16 or float16 x. Bound by reading w up to 64 rows, and by the tensor cores past 256.
//
// Codes are dequantized in registers, which the tensor core takes as its left operand. While it multiplies one batch
// of four fragments, the warp dequantizes the next. Half a tile's bytes are the codes of half its columns, so a stage
// with one is read as the start of a whole tile.
#include "gemm/sm90/dequantize.cuh"
#include "gemm/sm90/gemm.cuh"

struct WeightOnly {
    using Accumulator = float;
    static constexpr int STEPS = 4 / TILES;  // of a batch

    DEVICE void copy_weights(const Operands& gemm, u8* to, const WeightTile& w_tile, int k, Barrier& landed, u64 policy) {
        copy_packed(gemm, to, w_tile, k, landed, policy);
    }

    DEVICE float row_scale(const Weight& weight, int n) { return accumulator_scale(weight.scales[n]); }

    DEVICE void multiply(const Operands& gemm, const Work& work, const Thread& thread, Pipeline& pipeline, Accumulator (&acc)[TILES][ACCUMULATORS]) {
        u32 row_scales[TILES][2];
        UNROLLED for (int i = 0; i < 2 * TILES; ++i) {
            const WeightTile w_tile = own_tile(gemm, work, thread, i / 2);
            row_scales[i / 2][i % 2] = as_bits(w_tile.weight.scales[w_tile.row(thread.row + i % 2 * 8)]);
        }
        UNROLLED for (int tile = 0; tile < TILES; ++tile) pin(acc[tile]);
        _Pragma("unroll 1") for (int k = work.begin; k < work.end; k += SLICES, pipeline.advance()) {
            PackedTile packed_tiles[TILES];
            UNROLLED for (int done = 0; done < 8; done += STEPS) {
                const int first = done % (8 / HALVES);  // of the stage's steps
                if (first == 0) {
                    if (done > 0) pipeline.advance();
                    pipeline.wait_until_full();
                    UNROLLED for (int tile = 0; tile < TILES; ++tile) packed_tiles[tile].load(shared().w(pipeline.stage, thread.group * TILES + tile));
                }
                const Descriptor x(shared().x[pipeline.stage]);
                u32 values[4][4];
                UNROLLED for (int i = 0; i < 4; ++i) {
                    dequantize(packed_tiles[i % TILES], first + i / TILES, row_scales[i % TILES], values[i]);
                    pin(values[i]);
                }
                mma_begin();
                UNROLLED for (int i = 0; i < 4; ++i) {
                    const int step = first + i / TILES;
                    mma(acc[i % TILES], values[i], x.at(step / 4 * X_BOX_BYTES + step % 4 * 32), true);
                }
                mma_commit();
                mma_wait<1>();
                if (first == 0) Pipeline::release(pipeline.previous(), thread.lane, done > 0 || k > work.begin);
            }
        }
        mma_wait<0>();
        UNROLLED for (int tile = 0; tile < TILES; ++tile) pin(acc[tile]);
        Pipeline::release(pipeline.previous(), thread.lane);
    }
};

GEMM_KERNEL(weight_only, WeightOnly)
