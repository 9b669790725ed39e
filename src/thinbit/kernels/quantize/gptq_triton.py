"""`round_columns` in one launch. In plain torch a column takes ten, and a large model has a million columns."""

import triton
import triton.language as tl
from torch import Tensor

from thinbit.formats.elements import Element
from thinbit.kernels.quantize.gptq import TILE

ROWS = 32


@triton.jit(do_not_specialize=["rows", "count", "carry_stride"])
def round_tile(
    targets: tl.tensor,
    carry: tl.tensor,
    columns: tl.tensor,
    errors: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    kept: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    carry_stride: tl.tensor,
    LARGEST: tl.constexpr,
    SMALLEST_BINADE: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Bound by the chain of its columns. The weight's rows do not depend on each other, so programs split them."""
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
        # As in formats.elements.snap: the addition does the rounding.
        binade = (steps.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        large = tl.maximum(binade, SMALLEST_BINADE) * (1.5 * 2 ** (23 - MANTISSA_BITS))
        steps = (steps + large) - large
        if kept is not None:
            steps = tl.where(tl.load(kept + at, mask=live, other=0), steps, 0.0)
        error = tl.load(columns + at, mask=live, other=0.0) - steps * scale
        tl.store(errors + at, error, mask=live)
        later = (index > j) & (index < count)
        tile += tl.load(carry + index * carry_stride + j, mask=later, other=0.0)[:, None] * error


def constants(element: Element) -> dict[str, float]:
    """An integer is a float whose values are all subnormal."""
    binade, bits = (2.0**element.min_exponent, element.mantissa_bits) if element.exponent_bits else (256.0, 8)
    sizes = {"TILE": TILE, "ROWS": ROWS}
    return {"LARGEST": float(element.largest), "SMALLEST_BINADE": binade, "MANTISSA_BITS": bits, **sizes}


def launch(
    targets: Tensor,
    carry: Tensor,
    columns: Tensor,
    errors: Tensor,
    element: Element,
    scale: Tensor,
    zero: Tensor | None,
    kept: Tensor | None,
) -> None:
    count, rows = targets.shape
    tensors = (targets, carry, columns, errors, scale, zero, kept)
    round_tile[(triton.cdiv(rows, ROWS),)](*tensors, rows, count, carry.stride(0), **constants(element), num_warps=1)
