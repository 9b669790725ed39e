"""Quantizing a matrix for both of its GEMMs, in one pass where the scales allow. Bound by memory.

A program takes a tile and applies the prologue to it, so the matrix never exists in 16 bits.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.gemm.triton.common import RESIDENT_PROGRAMS, launch
from thinbit.kernels.quantize.training_operands import (
    ALIGN,
    AmaxHistory,
    OperandFormat,
    Operands,
    is_gated,
    is_gated_backward,
    shape_of,
)
from thinbit.kernels.quantize.training_tiles import (
    ELEMENTS,
    GROUP,
    apply_prologue,
    correct_exponent,
    exponent_for,
    inside,
    inverse_for,
    load_stack,
    magnitudes,
    random_bits,
    scale_for,
    store_both,
    store_columnwise,
    store_rowwise,
    tile_at,
)

TILES = {
    "quantize_per_tensor": {"none": (64, 128, 8), "swiglu": (32, 128, 4), "swiglu_backward": (64, 64, 8)},
    "find_amax": {"none": (64, 64, 4), "swiglu": (64, 64, 4), "swiglu_backward": (64, 64, 4)},
    "quantize_per_row": {"none": (128, 64, 8), "swiglu": (32, 128, 4), "swiglu_backward": (64, 64, 8)},
    "quantize_mx": {"none": (32, 128, 4), "swiglu": (32, 128, 4), "swiglu_backward": (32, 128, 4)},
}
"""Rows, columns and warps: the fastest on an H100 that spill no registers, by benchmarks/tune_training.py."""
TRANSPOSE_TILE = (128, 128, 8)
"""The same for `transpose_codes`, whose tile has not been tuned."""


@triton.jit(do_not_specialize=["rows"])
def quantize_per_tensor(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, amax: tl.tensor, last_amax: tl.tensor, rowwise: tl.tensor,
    columnwise: tl.tensor, rowwise_scale: tl.tensor, columnwise_scale: tl.tensor, rows: tl.tensor,
    PROLOGUE: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    Y_ROW: tl.constexpr, Z_ROW: tl.constexpr,
    PADDED: tl.constexpr, ELEMENT: tl.constexpr, LARGEST_BITS: tl.constexpr, LOWEST: tl.constexpr, STEP: tl.constexpr,
    SECOND_PASS: tl.constexpr,
) -> None:  # fmt: skip
    """The first pass quantizes with the scale of `amax[0]`, and puts the true amax in `amax[1]`.

    The second writes the true scale and `last_amax`, and repeats the work only if the scale differs.
    """
    index = tl.program_id(0)
    exponent = exponent_for(tl.load(amax), LARGEST_BITS, STEP, LOWEST)
    if SECOND_PASS:
        correct = correct_exponent(amax, last_amax, rowwise_scale, columnwise_scale, LARGEST_BITS, STEP, LOWEST)
        while index < tl.where(correct == exponent, 0, tl.cdiv(rows, ROWS) * tl.cdiv(WIDTH, COLUMNS)):
            r, c = tile_at(index, WIDTH, ROWS, COLUMNS)
            values = apply_prologue(x, y, z, index, r, c, rows, WIDTH, PROLOGUE, Y_ROW, Z_ROW)
            store_both(rowwise, columnwise, values, correct, r, c, rows, PARTS, PADDED, ELEMENT)
            index += tl.num_programs(0)
    else:  # a loop here would take twice the registers
        r, c = tile_at(index, WIDTH, ROWS, COLUMNS)
        values = apply_prologue(x, y, z, index, r, c, rows, WIDTH, PROLOGUE, Y_ROW, Z_ROW)
        tl.atomic_max(amax + 1, tl.max(tl.maximum(magnitudes(values[0]), magnitudes(values[1]))), sem="relaxed")
        store_both(rowwise, columnwise, values, exponent, r, c, rows, PARTS, PADDED, ELEMENT)


@triton.jit(do_not_specialize=["rows"])
def transpose_codes(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, scales: tl.tensor, scale: tl.tensor, columnwise: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, Y_ROW: tl.constexpr, Z_ROW: tl.constexpr,
) -> None:  # fmt: skip
    r, c = tile_at(tl.program_id(0), WIDTH, ROWS, COLUMNS)
    padded_rows = (rows + 15) // 16 * 16
    codes = load_stack(x, y, z, r, c, padded_rows, WIDTH, Y_ROW, Z_ROW)
    if scales is not None:  # in float16, one instruction converts or multiplies two values
        factors = tl.div_rn(tl.load(scales + r, r < padded_rows, 0), tl.load(scale)).to(tl.float16)
        codes = (codes.to(tl.float8e4nv, bitcast=True).to(tl.float16) * factors[:, None]).to(tl.float8e4nv)
    store_columnwise(columnwise, codes, r, c, padded_rows, WIDTH)


@triton.jit(do_not_specialize=["rows"])
def find_amax(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, row_amax: tl.tensor, column_amax: tl.tensor,
    rows: tl.tensor,
    PROLOGUE: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    Y_ROW: tl.constexpr, Z_ROW: tl.constexpr,
) -> None:  # fmt: skip
    r, c = tile_at(tl.program_id(0), WIDTH, ROWS, COLUMNS)
    values = apply_prologue(x, y, z, tl.program_id(0), r, c, rows, WIDTH, PROLOGUE, Y_ROW, Z_ROW)
    if row_amax is not None:
        amax = tl.max(tl.maximum(magnitudes(values[0]), magnitudes(values[1])), 1)
        tl.atomic_max(row_amax + r, amax, mask=r < rows, sem="relaxed")
    if column_amax is not None:
        for part in tl.static_range(PARTS):
            of_columns = tl.max(magnitudes(values[part]), 0)
            tl.atomic_max(column_amax + part * WIDTH + c, of_columns, mask=c < WIDTH, sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def quantize_per_row(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, row_amax: tl.tensor, column_amax: tl.tensor,
    rowwise: tl.tensor, columnwise: tl.tensor, row_scales: tl.tensor, column_scales: tl.tensor, rows: tl.tensor,
    PROLOGUE: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    Y_ROW: tl.constexpr, Z_ROW: tl.constexpr,
    PADDED: tl.constexpr, ELEMENT: tl.constexpr, LARGEST_BITS: tl.constexpr, LOWEST: tl.constexpr,
) -> None:  # fmt: skip
    """The tiles along the matrix's two edges also write the scales."""
    ROW_TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    index, padded_rows = tl.program_id(0), (rows + 15) // 16 * 16
    r, c = tile_at(index, WIDTH, ROWS, COLUMNS)
    values = apply_prologue(x, y, z, index, r, c, rows, WIDTH, PROLOGUE, Y_ROW, Z_ROW)
    if rowwise is not None:
        amax = tl.load(row_amax + r, mask=r < padded_rows, other=0)
        exponents = exponent_for(amax, LARGEST_BITS, 1, LOWEST)
        tl.store(row_scales + r, scale_for(exponents, amax), mask=(r < padded_rows) & (index % ROW_TILES == 0))
        for part in tl.static_range(PARTS):
            codes = (values[part] * inverse_for(exponents)[:, None]).to(ELEMENT)
            store_rowwise(rowwise + part * PADDED, codes, r, c, padded_rows, PADDED, PARTS)
    if columnwise is not None:
        for part in tl.static_range(PARTS):
            of_columns = tl.load(column_amax + part * PADDED + c, mask=c < PADDED, other=0)
            column_exponents = exponent_for(of_columns, LARGEST_BITS, 1, LOWEST)
            scales = scale_for(column_exponents, of_columns)
            tl.store(column_scales + part * PADDED + c, scales, mask=(c < PADDED) & (index < ROW_TILES))
            codes = (values[part] * inverse_for(column_exponents)[None, :]).to(ELEMENT)
            store_columnwise(columnwise + padded_rows.to(tl.int64) * (part * PADDED), codes, r, c, padded_rows, PADDED)


