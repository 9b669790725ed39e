// The endings that take a diffusion block's residual and its GELU into its products. y is [images, tokens, outputs].
//     ADDS  has the copy engine add y, times each image's gate, to the bfloat16 values that are there.
//     GELU  stores gelu(y) as fp8 codes.
#pragma once
#include "gemm/sm90/results.cuh"

struct ImageEnding {
    __device__ ImageEnding(const Arguments&, const Job&, const Thread&) {}
    __device__ void start(const Arguments&, const Job&, const Thread&) {}

    template <class Values> __device__ void store(const Arguments& args, const Job& job, const Thread& thread, Values values) const {
        const int image = job.m / args.tokens, token = job.m - image * args.tokens;
        const auto send = [&](int column, int top, const u8* box) { send_box<ADDS>(args.y, column, token + top, image, box); };
        if constexpr (ADDS) {
            store_boxes(job, thread, box_of_floats(thread, values), send);
        } else {
            const float scale = args.rounding.scale(image);
            if (job.n == 0)
                for (int m = threadIdx.x; m < min(BLOCK_M, args.tokens - token); m += WARPS * 32) args.rounding.scales[job.m + m] = scale;
            store_boxes(job, thread, box_of_codes(thread, values, __fdividef(1.0f, scale)), send);
        }
    }

    // A thread's two outputs are neighbours, so their codes are transposed as one 16-bit value. Rows are 64 swizzled bytes.
    template <class Values> DEVICE auto box_of_codes(const Thread& thread, Values values, float factor) {
        const int lane = unhoisted(thread.lane), offset = lane * 64 + (thread.warp % 4 ^ lane / 2 % 4) * 16;
        return [=](u8* box, int tile, int top) {
            static_assert(!GELU || BOX_ROWS % 32 == 0);
            UNROLLED for (int m = 0; m < BOX_ROWS; m += 32) {
                u32 codes[4];
                UNROLLED for (int i = 0; i < 4; ++i) {
                    const float4 y = values(tile, (top + m) / 8 + i);
                    codes[i] = four_codes(gelu(y.x, factor), gelu(y.z, factor), gelu(y.y, factor), gelu(y.w, factor));
                }
                store_transposed(box + m * 64 + offset, codes[0], codes[1], codes[2], codes[3]);
            }
        };
    }
};
