"""Computing a matrix and rounding it for both of its products, in one pass where the scales allow. Bound by memory.

A program takes a tile, so the matrix never exists in 16 bits. `plain.cast` defines the results.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.kernels.training.launch import RESIDENT_PROGRAMS, launch
from thinbit.kernels.training.operands import ALIGN, Cast, Guess, Rounding, shape_of
from thinbit.kernels.training.tiles import (
    GROUP,
    exponent_for,
    inside,
    inverse_for,
    magnitudes,
    produce,
    scale_for,
    store_across,
    store_down,
    tile_at,
)
from thinbit.kernels.training.tilings import CASTS

ELEMENTS = {torch.float8_e4m3fn: tl.float8e4nv, torch.float8_e5m2: tl.float8e5}


@triton.jit
def _store_both(
    across: tl.tensor,
    down: tl.tensor,
    values: tl.tuple,
    exponent: tl.tensor,
    r: tl.tensor,
    c: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    PADDED: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    """Each copy gets a conversion of its own: ptxas 12 corrupts fp8 codes that are stored both as words and as bytes.

    The grid is one program high, which the compiler cannot know.
    """
    padded_rows = (rows + 15) // 16 * 16
    for part in tl.static_range(PARTS):
        if across is not None:
            codes = (values[part] * inverse_for(exponent)).to(ELEMENT)
            store_across(across + part * PADDED, codes, r, c, padded_rows, PADDED, PARTS)
        if down is not None:
            codes = (values[part] * inverse_for(exponent + tl.program_id(1))).to(ELEMENT)
            store_down(down + padded_rows.to(tl.int64) * (part * PADDED), codes, r, c, padded_rows, PADDED)


@triton.jit(do_not_specialize=["rows"])
def round_by_tensor(
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    guess: tl.tensor,
    peak: tl.tensor,
    across: tl.tensor,
    down: tl.tensor,
    across_scale: tl.tensor,
    down_scale: tl.tensor,
    rows: tl.tensor,
    SOURCE: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
    ELEMENT: tl.constexpr,
    LARGEST_BITS: tl.constexpr,
    LOWEST: tl.constexpr,
    STEP: tl.constexpr,
    AGAIN: tl.constexpr,
) -> None:
    """Runs twice. First it rounds with the guess's scale, and finds the true peak.

    AGAIN, it writes the true scale, and repeats the work only if that is another.
    """
    index, exponent = tl.program_id(0), exponent_for(tl.load(guess), LARGEST_BITS, STEP, LOWEST)
    if AGAIN:
        found = tl.load(peak)
        right = exponent_for(found, LARGEST_BITS, STEP, LOWEST)
        if across is not None:
            tl.store(across_scale, scale_for(right, found), mask=index == 0)
        if down is not None:
            tl.store(down_scale, scale_for(right, found), mask=index == 0)
        while index < tl.where(right == exponent, 0, tl.cdiv(rows, ROWS) * tl.cdiv(WIDTH, COLUMNS)):
            r, c = tile_at(index, WIDTH, ROWS, COLUMNS)
            values = produce(x, y, z, index, r, c, rows, WIDTH, SOURCE)
            _store_both(across, down, values, right, r, c, rows, PARTS, PADDED, ELEMENT)
            index += tl.num_programs(0)
    else:  # a loop here would take twice the registers
        r, c = tile_at(index, WIDTH, ROWS, COLUMNS)
        values = produce(x, y, z, index, r, c, rows, WIDTH, SOURCE)
        tl.atomic_max(peak, tl.max(tl.maximum(magnitudes(values[0]), magnitudes(values[1]))), sem="relaxed")
        _store_both(across, down, values, exponent, r, c, rows, PARTS, PADDED, ELEMENT)


@triton.jit(do_not_specialize=["rows"])
def find_peaks(
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    row_peaks: tl.tensor,
    column_peaks: tl.tensor,
    rows: tl.tensor,
    SOURCE: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    r, c = tile_at(tl.program_id(0), WIDTH, ROWS, COLUMNS)
    values = produce(x, y, z, tl.program_id(0), r, c, rows, WIDTH, SOURCE)
    if row_peaks is not None:
        peaks = tl.max(tl.maximum(magnitudes(values[0]), magnitudes(values[1])), 1)
        tl.atomic_max(row_peaks + r, peaks, mask=r < rows, sem="relaxed")
    if column_peaks is not None:
        for part in tl.static_range(PARTS):
            peaks_down = tl.max(magnitudes(values[part]), 0)
            tl.atomic_max(column_peaks + part * WIDTH + c, peaks_down, mask=c < WIDTH, sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def round_by_row(
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    row_peaks: tl.tensor,
    column_peaks: tl.tensor,
    across: tl.tensor,
    down: tl.tensor,
    across_scales: tl.tensor,
    down_scales: tl.tensor,
    rows: tl.tensor,
    SOURCE: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
    ELEMENT: tl.constexpr,
    LARGEST_BITS: tl.constexpr,
    LOWEST: tl.constexpr,
) -> None:
    """The tiles along the matrix's two edges also write the scales."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    index, padded_rows = tl.program_id(0), (rows + 15) // 16 * 16
    r, c = tile_at(index, WIDTH, ROWS, COLUMNS)
    values = produce(x, y, z, index, r, c, rows, WIDTH, SOURCE)
    if across is not None:
        peaks = tl.load(row_peaks + r, mask=r < padded_rows, other=0)
        exponents = exponent_for(peaks, LARGEST_BITS, 1, LOWEST)
        tl.store(across_scales + r, scale_for(exponents, peaks), mask=(r < padded_rows) & (index % ACROSS == 0))
        for part in tl.static_range(PARTS):
            codes = (values[part] * inverse_for(exponents)[:, None]).to(ELEMENT)
            store_across(across + part * PADDED, codes, r, c, padded_rows, PADDED, PARTS)
    if down is not None:
        for part in tl.static_range(PARTS):
            peaks_down = tl.load(column_peaks + part * PADDED + c, mask=c < PADDED, other=0)
            exponents_down = exponent_for(peaks_down, LARGEST_BITS, 1, LOWEST)
            scales = scale_for(exponents_down, peaks_down)
            tl.store(down_scales + part * PADDED + c, scales, mask=(c < PADDED) & (index < ACROSS))
            codes = (values[part] * inverse_for(exponents_down)[None, :]).to(ELEMENT)
            store_down(down + padded_rows.to(tl.int64) * (part * PADDED), codes, r, c, padded_rows, PADDED)


