"""GEMV: 8-bit weights times one row of float activations."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from thinbit.kernels.gemm.kernel import Problem, Run
from thinbit.kernels.gemm.triton.common import (
    Launcher,
    block_for,
    load_columns,
    load_scales,
    store_narrow,
    weight_constants,
)


@triton.jit
def gemv(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor, y: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, ELEMENT: tl.constexpr, SCALE_STRIDE: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """y = x @ dequantize(w).T in float32, without tensor cores. Bound by reading w once for each row of x.

    A program takes a few whole rows of w, so even a small layer fills every SM without split-K.
    """
    blocks: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    row = (tl.program_id(0) // blocks).to(tl.int64)
    n = tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    safe_n = tl.minimum(n, N - 1)
    weights = codes + safe_n.to(tl.int64)[:, None] * K
    scale = load_scales(scales, safe_n, SCALE_STRIDE)
    # A thread loads 16 neighbouring codes at once, and keeps one accumulator for them.
    acc = tl.zeros([BLOCK_N, BLOCK_K // 16], tl.float32)
    for start in tl.range(0, K, BLOCK_K, loop_unroll_factor=2):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        block = load_columns(weights + k, k, K, BLOCK_K)
        if tl.int8 == ELEMENT:
            # The integer-to-float unit is too slow to keep up with memory. Adding to the bits of 1.5 * 2 ** 23,
            # where one step of the mantissa is 1, does the same on the ordinary units.
            values = (block.to(tl.int8, bitcast=True).to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True)
            values -= 12582912.0
        else:
            values = block.to(ELEMENT, bitcast=True).to(tl.float32)
        products = values * load_columns(x + row * K + k, k, K, BLOCK_K).to(tl.float32)
        acc += tl.sum(tl.reshape(products, [BLOCK_N, BLOCK_K // 16, 16]), 2)
    result = tl.sum(acc, 1) * scale
    if bias is not None:
        result += tl.load(bias + safe_n).to(tl.float32)
    store_narrow(y + row * N + n, result, n < N)


def bind(problem: Problem) -> Run:
    outputs, inputs = problem.shape
    block_k = block_for(inputs, 512, 2048)
    block_n = 4 if problem.scheme.weights.element.is_integer or block_k < 2048 else 2
    launch = Launcher(
        gemv,
        **weight_constants(problem.scheme.weights, problem.shape),
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=block_k // 512,
    )
    blocks = triton.cdiv(outputs, block_n)

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        y = x.new_empty((len(x), outputs))
        launch((blocks * x.shape[0], 1), x, *parts, bias, y)
        return y

    return run
