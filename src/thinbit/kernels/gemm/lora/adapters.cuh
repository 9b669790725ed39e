// The LoRA adapters of layers that share an input. Each adds scaling * x @ a.T @ b.T to some columns of y.
#pragma once

struct Adapter {
    const u8 *a, *b;  // float32 if WIDE, and otherwise of x's type
    int first_rank, rank;  // its columns of x @ a.T
    int first_column, outputs;
    float scaling;
};

struct Arguments {
    Adapter adapters[COUNT];
    const u32* x;
    float* low_rank;  // [row][ranks]
    u16* y;
    int inputs, outputs, ranks, y_stride;
};
