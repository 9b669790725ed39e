// A block holds one token in registers, and stores it as the next GEMM's input: as floats, or with CODES as what
// quantize/quantize_rows.cu would make of those floats.
#pragma once
#include "elementwise/tokens.cuh"

constexpr int EIGHTS = COLUMNS / 8, DEPTH = ceil_div(EIGHTS, THREADS);

DEVICE bool inside(int i) { return (i + 1) * THREADS <= EIGHTS || i * THREADS + threadIdx.x < EIGHTS; }
DEVICE int place(int i) { return inside(i) ? i * THREADS + threadIdx.x : EIGHTS - 1; }

struct Operand {
    void* values;
    float* scales;

    __device__ void store(const Eight (&eights)[DEPTH]) const {
        const u64 start = u64(own_row()) * EIGHTS;
        if constexpr (CODES) {
            float amax = 0;
            UNROLLED for (int i = 0; i < DEPTH; ++i) amax = inside(i) ? larger(amax, amax_of(eights[i])) : amax;
            const float scale = larger(__fdiv_rn(block_amax<0>(amax), LARGEST), SMALLEST_SCALE);
            if (threadIdx.x == 0) scales[own_row()] = scale;
            UNROLLED for (int i = 0; i < DEPTH; ++i) {
                float scaled[8];
                divide(eights[i], scale, scaled);
                if (inside(i)) static_cast<u64*>(values)[start + place(i)] = to_codes(scaled);
            }
        } else {
            UNROLLED for (int i = 0; i < DEPTH; ++i)
                if (inside(i)) static_cast<Eight*>(values)[start + place(i)] = eights[i];
        }
    }
};
