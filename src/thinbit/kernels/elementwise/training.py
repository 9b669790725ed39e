"""A training step's RMSNorm, RoPE and cross-entropy in Triton, a row to a program. Bound by memory."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.allocation import empty
from thinbit.kernels.elementwise.training_reference import HeadNorms, Quantizing
from thinbit.kernels.gemm.triton.common import RESIDENT_PROGRAMS, block_for, launch
from thinbit.kernels.quantize import training as quantizer
from thinbit.kernels.quantize.training_tiles import ELEMENTS, exponent_for, inverse_for, magnitudes


@triton.jit
def _first_pass(
    values: tl.tensor, codes: tl.tensor, mask: tl.tensor, amax: tl.tensor,
    ELEMENT: tl.constexpr, LARGEST_BITS: tl.constexpr, LOWEST: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores a row as `quantize_per_tensor`'s first pass would, and gives its magnitudes."""
    inverse = inverse_for(exponent_for(tl.load(amax), LARGEST_BITS, STEP, LOWEST))
    tl.store(codes, (values * inverse).to(ELEMENT).to(tl.uint8, bitcast=True), mask)
    return magnitudes(values)


@triton.jit
def add_rms_norm(
    hidden: tl.tensor, branch: tl.tensor, branch_weight: tl.tensor, total: tl.tensor, normed: tl.tensor,
    rstd: tl.tensor, weight: tl.tensor, codes: tl.tensor, amax: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, EPSILON: tl.constexpr,
    ELEMENT: tl.constexpr, LARGEST_BITS: tl.constexpr, LOWEST: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    offsets, mask = row * WIDTH + c, c < WIDTH
    x = tl.load(hidden + offsets, mask, 0)
    if branch is not None:
        added = tl.load(branch + offsets, mask, 0).to(tl.float32)
        if branch_weight is not None:
            added *= tl.load(branch_weight + c, mask, 0).to(tl.float32)
        x = (x.to(tl.float32) + added).to(total.dtype.element_ty)
        tl.store(total + offsets, x, mask)
    if normed is not None:
        wide = x.to(tl.float32)
        factor = tl.rsqrt(tl.sum(wide * wide) / WIDTH + EPSILON)
        tl.store(rstd + row, factor)
        rounded = (wide * factor).to(normed.dtype.element_ty)
        tl.store(normed + offsets, rounded, mask)
        if codes is not None:
            values = rounded.to(tl.float32) * tl.load(weight + c, mask, 0).to(tl.float32)
            found = _first_pass(values, codes + offsets, mask, amax, ELEMENT, LARGEST_BITS, LOWEST, STEP)
            tl.atomic_max(amax + 1, tl.max(found), sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def rms_norm_gradients(
    grad: tl.tensor, normed: tl.tensor, rstd: tl.tensor, weight: tl.tensor, grad_residual: tl.tensor,
    grad_hidden: tl.tensor, partial_grad_weight: tl.tensor, codes: tl.tensor, amax: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    ELEMENT: tl.constexpr, LARGEST_BITS: tl.constexpr, LOWEST: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Each program sums the weight's gradient over its own rows, so the result is deterministic."""
    c = tl.arange(0, BLOCK)
    mask, acc, largest = c < WIDTH, tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK // 16], tl.int32)
    w = tl.load(weight + c, mask, 0).to(tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        offsets = tl.cast(row, tl.int64) * WIDTH + c
        g = tl.load(grad + offsets, mask, 0).to(tl.float32)
        x = tl.load(normed + offsets, mask, 0).to(tl.float32)
        residual = 0.0 if grad_residual is None else tl.load(grad_residual + offsets, mask, 0).to(tl.float32)
        factor = tl.load(rstd + row)
        acc += g * x
        result = ((g * w - x * (tl.sum(g * x * w) / WIDTH)) * factor + residual).to(grad_hidden.dtype.element_ty)
        tl.store(grad_hidden + offsets, result, mask)
        if codes is not None:
            found = _first_pass(result.to(tl.float32), codes + offsets, mask, amax, ELEMENT, LARGEST_BITS, LOWEST, STEP)
            largest = tl.maximum(largest, tl.max(tl.reshape(found, (BLOCK // 16, 16), can_reorder=True), 1))
    if partial_grad_weight is not None:
        tl.store(partial_grad_weight + tl.program_id(0) * WIDTH + c, acc, mask)
    if codes is not None:
        tl.atomic_max(amax + 1, tl.max(largest), sem="relaxed")


@triton.jit
def _halves(pointers: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return tl.load(pointers, mask, 0).to(tl.float32), tl.load(pointers + HALF, mask, 0).to(tl.float32)


@triton.jit
def _rope(
    qkv: tl.tensor, part: tl.tensor, cos: tl.tensor, sin: tl.tensor, weight: tl.tensor, before: tl.tensor,
    grad_weight: tl.tensor,
    HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
    EPSILON: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """One token's heads of one kind. With a `weight`, each is normed first. The backward pass reads them `before`."""
    source, target = (part, qkv) if BACKWARD else (qkv, part)
    heads, c = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    offsets, mask = heads * (2 * HALF) + c, (heads < HEADS) & (c < HALF)
    low, high = _halves(source + offsets, mask, HALF)
    if weight is not None:
        x_low, x_high = _halves(before + offsets, mask, HALF) if BACKWARD else (low, high)
        rstd = tl.rsqrt(tl.sum(x_low * x_low + x_high * x_high, 1, keep_dims=True) / (2 * HALF) + EPSILON)
        rstd = tl.where(heads < HEADS, rstd, 0)
        x_low, x_high = x_low * rstd, x_high * rstd
        weight_low, weight_high = _halves(weight + c, c < HALF, HALF)
        if not BACKWARD:
            low, high = x_low * weight_low, x_high * weight_high
    if cos is not None:
        cos_low, cos_high = _halves(cos + c, c < HALF, HALF)
        sin_low, sin_high = _halves(sin + c, c < HALF, HALF)
        into_low, into_high = (sin_high, -sin_low) if BACKWARD else (-sin_low, sin_high)
        low, high = low * cos_low + high * into_low, high * cos_high + low * into_high
    if weight is not None and BACKWARD:
        tl.store(grad_weight + c, tl.sum(low * x_low, 0, keep_dims=True), c < HALF)
        tl.store(grad_weight + HALF + c, tl.sum(high * x_high, 0, keep_dims=True), c < HALF)
        low, high = low * weight_low, high * weight_high
        mean = tl.sum(low * x_low + high * x_high, 1, keep_dims=True) / (2 * HALF)
        low, high = (low - x_low * mean) * rstd, (high - x_high * mean) * rstd
    tl.store(target + offsets, low.to(target.dtype.element_ty), mask)
    tl.store(target + offsets + HALF, high.to(target.dtype.element_ty), mask)


@triton.jit
def rope_heads(
    qkv: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor, q_weight: tl.tensor,
    k_weight: tl.tensor, before: tl.tensor, partials: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_KV: tl.constexpr,
    BLOCK_HALF: tl.constexpr, EPSILON: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is the rows of `cos` by how often they repeat. `q` and `v` may be absent.

    `partials` takes each token's share of the gradients of both norm weights.
    """
    Q: tl.constexpr = HEADS * 2 * HALF
    KV: tl.constexpr = KV_HEADS * 2 * HALF
    position = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + position
    qkv, cos, sin = qkv + row * (Q + 2 * KV), cos + position * (2 * HALF), sin + position * (2 * HALF)
    q_before = None if before is None else before + row * (Q + 2 * KV)
    k_before = None if before is None else q_before + Q
    q_partial = None if before is None else partials + row * (4 * HALF)
    k_partial = None if before is None else q_partial + 2 * HALF
    if q is not None:
        q += row * Q
        _rope(qkv, q, cos, sin, q_weight, q_before, q_partial, HEADS, HALF, BLOCK_HEADS, BLOCK_HALF, EPSILON, BACKWARD)
    qkv, k = qkv + Q, k + row * KV
    _rope(qkv, k, cos, sin, k_weight, k_before, k_partial, KV_HEADS, HALF, BLOCK_KV, BLOCK_HALF, EPSILON, BACKWARD)
    if v is not None:
        _rope(qkv + KV, v + row * KV, None, None, None, None, None, KV_HEADS, HALF, BLOCK_KV, BLOCK_HALF, 0, BACKWARD)


@triton.jit
def _logits(pointers: tl.tensor, mask: tl.tensor, CAP: tl.constexpr) -> tl.tuple:
    """After the soft cap, and its derivative."""
    x, slope = tl.load(pointers, mask, 0).to(tl.float32), 1.0
    if CAP > 0:
        tanh = 2 * tl.sigmoid(x * (2 / CAP)) - 1
        x, slope = tanh * CAP, 1 - tanh * tanh
    return tl.where(mask, x, float("-inf")), slope


@triton.jit
def cross_entropy_rows(
    logits: tl.tensor, targets: tl.tensor, losses: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, IGNORED: tl.constexpr, CAP: tl.constexpr, LOSS_SCALE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Reads the row for its log-sum-exp, then again, from cache, for its gradient."""
    row = tl.program_id(0).to(tl.int64)
    logits, target = logits + row * WIDTH, tl.load(targets + row)
    row_max, total, chosen = tl.full([], -3e38, tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        c = start + tl.arange(0, BLOCK)
        x, _ = _logits(logits + c, c < WIDTH, CAP)
        new_max = tl.maximum(row_max, tl.max(x))
        total = total * tl.exp(row_max - new_max) + tl.sum(tl.exp(x - new_max))
        row_max = new_max
        chosen += tl.sum(tl.where(c == target, x, 0))
    counted = target != IGNORED
    lse = tl.where(counted & ((target < 0) | (target >= WIDTH)), float("nan"), row_max + tl.log(total))
    tl.store(losses + row, tl.where(counted, lse - chosen, 0))
    for start in range(0, WIDTH, BLOCK):
        c = start + tl.arange(0, BLOCK)
        x, slope = _logits(logits + c, c < WIDTH, CAP)
        p = tl.exp(x - lse)
        gradient = tl.where(c == target, p - 1, p) * tl.where(counted, LOSS_SCALE, 0.0) * slope
        if out.dtype.element_ty == tl.uint8:
            gradient = gradient.to(tl.float8e5).to(tl.uint8, bitcast=True)
        tl.store(out + row * OUT_STRIDE + c, gradient.to(out.dtype.element_ty), c < OUT_STRIDE)


def add(hidden: Tensor, branch: Sequence[Tensor], total: Tensor) -> None:
    """torch's own addition is slower where the two dtypes differ."""
    tensors = (hidden, *(*branch, None)[:2], total, *[None] * 5)
    launch(add_rms_norm, (len(hidden), 1), *tensors, **_whole_row(hidden), EPSILON=0.0, **_with_codes(None, hidden)[1])


def rms_norm(
    hidden: Tensor, branch: Sequence[Tensor], results: Sequence[Tensor], epsilon: float, weight: Tensor | None,
    into: Quantizing | None,
) -> None:  # fmt: skip
    normed = results[1]
    (codes, amax), constants = _with_codes(into, normed)
    tensors = (hidden, *(*branch, None, None)[:2], *results, weight, codes, amax)
    launch(add_rms_norm, (len(hidden), 1), *tensors, **_whole_row(hidden), EPSILON=epsilon, **constants)
    if into and weight is not None:
        quantizer.quantize("norm_weight", [normed, weight], *into, amax)


def rms_norm_backward(
    inputs: Sequence[Tensor], grad_residual: Tensor | None, results: Sequence[Tensor], into: Quantizing | None
) -> None:
    (rows, width), (grad_hidden, grad_weight) = inputs[0].shape, results
    programs = min(rows, RESIDENT_PROGRAMS * 2048 // max(2048, _block(width)))
    partials = empty(grad_hidden, (programs, len(grad_weight)), torch.float32)
    (codes, amax), constants = _with_codes(into, grad_hidden)
    tensors = (*inputs, grad_residual, grad_hidden, partials, codes, amax)
    launch(rms_norm_gradients, (programs, 1), *tensors, rows, **_whole_row(grad_hidden), **constants)
    if len(grad_weight):
        torch.sum(partials, 0, out=grad_weight)
    if into:
        quantizer.quantize("none", [grad_hidden], *into, amax)


def rope(
    qkv: Tensor, parts: Sequence[Tensor], cos: Tensor, sin: Tensor, norms: HeadNorms | None = None, *, backward: bool
) -> None:
    positions, size = cos.shape
    heads, kv_heads = (part.shape[1] // size for part in parts[:2])
    sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "HALF": size // 2, "EPSILON": norms.epsilon if norms else 0.0}
    blocks = {"BLOCK_HEADS": _block(heads), "BLOCK_KV": _block(kv_heads), "BLOCK_HALF": _block(size // 2)}
    widest = (heads if len(parts[0]) else kv_heads) * size
    warps = block_for(cdiv(widest, 1024), 1, 8)
    partials = empty(qkv, (len(qkv), 2, size), torch.float32) if norms and backward else None
    tensors = (qkv, *parts, cos, sin, *((*norms.weights, norms.before) if norms else [None] * 3), partials)
    launch(
        rope_heads, (positions, len(qkv) // positions), *tensors, **sizes, **blocks, BACKWARD=backward, num_warps=warps
    )
    if norms and partials is not None:
        torch.sum(partials, 0, out=norms.grad_weights)


def cross_entropy(
    logits: Tensor, targets: Tensor, losses: Tensor, out: Tensor, ignored: int, cap: float, loss_scale: float
) -> None:
    block = block_for(logits.shape[1], 256, 8192)
    constants = {"WIDTH": logits.shape[1], "BLOCK": block, "IGNORED": ignored, "num_warps": max(1, block // 1024)}
    launch(
        cross_entropy_rows,
        (len(logits), 1),
        logits,
        targets,
        losses,
        out,
        **constants,
        CAP=cap,
        LOSS_SCALE=loss_scale,
        OUT_STRIDE=out.shape[1],
    )


def _with_codes(into: Quantizing | None, matrix: Tensor) -> tuple[tuple[Tensor | None, ...], dict[str, Any]]:
    """The arguments of `_first_pass`. A norm makes it where the tensor has one scale, and its codes no padding."""
    if not into or into.format.cover != "tensor" or into.out.rowwise.values.shape != matrix.shape:
        return (None, None), dict.fromkeys(("ELEMENT", "LARGEST_BITS", "LOWEST", "STEP"))
    format, codes = into.format, into.out.rowwise.values
    constants = {"ELEMENT": ELEMENTS[codes.dtype], "LARGEST_BITS": format.largest_bits}
    return (codes, into.amax.start(matrix)), constants | {"LOWEST": format.lowest, "STEP": format.step}


def _block(size: int) -> int:
    return block_for(size, 1, 2 * size)


def _whole_row(matrix: Tensor) -> dict[str, int]:
    block = max(16, _block(matrix.shape[1]))
    return {"WIDTH": matrix.shape[1], "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}
