// Stores gelu(result) as fp8 codes, with a scale for each image from its amax bound.
#include "gemm/sm90/bounded_scale.cuh"
#include "gemm/sm90/store.cuh"

struct Epilogue : TileEpilogue {
    BoundedScale bounded;

    template <class Values> __device__ void store(const Operands& gemm, const Work& work, const Thread& thread, Values values) const {
        const int image = work.m / gemm.batch_rows, rows_left = (image + 1) * gemm.batch_rows - work.m;
        const float scale = bounded.scale(image), factor = __fdividef(1.0f, scale);
        if (work.n == 0)
            for (int m = threadIdx.x; m < min(BLOCK_M, rows_left); m += WARPS * 32) bounded.scales[work.m + m] = scale;

        // A thread's two outputs are adjacent, so their codes are transposed as one 16-bit value. Rows are 64 swizzled bytes.
        static_assert(BOX_ROWS % 32 == 0);
        const int lane = unhoisted(thread.lane), offset = lane * 64 + (thread.warp % 4 ^ lane / 2 % 4) * 16;
        const auto fill = [=](u8* box, int tile, int top) {
            UNROLLED for (int m = 0; m < BOX_ROWS; m += 32) {
                u32 codes[4];
                UNROLLED for (int i = 0; i < 4; ++i) {
                    const float4 y = values(tile, (top + m) / 8 + i);
                    codes[i] = four_codes(gelu(y.x, factor), gelu(y.z, factor), gelu(y.y, factor), gelu(y.w, factor));
                }
                store_transposed(box + m * 64 + offset, codes[0], codes[1], codes[2], codes[3]);
            }
        };
        store_boxes(work, thread, fill, send_to_batch<false>(gemm, work));
    }
};
