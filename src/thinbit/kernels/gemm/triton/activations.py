"""Quantizing activations to int8 or fp8, with the same bits as `formats`."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.formats.scales import SMALLEST_SCALE
from thinbit.formats.schemes import Spec
from thinbit.kernels.gemm.triton.common import ELEMENT_TYPES, Launcher, block_for, load_columns


@triton.jit
def _max_or_nan(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.maximum(one, other, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def quantize_rows(
    x: tl.tensor, tensor_amax: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    K: tl.constexpr, ELEMENT: tl.constexpr, LARGEST: tl.constexpr, SMALLEST_SCALE: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program a row: it finds the row's amax, then reads the row again, from cache, to quantize it."""
    row = tl.program_id(0).to(tl.int64)
    if tensor_amax is None:
        running_amax = tl.zeros([BLOCK_K], tl.float32)
        for start in range(0, K, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)
            values = load_columns(x + row * K + k, k, K, BLOCK_K).to(tl.float32)
            running_amax = _max_or_nan(running_amax, tl.abs(values))
        amax = tl.reduce(running_amax, 0, _max_or_nan)
    else:
        amax = tl.load(tensor_amax).to(tl.float32)
    scale = _max_or_nan(tl.div_rn(amax, LARGEST), tl.full([], SMALLEST_SCALE, tl.float32))
    tl.store(scales + row, scale)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        scaled = tl.div_rn(load_columns(x + row * K + k, k, K, BLOCK_K).to(tl.float32), scale)
        if tl.int8 == ELEMENT:
            # Next to 1.5 * 2 ** 23 a float has no fraction, so the addition rounds to the nearest even integer
            # and leaves it in the low bits.
            rounded = (scaled + 12582912.0).to(tl.int32, bitcast=True).to(tl.uint8)
        else:
            rounded = scaled.to(ELEMENT).to(tl.uint8, bitcast=True)
        tl.store(codes + row * K + k, rounded, mask=k < K)


def quantizer(spec: Spec, columns: int) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """A function from a matrix to its uint8 codes and its float32 scales, [rows, 1] even where all are the same."""
    block = block_for(columns, 128, 4096)
    launch = Launcher(
        quantize_rows,
        K=columns,
        ELEMENT=ELEMENT_TYPES[spec.element],
        LARGEST=float(spec.element.largest),
        SMALLEST_SCALE=SMALLEST_SCALE,
        BLOCK_K=block,
        num_warps=max(1, block // 256),
    )
    by_row = spec.cover == "row"

    def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
        rows = x.shape[0]
        codes = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
        scales = torch.empty((rows, 1), dtype=torch.float32, device=x.device)
        launch((rows, 1), x, None if by_row else torch.linalg.vector_norm(x, torch.inf), codes, scales)
        return codes, scales

    return quantize
