// A few rows of float32 times a float weight of type TYPE, as torch stores it. Bound by reading the weight.
#include "gemm/cpu/gemm.h"

typedef struct Gemm Gemm;
struct Gemm {
    Array x, w;
    u64 expert_stride;
    int inputs;
    Rows rows;
    Output out;
};

enum { TILE_ROWS = LANES == 8 ? 2 : 4, TILE_OUTPUTS = 4 };

// Lanes run along the inputs.
INLINE void multiply(const Gemm* gemm, Array w, int outputs, const Array* x, float (*products)[PANEL], int count) {
    const int inputs = gemm->inputs;
    for (int first = 0; first < outputs; first += TILE_OUTPUTS) {
        Floats sums[TILE_ROWS][TILE_OUTPUTS] = {};
        FOR_VECTORS(k, inputs) UNROLLED for (int i = 0; i < TILE_OUTPUTS; ++i) {
            const Array own = row_of(w, min(first + i, outputs - 1));
            __builtin_prefetch(offset_by(own, TILE_OUTPUTS * w.stride + k).data);
            const Floats weights = load(own, k, inputs);
            UNROLLED for (int row = 0; row < count; ++row) sums[row][i] = fmadd(weights, load(floats_at(x[row].data), k, inputs), sums[row][i]);
        }
        UNROLLED for (int row = 0; row < count; ++row) UNROLLED for (int i = 0; i < TILE_OUTPUTS; ++i) products[row][first + i] = sum_of(sums[row][i]);
    }
}

TASK(gemm, Gemm) {
    const Work work = work_of(&args->rows, &args->out, task);
    const Segment segment = work.segment;
    const Array expert = offset_by((Array){args->w.data, args->w.stride, TYPE}, segment.expert * args->expert_stride);
    for (int panel = work.first_panel; panel < work.end_panel; ++panel) {
        const int outputs = min(PANEL, args->out.outputs - panel * PANEL);
        for (int first = 0; first < segment.count; first += TILE_ROWS) {
            const int count = min(TILE_ROWS, segment.count - first);
            Array x[TILE_ROWS];
            for (int i = 0; i < TILE_ROWS; ++i) x[i] = row_of(args->x, x_row(&args->rows, segment, first + i));
            float products[TILE_ROWS][PANEL] = {};
            if (count == 1) multiply(args, row_of(expert, panel * PANEL), outputs, x, products, 1);
            else multiply(args, row_of(expert, panel * PANEL), outputs, x, products, TILE_ROWS);
            store_panel(&args->out, &args->rows, segment, first, count, panel, products, 1);
        }
    }
}
