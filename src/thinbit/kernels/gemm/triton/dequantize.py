"""8-bit weights times many rows: the weight is dequantized in one pass, and cuBLAS does the GEMM."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from thinbit.kernels.gemm.kernel import Problem, Run
from thinbit.kernels.gemm.triton.common import Launcher, block_for, load_scales, store_narrow, weight_constants


@triton.jit
def dequantize(
    codes: tl.tensor, scales: tl.tensor, out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, ELEMENT: tl.constexpr, SCALE_STRIDE: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """out = dequantize(w). Bound by memory."""
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    offsets, inside = n.to(tl.int64) * K + k, (n < N) & (k < K)
    values = tl.load(codes + offsets, mask=inside).to(ELEMENT, bitcast=True).to(tl.float32)
    store_narrow(out + offsets, values * load_scales(scales, tl.minimum(n, N - 1), SCALE_STRIDE), inside)


def bind(problem: Problem) -> Run:
    outputs, inputs = problem.shape
    block_k = block_for(inputs, 16, 512)
    block_n = 2048 // block_k
    constants = weight_constants(problem.scheme.weights, problem.shape)
    launch = Launcher(dequantize, **constants, BLOCK_N=block_n, BLOCK_K=block_k, num_warps=4)
    grid = (triton.cdiv(outputs, block_n), triton.cdiv(inputs, block_k))

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        weight = x.new_empty(problem.shape)
        launch(grid, *parts, weight)
        return linear(x, weight, bias)

    return run
