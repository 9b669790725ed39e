// Stores activation(result) as fp8 codes, with a scale for each row from an amax bound, as in bounded_scale.cuh.
#include "gemm/sm90/bounded_scale.cuh"
#include "gemm/sm90/epilogues/activation.cuh"
#include "gemm/sm90/store.cuh"

struct Epilogue : TileEpilogue {
    Activation activation;
    const float* inverse_scales;  // [rows]

    __device__ void load(const Operands& gemm, const Work& work, const Thread& thread, Scaling&) const {
        if (thread.lane < BLOCK_M / 8) asm volatile("prefetch.global.L1 [%0];" ::"l"(inverse_scales + min(work.m + 8 * thread.lane, gemm.rows - 1)));
    }

    template <class Values> __device__ void store(const Operands& gemm, const Work& work, const Thread& thread, Values values) const {
        static_assert(BOX_ROWS % 32 == 0 && BLOCK_M % 32 == 0);
        // A lane fetches the factor of every 32nd row, and hands it to the lanes that hold that row.
        const int lane = unhoisted(thread.lane), offset = lane * 64 + (thread.warp % 4 ^ lane / 2 % 4) * 16;
        float halves[BLOCK_M / 32];
        UNROLLED for (int i = 0; i < BLOCK_M / 32; ++i) halves[i] = 0.5f * inverse_scales[min(work.m + 32 * i + lane, gemm.rows - 1)];

        // A thread's two outputs are adjacent, so their codes are transposed as one 16-bit value. Rows are 64 swizzled bytes.
        const auto fill = [&](u8* box, int tile, int top) {
            UNROLLED for (int m = 0; m < BOX_ROWS; m += 32) {
                u32 codes[4];
                UNROLLED for (int i = 0; i < 4; ++i) {
                    const float4 y = values(tile, (top + m) / 8 + i);
                    const float own = halves[(top + m) / 32];
                    const float upper = __shfl_sync(~0u, own, 8 * i + lane % 4 * 2), lower = __shfl_sync(~0u, own, 8 * i + lane % 4 * 2 + 1);
                    codes[i] = four_codes(activation(y.x, upper), activation(y.z, upper), activation(y.y, lower), activation(y.w, lower));
                }
                store_transposed(box + m * 64 + offset, codes[0], codes[1], codes[2], codes[3]);
            }
        };
        store_boxes(work, thread, fill, send_to_batch<false>(gemm, work));
    }
};