@triton.jit
def _random_bits(places: tl.tensor, seed: tl.tensor) -> tl.tensor:
    bits = places.to(tl.uint32) * 0x9E3779B1 + tl.load(seed).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _mx_values(
    values: tl.tensor,
    noise: tl.tensor,
    AXIS: tl.constexpr,
    LARGEST_BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    MIN_EXPONENT: tl.constexpr,
) -> tl.tensor:
    """Rounds in groups along AXIS. A tile is one group high."""
    if AXIS == 1:
        groups = tl.reshape(values, (values.shape[0], values.shape[1] // GROUP, GROUP))
        peaks = tl.max(magnitudes(groups), 2, keep_dims=True)
    else:
        groups = values
        peaks = tl.max(magnitudes(groups), 0, keep_dims=True)
    exponents = exponent_for(peaks, LARGEST_BITS, 1, -127)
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
    return tl.reshape(rounded * scale_for(exponents, peaks), values.shape).to(tl.bfloat16)


@triton.jit(do_not_specialize=["rows"])
def round_mx(
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    seed: tl.tensor,
    across: tl.tensor,
    down: tl.tensor,
    rows: tl.tensor,
    SOURCE: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LARGEST_BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    MIN_EXPONENT: tl.constexpr,
) -> None:
    r, c = tile_at(tl.program_id(0), WIDTH, ROWS, COLUMNS)
    values, mask = produce(x, y, z, tl.program_id(0), r, c, rows, WIDTH, SOURCE), inside(r, c, rows, WIDTH)
    for part in tl.static_range(PARTS):
        places = (r[:, None] * PARTS + part) * WIDTH + c[None, :]
        low = None if seed is None else _random_bits(places, seed) & 0xFFFF
        high = None if seed is None else _random_bits(places, seed) >> 16
        if across is not None:
            tl.store(across + places, _mx_values(values[part], low, 1, LARGEST_BITS, MANTISSA, MIN_EXPONENT), mask)
        if down is not None:
            tl.store(down + places, _mx_values(values[part], high, 0, LARGEST_BITS, MANTISSA, MIN_EXPONENT), mask)


def cast(source: str, inputs: Sequence[Tensor], rounding: Rounding, to: Cast, seed: Tensor | None, last: Guess) -> None:
    (rows, width), parts = shape_of(source, inputs), 2 if source == "swiglu_gradient" else 1
    element, width = rounding.element, width // parts
    reading = (*inputs, None, None)[:3]
    keeping = (inputs[0], *to.kept) if source == "swiglu" else reading
    values, scales = (to.across.values, to.down.values), (to.across.scales, to.down.scales)

    def run(kernel: triton.JITFunction, *tensors: Tensor | None, **constants: object) -> None:
        height, columns, warps = CASTS[kernel.__name__, "plain" if source == "gained" else source]
        tiles = -(-rows // height) * -(-width // columns)
        grid = (min(tiles, RESIDENT_PROGRAMS) if constants.get("AGAIN") else tiles, 1)
        sizes = {"WIDTH": width, "PARTS": parts, "ROWS": height, "COLUMNS": columns, "num_warps": warps}
        launch(kernel, grid, *tensors, rows, SOURCE=source, **sizes, **constants)

    if rounding.cover == "g32":
        bits = {"MANTISSA": element.mantissa_bits, "MIN_EXPONENT": element.min_exponent}
        run(round_mx, *keeping, seed, *values, LARGEST_BITS=rounding.largest_bits, **bits)
        return
    assert element.dtype is not None
    fp8 = {"PADDED": width + -width % ALIGN, "ELEMENT": ELEMENTS[element.dtype]}
    fp8 |= {"LARGEST_BITS": rounding.largest_bits, "LOWEST": rounding.lowest}
    if rounding.cover == "row":
        counts = [len(each) for each in scales]
        peaks = inputs[0].new_zeros(sum(counts), dtype=torch.int32).split(counts)
        run(find_peaks, *reading, *peaks)
        run(round_by_row, *keeping, *peaks, *values, *scales, **fp8)
        return
    peak = inputs[0].new_zeros(1, dtype=torch.int32)
    rest = (torch.zeros_like(peak) if last.peak is None else last.peak, peak, *values, *scales)
    run(round_by_tensor, *keeping, *rest, **fp8, STEP=rounding.step, AGAIN=False)
    run(round_by_tensor, *reading, *rest, **fp8, STEP=rounding.step, AGAIN=True)
    last.peak = peak
