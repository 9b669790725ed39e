// y += gate * result for bfloat16 y, with a gate for each image. TMA does the addition.
#include "gemm/sm90/store.cuh"

struct Epilogue : TileEpilogue {
    const u16* gate;  // [images, outputs]; null stands for ones
    int gate_stride;

    __device__ void load(const Operands& gemm, const Work& work, const Thread& thread, Scaling& scaling) const {
        UNROLLED for (int i = 0; i < 2 * TILES; ++i) {
            if (!gate) break;
            const int n = own_tile(gemm, work, thread, i / 2).row(thread.output(i % 2));
            const float factor = to_float<FLOAT16>(gate[work.m / gemm.batch_rows * gate_stride + n], 0);
            scaling.scale[i / 2][i % 2] *= factor, scaling.bias[i / 2][i % 2] *= factor;
        }
    }

    template <class Values> __device__ void store(const Operands& gemm, const Work& work, const Thread& thread, Values values) const {
        store_boxes(work, thread, box_of_floats(thread, values), send_to_batch<true>(gemm, work));
    }
};
