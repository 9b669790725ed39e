"""What the Triton quantize kernels of training share: one tile's prologue, scales, and stores of fp8 codes.

`index` counts the tiles, and `r` and `c` are one's rows and columns. Elements outside the matrix come out as zero.
"""

import triton
import triton.language as tl

GROUP = tl.constexpr(32)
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
def apply_prologue(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, index: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, PROLOGUE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tile in float32. SwiGLU's gradient has a second, WIDTH columns further on; the others repeat the first.

    x, y and z are the prologue's inputs. SwiGLU has one, and writes its `saved` form to the others if it gets them.
    """
    mask = inside(r, c, rows, WIDTH)
    if PROLOGUE == "swiglu":
        gate = _load(x, r, c, 2 * WIDTH, mask).to(tl.float32)
        up = _load(x + WIDTH, r, c, 2 * WIDTH, mask).to(tl.float32)
        if y is not None:
            _save(gate, y, z, index, r, c, rows, WIDTH, 0)
            _save(up, y, z, index, r, c, rows, WIDTH, 1)
        first = gate * tl.sigmoid(gate) * up
    else:
        first = _load(x, r, c, WIDTH, mask).to(tl.float32)
    if PROLOGUE == "norm_weight":
        first *= tl.load(y + c, mask=c < WIDTH, other=0).to(tl.float32)[None, :]
    second = first
    if PROLOGUE == "swiglu_backward":
        gate = _load_saved(y, z, index, r, c, rows, WIDTH, 0)
        up = _load_saved(y, z, index, r, c, rows, WIDTH, 1)
        sigmoid = tl.sigmoid(gate)
        second = first * sigmoid * gate
        first = first * sigmoid * up * (1 + gate * (1 - sigmoid))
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
