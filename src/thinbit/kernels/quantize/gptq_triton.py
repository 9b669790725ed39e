"""`quantize_columns` in one launch. In plain torch each column takes ten, and a large model has a million columns."""

import triton
import triton.language as tl
from torch import Tensor

from thinbit.formats.elements import Element
from thinbit.kernels.quantize.run import GPTQ_TILE

ROWS = 32


@triton.jit(do_not_specialize=["rows", "count", "lower_stride"])
def quantize_tile(
    targets: tl.tensor, lower: tl.tensor, columns: tl.tensor, errors: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    kept: tl.tensor, rows: tl.tensor, count: tl.tensor, lower_stride: tl.tensor,
    LARGEST: tl.constexpr, SMALLEST_BINADE: tl.constexpr, MANTISSA_BITS: tl.constexpr, TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Bound by latency: each column waits for the one before. Rows are independent, so programs split them."""
    row, index = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, TILE)
    inside = row < rows
    tile = tl.load(targets + index[:, None] * rows + row, mask=(index[:, None] < count) & inside, other=0.0)
    for j in range(TILE):
        at, live = j * rows + row, inside & (j < count)
        scale = tl.load(scales + at, mask=live, other=1.0)
        steps = tl.div_rn(tl.sum(tl.where(index[:, None] == j, tile, 0.0), 0), scale)
        if zeros is None:
            steps = tl.minimum(tl.maximum(steps, -LARGEST), LARGEST)
        else:
            zero = tl.load(zeros + at, mask=live, other=0.0)
            steps = tl.minimum(tl.maximum(steps, -zero), LARGEST - zero)
        # As in formats.elements.round_to_grid: the addition does the rounding.
        binade = (steps.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        magic = tl.maximum(binade, SMALLEST_BINADE) * (1.5 * 2 ** (23 - MANTISSA_BITS))
        steps = (steps + magic) - magic
        if kept is not None:
            steps = tl.where(tl.load(kept + at, mask=live, other=0), steps, 0.0)
        error = tl.load(columns + at, mask=live, other=0.0) - steps * scale
        tl.store(errors + at, error, mask=live)
        later = (index > j) & (index < count)
        tile += tl.load(lower + index * lower_stride + j, mask=later, other=0.0)[:, None] * error


def constants(element: Element) -> dict[str, float]:
    """An integer is treated as a float whose values are all subnormal, with a step of 1."""
    binade, bits = (256.0, 8) if element.is_integer else (2.0**element.min_exponent, element.mantissa_bits)
    sizes = {"TILE": GPTQ_TILE, "ROWS": ROWS}
    return {"LARGEST": float(element.largest), "SMALLEST_BINADE": binade, "MANTISSA_BITS": bits, **sizes}


def launch(targets: Tensor, lower: Tensor, *others: Tensor | None, element: Element) -> None:
    """`others` are the kernel's remaining tensors, from `columns` to `kept`."""
    count, rows = targets.shape
    grid = (triton.cdiv(rows, ROWS),)
    quantize_tile[grid](targets, lower, *others, rows, count, lower.stride(0), **constants(element), num_warps=1)
