"""Norms, RoPE and the cross-entropy in Triton, a row to a program. Bound by memory. `plain` defines the results."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.kernels.gemm.triton.common import block_for
from thinbit.kernels.training.launch import RESIDENT_PROGRAMS, launch


@triton.jit
def add_and_normalize(
    hidden: tl.tensor,
    branch: tl.tensor,
    total: tl.tensor,
    unit: tl.tensor,
    inverse_rms: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    places, mask = row * WIDTH + c, c < WIDTH
    x = tl.load(hidden + places, mask, 0)
    if branch is not None:
        x = (x.to(tl.float32) + tl.load(branch + places, mask, 0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + places, x, mask)
    if unit is not None:
        wide = x.to(tl.float32)
        factor = tl.rsqrt(tl.sum(wide * wide) / WIDTH + EPSILON)
        tl.store(inverse_rms + row, factor)
        tl.store(unit + places, (wide * factor).to(unit.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    grad: tl.tensor,
    unit: tl.tensor,
    inverse_rms: tl.tensor,
    gains: tl.tensor,
    bypass: tl.tensor,
    grad_hidden: tl.tensor,
    partial_sums: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program sums the gains' gradient over its own rows, so that the bits repeat."""
    c = tl.arange(0, BLOCK)
    mask, sums = c < WIDTH, tl.zeros([BLOCK], tl.float32)
    gain = tl.load(gains + c, mask, 0).to(tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        places = tl.cast(row, tl.int64) * WIDTH + c
        g, x = tl.load(grad + places, mask, 0).to(tl.float32), tl.load(unit + places, mask, 0).to(tl.float32)
        around, factor = tl.load(bypass + places, mask, 0).to(tl.float32), tl.load(inverse_rms + row)
        sums += g * x
        result = (g * gain - x * (tl.sum(g * x * gain) / WIDTH)) * factor + around
        tl.store(grad_hidden + places, result.to(grad_hidden.dtype.element_ty), mask)
    tl.store(partial_sums + tl.program_id(0) * WIDTH + c, sums, mask)


@triton.jit
def _turn(
    joined: tl.tensor,
    part: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    source, target = (part, joined) if BACKWARD else (joined, part)
    heads, c = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    places, mask = heads * (2 * HALF) + c, (heads < HEADS) & (c < HALF)
    low, high = tl.load(source + places, mask), tl.load(source + places + HALF, mask)
    if cos is not None:
        cos_low, cos_high = tl.load(cos + c, c < HALF).to(tl.float32), tl.load(cos + HALF + c, c < HALF).to(tl.float32)
        sin_low, sin_high = tl.load(sin + c, c < HALF).to(tl.float32), tl.load(sin + HALF + c, c < HALF).to(tl.float32)
        into_low, into_high = (sin_high, -sin_low) if BACKWARD else (-sin_low, sin_high)
        low, high = low.to(tl.float32), high.to(tl.float32)
        low, high = low * cos_low + high * into_low, high * cos_high + low * into_high
    tl.store(target + places, low.to(target.dtype.element_ty), mask)
    tl.store(target + places + HALF, high.to(target.dtype.element_ty), mask)


@triton.jit
def rotate_heads(
    joined: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """The grid is the rows of `cos` by how often they repeat. `q` and `v` may be absent."""
    Q: tl.constexpr = HEADS * 2 * HALF
    KV: tl.constexpr = KV_HEADS * 2 * HALF
    position = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + position
    joined, cos, sin = joined + row * (Q + 2 * KV), cos + position * (2 * HALF), sin + position * (2 * HALF)
    if q is not None:
        _turn(joined, q + row * Q, cos, sin, HEADS, HALF, BLOCK_HEADS, BLOCK_HALF, BACKWARD)
    _turn(joined + Q, k + row * KV, cos, sin, KV_HEADS, HALF, BLOCK_KV, BLOCK_HALF, BACKWARD)
    if v is not None:
        _turn(joined + Q + KV, v + row * KV, None, None, KV_HEADS, HALF, BLOCK_KV, BLOCK_HALF, BACKWARD)


@triton.jit
def softmax_loss(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    IGNORED: tl.constexpr,
    LIFT: tl.constexpr,
) -> None:
    """It reads the row for its normalizer, then again, from cache, to replace it with its gradient."""
    row = tl.program_id(0).to(tl.int64)
    logits, target = logits + row * WIDTH, tl.load(targets + row)
    peak, total, chosen = tl.full([], -3e38, tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        c = start + tl.arange(0, BLOCK)
        x = tl.load(logits + c, c < WIDTH, float("-inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(x))
        total, peak = total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher)), higher
        chosen += tl.sum(tl.where(c == target, x, 0))
    counted = target != IGNORED
    normalizer = tl.where(counted & ((target < 0) | (target >= WIDTH)), float("nan"), peak + tl.log(total))
    tl.store(losses + row, tl.where(counted, normalizer - chosen, 0))
    for start in range(0, WIDTH, BLOCK):
        c = start + tl.arange(0, BLOCK)
        p = tl.exp(tl.load(logits + c, c < WIDTH).to(tl.float32) - normalizer)
        gradient = tl.where(c == target, p - 1, p) * tl.where(counted, LIFT, 0.0)
        tl.store(logits + c, gradient.to(logits.dtype.element_ty), c < WIDTH)


def add(hidden: Tensor, branch: Tensor, total: Tensor) -> None:
    """torch's own addition is slower where the two dtypes differ."""
    launch(add_and_normalize, (len(hidden), 1), hidden, branch, total, None, None, **_whole_row(hidden), EPSILON=0.0)


def normalize(
    hidden: Tensor, branch: Tensor | None, total: Tensor | None, unit: Tensor, inverse_rms: Tensor, epsilon: float
) -> None:
    tensors = (hidden, branch, total, unit, inverse_rms)
    launch(add_and_normalize, (len(hidden), 1), *tensors, **_whole_row(hidden), EPSILON=epsilon)


def norm_gradient(
    grad: Tensor, unit: Tensor, inverse_rms: Tensor, gains: Tensor, bypass: Tensor, grad_hidden: Tensor
) -> Tensor:
    sums = grad.new_empty((min(len(grad), RESIDENT_PROGRAMS), grad.shape[1]), dtype=torch.float32)
    tensors = (grad, unit, inverse_rms, gains, bypass, grad_hidden, sums)
    launch(norm_backward, (len(sums), 1), *tensors, len(grad), **_whole_row(grad))
    return sums.sum(0)


def rotate(joined: Tensor, parts: Sequence[Tensor], cos: Tensor, sin: Tensor, backward: bool) -> None:
    positions, size = cos.shape
    heads, kv_heads = (part.shape[1] // size for part in parts[:2])
    sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "HALF": size // 2}
    names = ("BLOCK_HEADS", "BLOCK_KV", "BLOCK_HALF")
    blocks = dict(zip(names, (block_for(each, 1, 2 * each) for each in sizes.values()), strict=True))
    widest = (heads if len(parts[0]) else kv_heads) * size
    grid, warps = (positions, len(joined) // positions), block_for(-(-widest // 1024), 1, 8)
    launch(rotate_heads, grid, joined, *parts, cos, sin, **sizes, **blocks, BACKWARD=backward, num_warps=warps)


def cross_entropy(logits: Tensor, targets: Tensor, losses: Tensor, ignored: int, lift: float) -> None:
    block = block_for(logits.shape[1], 256, 8192)
    constants = {"WIDTH": logits.shape[1], "BLOCK": block, "num_warps": max(1, block // 1024)}
    launch(softmax_loss, (len(logits), 1), logits, targets, losses, **constants, IGNORED=ignored, LIFT=lift)


def _whole_row(matrix: Tensor) -> dict[str, int]:
    block = block_for(matrix.shape[1], 1, 2 * matrix.shape[1])
    return {"WIDTH": matrix.shape[1], "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}
