"""What the Triton quantize kernels of training share: one tile's prologue, scales, and stores of fp8 codes.

`index` counts the tiles, and `r` and `c` are one's rows and columns. Elements outside the matrix come out as zero.
"""

import math

import torch
import triton
import triton.language as tl

ELEMENTS = {torch.float8_e4m3fn: tl.float8e4nv, torch.float8_e5m2: tl.float8e5}
GROUP = tl.constexpr(32)
GELU_LINEAR, GELU_CUBIC = tl.constexpr(math.sqrt(8 / math.pi)), tl.constexpr(0.044715 * math.sqrt(8 / math.pi))
E4M3_LARGEST_BITS = tl.constexpr(0x43E00000)


@triton.jit
def magnitudes(values: tl.tensor) -> tl.tensor:
    """As integers, they keep their order, and NaN is the largest."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def exponent_for(amax: tl.tensor, LARGEST_BITS: tl.constexpr, STEP: tl.constexpr, LOWEST: tl.constexpr) -> tl.tensor:
    exponent = (amax + (0x7FFFFF - LARGEST_BITS)) >> 23
    return tl.minimum(tl.maximum((exponent + (STEP - 1)) & -STEP, LOWEST), 126)


@triton.jit
def inverse_for(exponent: tl.tensor) -> tl.tensor:
    return ((127 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def scale_for(exponent: tl.tensor, amax: tl.tensor) -> tl.tensor:
    bits = tl.maximum((exponent + 127) << 23, 1 << 22)  # 2 ** -127 is subnormal
    return tl.where(amax < 0x7F800000, bits, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def random_bits(offsets: tl.tensor, seed: tl.tensor) -> tl.tensor:
    bits = offsets.to(tl.uint32) * 0x9E3779B1 + tl.load(seed).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def tile_at(index: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    ROW_TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    r = (index // ROW_TILES * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    return r, index % ROW_TILES * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def inside(r: tl.tensor, c: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return (r < rows)[:, None] & (c < WIDTH)[None, :]


@triton.jit
def _load(matrix: tl.tensor, r: tl.tensor, c: tl.tensor, STRIDE: tl.constexpr, mask: tl.tensor) -> tl.tensor:
    return tl.load(matrix + r[:, None] * STRIDE + c[None, :], mask=mask, other=0)


@triton.jit
def _saved_scales(
    scales: tl.tensor, index: tl.tensor, x: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, PART: tl.constexpr
) -> tl.tuple:
    r, groups = tile_at(index, WIDTH // GROUP, x.shape[0], x.shape[1] // GROUP)
    pointers = scales + (r[:, None] * 2 + PART) * (WIDTH // GROUP) + groups[None, :]
    return pointers, inside(r, groups, rows, WIDTH // GROUP)


@triton.jit
def _save(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, index: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, PART: tl.constexpr,
) -> None:  # fmt: skip
    groups = tl.reshape(x, (x.shape[0], x.shape[1] // GROUP, GROUP))
    amax = tl.max(magnitudes(groups), 2)
    exponents = exponent_for(amax, E4M3_LARGEST_BITS, 1, -127)
    rounded = tl.reshape(groups * inverse_for(exponents)[:, :, None], x.shape).to(tl.float8e4nv)
    pointers = codes + (r[:, None] * 2 + PART) * WIDTH + c[None, :]
    tl.store(pointers, rounded.to(tl.uint8, bitcast=True), mask=inside(r, c, rows, WIDTH))
    scale_pointers, mask = _saved_scales(scales, index, x, rows, WIDTH, PART)
    tl.store(scale_pointers, scale_for(exponents, amax).to(tl.bfloat16), mask=mask)


@triton.jit
def _load_saved(
    codes: tl.tensor, scales: tl.tensor, index: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, PART: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x = _load(codes + PART * WIDTH, r, c, 2 * WIDTH, inside(r, c, rows, WIDTH))
    if scales is not None:
        pointers, mask = _saved_scales(scales, index, x, rows, WIDTH, PART)
        groups = tl.reshape(x, (x.shape[0], x.shape[1] // GROUP, GROUP)).to(tl.float8e4nv, bitcast=True)
        x = tl.reshape(groups.to(tl.float32) * tl.load(pointers, mask, 0).to(tl.float32)[:, :, None], x.shape)
    return x.to(tl.float32)


@triton.jit
def load_stack(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, Y_ROW: tl.constexpr, Z_ROW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    starts = x + r[:, None] * WIDTH
    if y is not None:
        starts = tl.where(r[:, None] < Y_ROW, starts, y + (r[:, None] - Y_ROW) * WIDTH)
    if z is not None:
        starts = tl.where(r[:, None] < Z_ROW, starts, z + (r[:, None] - Z_ROW) * WIDTH)
    return tl.load(starts + c[None, :], inside(r, c, rows, WIDTH), 0)


@triton.jit
def _gating(gate: tl.tensor, GELU: tl.constexpr) -> tl.tuple:
    """SiLU and GELU are both gate * sigmoid(u). This is that sigmoid, and the derivative of u."""
    u, slope = gate, 1.0
    if GELU:
        u, slope = gate * (GELU_LINEAR + GELU_CUBIC * gate * gate), GELU_LINEAR + 3 * GELU_CUBIC * gate * gate
    return tl.sigmoid(u), slope


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, saved: tl.tensor, saved_scales: tl.tensor, index: tl.tensor, r: tl.tensor,
    c: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, GELU: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if saved is not None:
        _save(gate, saved, saved_scales, index, r, c, rows, WIDTH, 0)
        _save(up, saved, saved_scales, index, r, c, rows, WIDTH, 1)
    return gate * _gating(gate, GELU)[0] * up


@triton.jit
def apply_prologue(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, index: tl.tensor, r: tl.tensor, c: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr, PROLOGUE: tl.constexpr, Y_ROW: tl.constexpr, Z_ROW: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tile in float32. SwiGLU's gradient has a second, WIDTH columns further on; the others repeat the first.

    x, y and z are the prologue's inputs. SwiGLU has one, and writes its `saved` form to the others if it gets them.
    In a stack, y and z start at Y_ROW and Z_ROW.
    """
    mask = inside(r, c, rows, WIDTH)
    if PROLOGUE == "swiglu" or PROLOGUE == "geglu":
        gate = _load(x, r, c, 2 * WIDTH, mask).to(tl.float32)
        up = _load(x + WIDTH, r, c, 2 * WIDTH, mask).to(tl.float32)
        first = gated(gate, up, y, z, index, r, c, rows, WIDTH, PROLOGUE == "geglu")
    elif PROLOGUE == "stack":
        first = load_stack(x, y, z, r, c, rows, WIDTH, Y_ROW, Z_ROW).to(tl.float32)
    else:
        first = _load(x, r, c, WIDTH, mask).to(tl.float32)
    if PROLOGUE == "norm_weight":
        first *= tl.load(y + c, mask=c < WIDTH, other=0).to(tl.float32)[None, :]
    second = first
    if PROLOGUE == "swiglu_backward" or PROLOGUE == "geglu_backward":
        gate = _load_saved(y, z, index, r, c, rows, WIDTH, 0)
        up = _load_saved(y, z, index, r, c, rows, WIDTH, 1)
        sigmoid, slope = _gating(gate, PROLOGUE == "geglu_backward")
        second = first * sigmoid * gate
        first = first * sigmoid * up * (1 + gate * (1 - sigmoid) * slope)
    return first, second


