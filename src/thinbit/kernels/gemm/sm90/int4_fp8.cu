// y = dequantize(x) @ dequantize(w).T for int4 w and fp8 x. Bound by reading w up to 64 rows, and by the tensor cores past 256.
//
// code - zero point lies between -15 and 15. As the low bits of an e4m3 byte, its magnitude reads as exactly
// itself times 2^-9. A group's scale is applied when its accumulator is promoted to float32. The weight is in the tiled
// layout, whose order of columns suits 16-bit operands, so x is quantized with each 16 columns interleaved to match.
#include "gemm/sm90/gemm.cuh"
#include "gemm/sm90/layout.cuh"

struct Int4Fp8 {
    using Accumulator = float;

    DEVICE void copy_weights(const Operands& gemm, u8* to, const WeightTile& w_tile, int k, Barrier& landed, u64 policy) {
        copy_packed(gemm, to, w_tile, k, landed, policy);
    }

    DEVICE float row_scale(const Weight&, int) { return 512.0f; }

    // Four codes, one a byte, as sign and magnitude. Bit 7 keeps each byte's subtraction from borrowing.
    DEVICE u32 centred(u32 word, u32 zero) {
        const u32 codes = word & 0x0F0F0F0F, zeros = zero * 0x01010101;
        const u32 above = codes + (0x80808080 - zeros), below = (0x80808080 + zeros) - codes;
        return select_bits(permute(below, 0, 0xBA98), below, above & 0x0F0F0F0F);
    }

    DEVICE void multiply(const Operands&, const Work& work, const Thread& thread, Pipeline& pipeline, Accumulator (&acc)[TILES][ACCUMULATORS]) {
        constexpr int STEPS = 4 / SCALES, PIECES = BLOCK_M / MMA_ROWS;
        _Pragma("unroll 1") for (int k = work.begin; k < work.end; k += SLICES, pipeline.advance()) {
            pipeline.wait_until_full();
            const Descriptor x(shared().x[pipeline.stage]);
            UNROLLED for (int tile = 0; tile < TILES; ++tile) {
                PackedTile packed;
                packed.load(shared().w(pipeline.stage, thread.group * TILES + tile));
                UNROLLED for (int group = 0; group < SCALES; ++group) {
                    u32 values[STEPS][4];
                    UNROLLED for (int i = 0; i < 4 * STEPS; ++i)
                        values[i / 4][i % 4] = centred(packed.words[group * STEPS * 2 + i / 2] >> i % 2 * 4, packed.zero(i % 2, group));
                    UNROLLED for (int step = 0; step < STEPS; ++step) pin(values[step]);
                    UNROLLED for (int m = 0; m < BLOCK_M; m += MMA_ROWS) {
                        float partial[MMA_ROWS / 2];
                        pin(partial);
                        mma_begin();
                        UNROLLED for (int step = 0; step < STEPS; ++step)
                            mma(partial, values[step], x.at(m * 128 + (group * STEPS + step) * 32), step > 0);
                        mma_commit();
                        mma_wait<0>();
                        pin(partial);
                        if (tile == TILES - 1 && group == SCALES - 1 && m / MMA_ROWS == PIECES - 1) Pipeline::release(pipeline.stage, thread.lane);
                        UNROLLED for (int j = 0; j < MMA_ROWS / 2; ++j) {
                            const int index = j / 2 % 2 * SCALES + group;
                            acc[tile][m / 2 + j] += partial[j] * to_float<false>(packed.scales.at[index / 2], index % 2);
                        }
                        pin(acc[tile]);
                    }
                }
            }
        }
    }
};

GEMM_KERNEL(int4_fp8, Int4Fp8)