@triton.jit
def _mx_values(
    values: tl.tensor, noise: tl.tensor,
    AXIS: tl.constexpr, LARGEST_BITS: tl.constexpr, MANTISSA: tl.constexpr, MIN_EXPONENT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Quantizes and dequantizes in groups along AXIS. A tile is one group high."""
    if AXIS == 1:
        groups = tl.reshape(values, (values.shape[0], values.shape[1] // GROUP, GROUP))
        amax = tl.max(magnitudes(groups), 2, keep_dims=True)
    else:
        groups = values
        amax = tl.max(magnitudes(groups), 0, keep_dims=True)
    exponents = exponent_for(amax, LARGEST_BITS, 1, -127)
    scaled = groups * inverse_for(exponents)
    binade = tl.maximum(scaled.to(tl.int32, bitcast=True) & 0x7F800000, (MIN_EXPONENT + 127) << 23)
    if noise is None:
        # Next to this number, a float's spacing is the element's, so the addition rounds to nearest, ties to even.
        anchor = (binade + (((23 - MANTISSA) << 23) + (1 << 22))).to(tl.float32, bitcast=True)
        rounded = (scaled + anchor) - anchor
    else:
        spacing = binade - (MANTISSA << 23)
        steps = scaled * (0x7F000000 - spacing).to(tl.float32, bitcast=True)
        fraction = (tl.reshape(noise, groups.shape) | 0x43000000).to(tl.float32, bitcast=True) - 128.0
        rounded = tl.floor(steps + fraction) * spacing.to(tl.float32, bitcast=True)
    return tl.reshape(rounded * scale_for(exponents, amax), values.shape).to(tl.bfloat16)


@triton.jit(do_not_specialize=["rows"])
def quantize_mx(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, seed: tl.tensor, rowwise: tl.tensor, columnwise: tl.tensor,
    rows: tl.tensor,
    PROLOGUE: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    Y_ROW: tl.constexpr, Z_ROW: tl.constexpr,
    LARGEST_BITS: tl.constexpr, MANTISSA: tl.constexpr, MIN_EXPONENT: tl.constexpr,
) -> None:  # fmt: skip
    r, c = tile_at(tl.program_id(0), WIDTH, ROWS, COLUMNS)
    values = apply_prologue(x, y, z, tl.program_id(0), r, c, rows, WIDTH, PROLOGUE, Y_ROW, Z_ROW)
    mask = inside(r, c, rows, WIDTH)
    for part in tl.static_range(PARTS):
        at = (r[:, None] * PARTS + part) * WIDTH + c[None, :]
        low = None if seed is None else random_bits(at, seed) & 0xFFFF
        high = None if seed is None else random_bits(at, seed) >> 16
        if rowwise is not None:
            tl.store(rowwise + at, _mx_values(values[part], low, 1, LARGEST_BITS, MANTISSA, MIN_EXPONENT), mask)
        if columnwise is not None:
            tl.store(columnwise + at, _mx_values(values[part], high, 0, LARGEST_BITS, MANTISSA, MIN_EXPONENT), mask)


def transpose(stack: Sequence[Tensor], scales: tuple[Tensor, Tensor] | None, columnwise: Tensor) -> None:
    (width, rows), (height, columns, warps) = columnwise.shape, TRANSPOSE_TILE
    tensors = (*(*stack, None, None)[:3], *(scales or (None, None)), columnwise)
    sizes = {"WIDTH": width, "ROWS": height, "COLUMNS": columns, "num_warps": warps}
    launch(transpose_codes, (cdiv(rows, height) * cdiv(width, columns), 1), *tensors, rows, **sizes, **_starts(stack))


def _starts(stack: Sequence[Tensor]) -> dict[str, int]:
    """Those of absent matrices are 0, so that the count of tokens is never a constant."""
    return {"Y_ROW": len(stack[0]) if stack[1:] else 0, "Z_ROW": len(stack[0]) + len(stack[1]) if stack[2:] else 0}


def quantize(
    prologue: str,
    inputs: Sequence[Tensor],
    format: OperandFormat,
    out: Operands,
    seed: Any,
    amax: AmaxHistory,
    first_pass: Tensor | None = None,
) -> None:
    """`first_pass` is `amax.start`, after another kernel has made that pass for the rowwise codes alone."""
    rows, width = shape_of(prologue, inputs)
    parts = 2 if is_gated_backward(prologue) else 1
    width //= parts
    starts = _starts(inputs if prologue == "stack" else [])
    # x, y and z: for a pass that only reads the inputs, and for the one that also saves SwiGLU's.
    reading = (*inputs, None, None)[:3]
    saving = (inputs[0], *out.saved) if is_gated(prologue) else reading
    values = (out.rowwise.values, out.columnwise.values)
    scales = (out.rowwise.scales, out.columnwise.scales)

    def run(kernel: triton.JITFunction, *tensors: Tensor | None, **constants: object) -> None:
        height, columns, warps = TILES[kernel.__name__][
            prologue.replace("geglu", "swiglu") if "glu" in prologue else "none"
        ]
        tiles = cdiv(rows, height) * cdiv(width, columns)
        grid = (min(tiles, RESIDENT_PROGRAMS) if constants.get("SECOND_PASS") else tiles, 1)
        sizes = {"WIDTH": width, "PARTS": parts, "ROWS": height, "COLUMNS": columns, "num_warps": warps}
        launch(kernel, grid, *tensors, rows, PROLOGUE=prologue, **starts, **sizes, **constants)

    element = format.element
    if format.cover == "g32":
        bits = {"MANTISSA": element.mantissa_bits, "MIN_EXPONENT": element.min_exponent}
        run(quantize_mx, *saving, seed, *values, LARGEST_BITS=format.largest_bits, **bits)
        return
    assert element.dtype is not None
    fp8 = {"PADDED": cdiv(width, ALIGN) * ALIGN, "ELEMENT": ELEMENTS[element.dtype]}
    fp8 |= {"LARGEST_BITS": format.largest_bits, "LOWEST": format.lowest}
    if format.cover == "row":
        counts = [len(each) for each in scales]
        of_rows_and_columns = inputs[0].new_zeros(sum(counts), dtype=torch.int32).split(counts)
        run(find_amax, *reading, *of_rows_and_columns)
        run(quantize_per_row, *saving, *of_rows_and_columns, *values, *scales, **fp8)
        return
    rest = (amax.start(inputs[0]) if first_pass is None else first_pass, amax.last, *values, *scales)
    if first_pass is None:
        run(quantize_per_tensor, *saving, *rest, **fp8, STEP=format.step, SECOND_PASS=False)
    elif out.columnwise.values.numel():
        transpose(values[:1], None, values[1])
    run(quantize_per_tensor, *reading, *rest, **fp8, STEP=format.step, SECOND_PASS=True)
