"""8-bit weights times a few rows of float activations."""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.gemm.kernel import Problem, Run
from thinbit.kernels.gemm.triton.common import (
    Launcher,
    block_for,
    load_columns,
    load_scales,
    store_narrow,
    weight_constants,
)


@triton.jit(do_not_specialize=["rows"])
def few_rows(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor, y: tl.tensor, rows: tl.int32,
    N: tl.constexpr, K: tl.constexpr, ELEMENT: tl.constexpr, SCALE_STRIDE: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr,
) -> None:  # fmt: skip
    """y = x @ dequantize(w).T on tensor cores. Bound by reading w once.

    The weight is the left operand, so the tensor core's wide side runs along N. Split-K across warps keeps many
    loads in flight on a narrow tile. Their accumulators are reduced in float32, in a fixed order.
    """
    row_blocks = tl.cdiv(rows, BLOCK_M)
    m = (tl.program_id(0) % row_blocks * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    n = tl.program_id(0) // row_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    safe_n = tl.minimum(n, N - 1)
    weights = codes + safe_n.to(tl.int64)[None, :, None] * K
    inputs = x + m[None, None, :] * K
    acc = tl.zeros([SLICES, BLOCK_N, BLOCK_M], tl.float32)
    for start in range(0, K, SLICES * BLOCK_K):
        k = start + tl.arange(0, SLICES)[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        block = load_columns(weights + k[:, None, :], k[:, None, :], K, SLICES * BLOCK_K)
        inside = m[None, None, :] < rows
        if K % (SLICES * BLOCK_K) != 0:
            inside = inside & (k[:, :, None] < K)
        values = tl.load(inputs + k[:, :, None], mask=inside, other=0.0)
        acc = tl.dot(block.to(ELEMENT, bitcast=True).to(values.dtype), values, acc, input_precision="tf32x3")
    result = tl.sum(acc, 0) * load_scales(scales, safe_n, SCALE_STRIDE)[:, None]
    if bias is not None:
        result += tl.load(bias + safe_n).to(tl.float32)[:, None]
    store_narrow(y + m[None, :] * N + n[:, None], result, (m[None, :] < rows) & (n[:, None] < N))


def bind(problem: Problem) -> Run:
    outputs, inputs = problem.shape
    # float32 tiles, and the single bytes of rows that are not 16-byte aligned, need more registers.
    widest = 32 if problem.dtype == torch.float32 or inputs % 16 else 128

    @functools.cache
    def launcher(block_m: int) -> Launcher:
        return Launcher(
            few_rows,
            **weight_constants(problem.scheme.weights, problem.shape),
            BLOCK_M=block_m,
            BLOCK_N=block_m,
            BLOCK_K=block_for(cdiv(inputs, 4), 32, widest if block_m == 16 else min(widest, 64)),
            SLICES=4,
            num_warps=4,
            num_stages=3,
        )

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        rows, y = x.shape[0], x.new_empty((len(x), outputs))
        block = 16 if rows <= 16 else 32
        launcher(block)((cdiv(rows, block) * cdiv(outputs, block), 1), x, *parts, bias, y, rows)
        return y

    return run
