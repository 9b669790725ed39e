// y = x @ decode(w).T for bfloat16 or float16 x. Bound by reading w up to 64 rows, and by the tensor cores past 256.
//
// Codes are decoded in registers, which the tensor core takes as its left operand. While it multiplies one batch
// of four fragments, the warp decodes the next.
#include "gemm/sm90/decode.cuh"
#include "gemm/sm90/product.cuh"

struct WeightOnly {
    using Sum = float;
    static constexpr int STEPS = 4 / TILES;  // of a batch

    DEVICE void copy_weights(const Arguments& args, u8* to, const Strip& strip, int k, Barrier& landed, u64 policy) {
        copy_unit(args, to, strip, k, landed, policy);
    }

    DEVICE float row_scale(const Weight& weight, int n) { return scale_of_sums(weight.scales[n]); }

    DEVICE void multiply(const Arguments& args, const Job& job, const Thread& thread, Ring& ring, Sum (&sums)[TILES][SUMS]) {
        u32 row_scales[TILES][2];
        UNROLLED for (int i = 0; i < 2 * TILES; ++i) {
            const Strip strip = strip_of(args, job, thread, i / 2);
            row_scales[i / 2][i % 2] = as_bits(strip.weight.scales[strip.row(thread.row + i % 2 * 8)]);
        }
        UNROLLED for (int tile = 0; tile < TILES; ++tile) pin(sums[tile]);
        _Pragma("unroll 1") for (int k = job.begin; k < job.end; k += TEAMS, ring.advance()) {
            ring.wait_until_full();
            Unit units[TILES];
            UNROLLED for (int tile = 0; tile < TILES; ++tile) units[tile].load(shared().w(ring.stage, thread.group * TILES + tile));
            const Operand x(shared().x[ring.stage]);
            UNROLLED for (int first = 0; first < 8; first += STEPS) {
                u32 values[4][4];
                UNROLLED for (int i = 0; i < 4; ++i) {
                    decode(units[i % TILES], first + i / TILES, row_scales[i % TILES], values[i]);
                    pin(values[i]);
                }
                mma_begin();
                UNROLLED for (int i = 0; i < 4; ++i) {
                    const int step = first + i / TILES;
                    mma(sums[i % TILES], values[i], x.at(step / 4 * X_BOX_BYTES + step % 4 * 32), true);
                }
                mma_commit();
                mma_wait<1>();
                if (first == 0) Ring::release(ring.previous(), thread.lane, k > job.begin);
            }
        }
        mma_wait<0>();
        UNROLLED for (int tile = 0; tile < TILES; ++tile) pin(sums[tile]);
        Ring::release(ring.previous(), thread.lane);
    }
};

PRODUCT_KERNEL(weight_only, WeightOnly)
