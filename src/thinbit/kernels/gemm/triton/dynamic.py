"""int8 times int8 and fp8 times fp8, with both scales and the bias in the epilogue."""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.compat import aten
from thinbit.kernels.gemm.kernel import Problem, Run
from thinbit.kernels.gemm.triton.activations import quantizer
from thinbit.kernels.gemm.triton.common import (
    ELEMENT_TYPES,
    Launcher,
    block_for,
    load_columns,
    load_scales,
    store_narrow,
    weight_constants,
)

# (most rows, BLOCK_M, BLOCK_N, BLOCK_K, warps, stages), from a sweep over Llama-3.1-8B's shapes on an H100
INT8_TILES = ((16, 16, 64, 256, 4, 4), (64, 32, 64, 256, 4, 4), (256, 64, 64, 128, 4, 5), (None, 128, 128, 128, 8, 3))
FP8_TILES = ((16, 16, 32, 256, 2, 5), (64, 32, 32, 256, 4, 4), (256, 64, 64, 128, 4, 5), (None, 128, 128, 128, 8, 3))
GROUP_M = tl.constexpr(8)


@triton.jit(do_not_specialize=["rows"])
def dynamic_gemm(
    x: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor, y: tl.tensor,
    rows: tl.int32,
    N: tl.constexpr, K: tl.constexpr, ELEMENT: tl.constexpr, SCALE_STRIDE: tl.constexpr, X_ELEMENT: tl.constexpr,
    PROMOTE_EVERY: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """y = dequantize(x) @ dequantize(w).T. Bound by reading w at few rows, and by the tensor cores at many.

    The weight is the left operand. Tiles are swizzled: programs cover GROUP_M tiles along M before they move along N,
    so that neighbours share their tiles of w through L2.
    """
    group_size: tl.constexpr = GROUP_M * ((N + BLOCK_N - 1) // BLOCK_N)
    first = tl.program_id(0) // group_size * GROUP_M
    height = tl.minimum(tl.cdiv(rows, BLOCK_M) - first, GROUP_M)
    place = tl.program_id(0) % group_size
    m = ((first + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    n = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    safe_m, safe_n = tl.minimum(m, rows - 1), tl.minimum(n, N - 1)
    weights = codes + safe_n.to(tl.int64)[:, None] * K
    inputs = x + safe_m[None, :] * K
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.int32 if tl.int8 == ELEMENT else tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left = load_columns(weights + k[None, :], k[None, :], K, BLOCK_K).to(ELEMENT, bitcast=True)
        right = load_columns(inputs + k[:, None], k[:, None], K, BLOCK_K).to(X_ELEMENT, bitcast=True)
        acc = tl.dot(left, right, acc, max_num_imprecise_acc=PROMOTE_EVERY, out_dtype=acc.dtype)
    result = acc.to(tl.float32) * load_scales(scales, safe_n, SCALE_STRIDE)[:, None]
    result *= tl.load(x_scales + safe_m)[None, :]
    if bias is not None:
        result += tl.load(bias + safe_n).to(tl.float32)[:, None]
    store_narrow(y + m[None, :] * N + n[:, None], result, (m[None, :] < rows) & (n[:, None] < N))


def bind(problem: Problem) -> Run:
    scheme, (outputs, inputs) = problem.scheme, problem.shape
    integer = scheme.weights.element.is_integer
    tiles = INT8_TILES if integer else FP8_TILES
    quantize = quantizer(scheme.activations, inputs)

    @functools.cache
    def launcher(block_m: int, block_n: int, block_k: int, warps: int, stages: int) -> Launcher:
        # Rows that are not 16-byte aligned are loaded a byte at a time, which needs more registers.
        block_k = block_for(inputs, 32, 32 if inputs % 16 else block_k)
        promote = {None: min(128, block_k), "acc32": 32, "fast": None}[scheme.accumulation]
        return Launcher(
            dynamic_gemm,
            **weight_constants(scheme.weights, problem.shape),
            X_ELEMENT=ELEMENT_TYPES[scheme.activations.element],
            PROMOTE_EVERY=None if integer else promote,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=block_k,
            num_warps=warps,
            num_stages=stages,
        )

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        rows, y = x.shape[0], x.new_empty((len(x), outputs))
        tile = next(tile[1:] for tile in tiles if tile[0] is None or rows <= tile[0])
        grid = (cdiv(rows, tile[0]) * cdiv(outputs, tile[1]), 1)
        launcher(*tile)(grid, *quantize(x), *parts, bias, y, rows)
        return y

    return run


def bind_scaled_mm(problem: Problem) -> Run:
    """fp8 times fp8 through PyTorch's cuBLASLt and CUTLASS GEMMs."""
    scheme = problem.scheme
    quantize = quantizer(scheme.activations, problem.shape[1])
    by_row, fast = scheme.activations.cover == "row", scheme.accumulation == "fast"

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        codes, scales = quantize(x)
        return aten.scaled_mm(
            codes.view(torch.float8_e4m3fn),
            parts[0].view(torch.float8_e4m3fn).t(),
            scales if by_row else scales[:1],
            parts[1].view(torch.float32).view(1, -1),
            bias=bias,
            out_dtype=x.dtype,
            use_fast_accum=fast,
        )

    return run