@triton.jit
def store_rowwise(
    out: tl.tensor, codes: tl.tensor, r: tl.tensor, c: tl.tensor, padded_rows: tl.tensor,
    PADDED: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    pointers = out + r[:, None] * (PARTS * PADDED) + c[None, :]
    tl.store(pointers, codes.to(tl.uint8, bitcast=True), mask=inside(r, c, padded_rows, PADDED))


@triton.jit
def store_columnwise(
    out: tl.tensor, codes: tl.tensor, r: tl.tensor, c: tl.tensor, padded_rows: tl.tensor, PADDED: tl.constexpr
) -> None:
    pointers = out + c[None, :].to(tl.int64) * padded_rows + r[:, None]
    tl.store(pointers, codes.to(tl.uint8, bitcast=True), mask=inside(r, c, padded_rows, PADDED))


@triton.jit
def store_both(
    rowwise: tl.tensor, columnwise: tl.tensor, values: tl.tuple, exponent: tl.tensor, r: tl.tensor, c: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr, PADDED: tl.constexpr, ELEMENT: tl.constexpr,
) -> None:  # fmt: skip
    """Each copy gets a conversion of its own: ptxas 12 corrupts fp8 codes that are stored both as words and as bytes.

    The grid is one program high, which the compiler cannot know.
    """
    padded_rows = (rows + 15) // 16 * 16
    for part in tl.static_range(PARTS):
        if rowwise is not None:
            codes = (values[part] * inverse_for(exponent)).to(ELEMENT)
            store_rowwise(rowwise + part * PADDED, codes, r, c, padded_rows, PADDED, PARTS)
        if columnwise is not None:
            codes = (values[part] * inverse_for(exponent + tl.program_id(1))).to(ELEMENT)
            store_columnwise(columnwise + padded_rows.to(tl.int64) * (part * PADDED), codes, r, c, padded_rows, PADDED)


@triton.jit
def correct_exponent(
    amax: tl.tensor, last_amax: tl.tensor, rowwise_scale: tl.tensor, columnwise_scale: tl.tensor,
    LARGEST_BITS: tl.constexpr, STEP: tl.constexpr, LOWEST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of the amax that a first pass found. One program stores that for the next call, and the scales."""
    found, is_first = tl.load(amax + 1), tl.program_id(0) == 0
    exponent = exponent_for(found, LARGEST_BITS, STEP, LOWEST)
    tl.store(last_amax, found, mask=is_first)
    if rowwise_scale is not None:
        tl.store(rowwise_scale, scale_for(exponent, found), mask=is_first)
    if columnwise_scale is not None:
        tl.store(columnwise_scale, scale_for(exponent, found), mask=is_first)
    return exponent
