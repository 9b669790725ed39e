// What quantized.c and slabs.h share.
#pragma once
#include "gemm/cpu/operand.h"

typedef struct Gemm Gemm;
struct Gemm {
    Converted x;
    Weight w;
    Rows rows;
    Output out;
};

// TASK_ROWS is launch.py's BLOCK_ROWS.
enum { TILE_ROWS = LANES == 16 ? 8 : 4, TASK_ROWS = 64 };

INLINE Floats as_product(Sum sum) { return AS_BYTES ? to_floats((Ints)sum) : (Floats)sum; }
