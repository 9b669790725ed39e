"""A training step's RMSNorm, RoPE and cross-entropy in Triton, a row to a program. Bound by memory."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.gemm.triton.common import RESIDENT_PROGRAMS, block_for, launch


@triton.jit
def add_rms_norm(
    hidden: tl.tensor, branch: tl.tensor, total: tl.tensor, normed: tl.tensor, rstd: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, EPSILON: tl.constexpr,
) -> None:  # fmt: skip
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    offsets, mask = row * WIDTH + c, c < WIDTH
    x = tl.load(hidden + offsets, mask, 0)
    if branch is not None:
        x = (x.to(tl.float32) + tl.load(branch + offsets, mask, 0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + offsets, x, mask)
    if normed is not None:
        wide = x.to(tl.float32)
        factor = tl.rsqrt(tl.sum(wide * wide) / WIDTH + EPSILON)
        tl.store(rstd + row, factor)
        tl.store(normed + offsets, (wide * factor).to(normed.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_gradients(
    grad: tl.tensor, normed: tl.tensor, rstd: tl.tensor, weight: tl.tensor, grad_residual: tl.tensor,
    grad_hidden: tl.tensor, partial_grad_weight: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program sums the weight's gradient over its own rows, so the result is deterministic."""
    c = tl.arange(0, BLOCK)
    mask, acc = c < WIDTH, tl.zeros([BLOCK], tl.float32)
    w = tl.load(weight + c, mask, 0).to(tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        offsets = tl.cast(row, tl.int64) * WIDTH + c
        g = tl.load(grad + offsets, mask, 0).to(tl.float32)
        x = tl.load(normed + offsets, mask, 0).to(tl.float32)
        residual = tl.load(grad_residual + offsets, mask, 0).to(tl.float32)
        factor = tl.load(rstd + row)
        acc += g * x
        result = (g * w - x * (tl.sum(g * x * w) / WIDTH)) * factor + residual
        tl.store(grad_hidden + offsets, result.to(grad_hidden.dtype.element_ty), mask)
    tl.store(partial_grad_weight + tl.program_id(0) * WIDTH + c, acc, mask)


@triton.jit
def _rope(
    qkv: tl.tensor, part: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    source, target = (part, qkv) if BACKWARD else (qkv, part)
    heads, c = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    offsets, mask = heads * (2 * HALF) + c, (heads < HEADS) & (c < HALF)
    low, high = tl.load(source + offsets, mask), tl.load(source + offsets + HALF, mask)
    if cos is not None:
        cos_low, cos_high = tl.load(cos + c, c < HALF).to(tl.float32), tl.load(cos + HALF + c, c < HALF).to(tl.float32)
        sin_low, sin_high = tl.load(sin + c, c < HALF).to(tl.float32), tl.load(sin + HALF + c, c < HALF).to(tl.float32)
        into_low, into_high = (sin_high, -sin_low) if BACKWARD else (-sin_low, sin_high)
        low, high = low.to(tl.float32), high.to(tl.float32)
        low, high = low * cos_low + high * into_low, high * cos_high + low * into_high
    tl.store(target + offsets, low.to(target.dtype.element_ty), mask)
    tl.store(target + offsets + HALF, high.to(target.dtype.element_ty), mask)


@triton.jit
def rope_heads(
    qkv: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_KV: tl.constexpr,
    BLOCK_HALF: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is the rows of `cos` by how often they repeat. `q` and `v` may be absent."""
    Q: tl.constexpr = HEADS * 2 * HALF
    KV: tl.constexpr = KV_HEADS * 2 * HALF
    position = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + position
    qkv, cos, sin = qkv + row * (Q + 2 * KV), cos + position * (2 * HALF), sin + position * (2 * HALF)
    if q is not None:
        _rope(qkv, q + row * Q, cos, sin, HEADS, HALF, BLOCK_HEADS, BLOCK_HALF, BACKWARD)
    _rope(qkv + Q, k + row * KV, cos, sin, KV_HEADS, HALF, BLOCK_KV, BLOCK_HALF, BACKWARD)
    if v is not None:
        _rope(qkv + Q + KV, v + row * KV, None, None, KV_HEADS, HALF, BLOCK_KV, BLOCK_HALF, BACKWARD)


@triton.jit
def cross_entropy_rows(
    logits: tl.tensor, targets: tl.tensor, losses: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, IGNORED: tl.constexpr, LOSS_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """Reads the row for its log-sum-exp, then again, from cache, to replace it with its gradient."""
    row = tl.program_id(0).to(tl.int64)
    logits, target = logits + row * WIDTH, tl.load(targets + row)
    row_max, total, chosen = tl.full([], -3e38, tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        c = start + tl.arange(0, BLOCK)
        x = tl.load(logits + c, c < WIDTH, float("-inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(x))
        total = total * tl.exp(row_max - new_max) + tl.sum(tl.exp(x - new_max))
        row_max = new_max
        chosen += tl.sum(tl.where(c == target, x, 0))
    counted = target != IGNORED
    lse = tl.where(counted & ((target < 0) | (target >= WIDTH)), float("nan"), row_max + tl.log(total))
    tl.store(losses + row, tl.where(counted, lse - chosen, 0))
    for start in range(0, WIDTH, BLOCK):
        c = start + tl.arange(0, BLOCK)
        p = tl.exp(tl.load(logits + c, c < WIDTH).to(tl.float32) - lse)
        gradient = tl.where(c == target, p - 1, p) * tl.where(counted, LOSS_SCALE, 0.0)
        tl.store(logits + c, gradient.to(logits.dtype.element_ty), c < WIDTH)


def add(hidden: Tensor, branch: Tensor, total: Tensor) -> None:
    """torch's own addition is slower where the two dtypes differ."""
    launch(add_rms_norm, (len(hidden), 1), hidden, branch, total, None, None, **_whole_row(hidden), EPSILON=0.0)


def rms_norm(
    hidden: Tensor, branch: Tensor | None, total: Tensor | None, normed: Tensor, rstd: Tensor, epsilon: float
) -> None:
    tensors = (hidden, branch, total, normed, rstd)
    launch(add_rms_norm, (len(hidden), 1), *tensors, **_whole_row(hidden), EPSILON=epsilon)


def rms_norm_backward(
    grad: Tensor, normed: Tensor, rstd: Tensor, weight: Tensor, grad_residual: Tensor, grad_hidden: Tensor
) -> Tensor:
    acc = grad.new_empty((min(len(grad), RESIDENT_PROGRAMS), grad.shape[1]), dtype=torch.float32)
    tensors = (grad, normed, rstd, weight, grad_residual, grad_hidden, acc)
    launch(rms_norm_gradients, (len(acc), 1), *tensors, len(grad), **_whole_row(grad))
    return acc.sum(0)


def rope(qkv: Tensor, parts: Sequence[Tensor], cos: Tensor, sin: Tensor, *, backward: bool) -> None:
    positions, size = cos.shape
    heads, kv_heads = (part.shape[1] // size for part in parts[:2])
    sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "HALF": size // 2}
    blocks = {"BLOCK_HEADS": _block(heads), "BLOCK_KV": _block(kv_heads), "BLOCK_HALF": _block(size // 2)}
    widest = (heads if len(parts[0]) else kv_heads) * size
    warps = block_for(cdiv(widest, 1024), 1, 8)
    grid = (positions, len(qkv) // positions)
    launch(rope_heads, grid, qkv, *parts, cos, sin, **sizes, **blocks, BACKWARD=backward, num_warps=warps)


def cross_entropy(logits: Tensor, targets: Tensor, losses: Tensor, ignored: int, loss_scale: float) -> None:
    block = block_for(logits.shape[1], 256, 8192)
    constants = {"WIDTH": logits.shape[1], "BLOCK": block, "IGNORED": ignored, "num_warps": max(1, block // 1024)}
    launch(cross_entropy_rows, (len(logits), 1), logits, targets, losses, **constants, LOSS_SCALE=loss_scale)


def _block(size: int) -> int:
    return block_for(size, 1, 2 * size)


def _whole_row(matrix: Tensor) -> dict[str, int]:
    block = _block(matrix.shape[1])
    return {"WIDTH": matrix.shape[1], "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}
