"""The training kernels in plain torch. They run where Triton's cannot, and define what those compute."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from thinbit.formats.elements import exponent_of, from_codes, power_of_two
from thinbit.formats.packing import pad_to
from thinbit.kernels.training.operands import GROUP, KEPT, Cast, Guess, Heads, Kept, Operand, Rounding, rounding_of

WORD = 0xFFFFFFFF


def cast(source: str, inputs: Sequence[Tensor], rounding: Rounding, to: Cast, seed: Tensor | None, _: Guess) -> None:
    """Fills the parts of `to` that are not empty. With a seed, MX values round up or down at random."""
    matrix = _produce(source, inputs)
    if to.kept.codes.numel():
        groups = inputs[0].float().reshape(-1, GROUP)
        scales, inverses = _scales(groups.abs().amax(1, keepdim=True), rounding_of(KEPT))
        to.kept.codes.copy_((groups * inverses).view_as(to.kept.codes))
        to.kept.scales.copy_(scales.view_as(to.kept.scales))
    bits = None if seed is None else _random_bits(matrix, seed)
    if to.across.values.numel():
        _round(matrix, rounding, to.across, None if bits is None else (bits & 0xFFFF) / 65536)
    if to.down.values.numel():
        _round(matrix.t(), rounding, to.down, None if bits is None else (bits.t() >> 16) / 65536)


def add(hidden: Tensor, branch: Tensor, total: Tensor) -> None:
    torch.add(hidden, branch, out=total)


def normalize(
    hidden: Tensor, branch: Tensor | None, total: Tensor | None, unit: Tensor, inverse_rms: Tensor, epsilon: float
) -> None:
    """An RMS norm of `total = hidden + branch` without its gains, which the cast after it applies."""
    x = (hidden if branch is None else torch.add(hidden, branch, out=total)).float()
    inverse_rms.copy_((x.square().mean(1) + epsilon).rsqrt())
    unit.copy_(x * inverse_rms[:, None])


def norm_gradient(
    grad: Tensor, unit: Tensor, inverse_rms: Tensor, gains: Tensor, bypass: Tensor, grad_hidden: Tensor
) -> Tensor:
    """Adds `bypass`, the gradient that goes around the norm. Returns that of the gains, in float32."""
    grad, unit = grad.float(), unit.float()
    gained = grad * gains.float()
    grad_hidden.copy_((gained - unit * (gained * unit).mean(1, keepdim=True)) * inverse_rms[:, None] + bypass)
    return (grad * unit).sum(0)


def rotate(joined: Tensor, parts: Sequence[Tensor], cos: Tensor, sin: Tensor, backward: bool) -> None:
    """From [q | k | v] to three matrices, with RoPE on two. `backward` goes the other way, for their gradients.

    The rows of `cos` and `sin` repeat over the tokens.
    """
    pieces, half = joined.split([part.shape[1] for part in parts], 1), cos.shape[1] // 2
    cos, sin = cos.float()[:, None], sin.float()[:, None]
    sin = torch.cat((-sin[..., :half], sin[..., half:]), -1)
    for index, (source, target) in enumerate(zip(*((parts, pieces) if backward else (pieces, parts)), strict=True)):
        if index < 2:
            x = source.float().reshape(-1, len(cos), source.shape[1] // (2 * half), 2 * half)
            source = x * cos + ((x * sin).roll(half, -1) if backward else x.roll(half, -1) * sin)
        target.copy_(source.reshape(target.shape))


def attention(joined: Tensor, cos: Tensor, sin: Tensor, heads: Heads, result: Tensor, normalizers: Tensor) -> None:
    """Causal, with RoPE. `normalizers` gets log2 of each softmax's denominator, as [sequence, head, position]."""
    scores, _, _, v = _scores(joined, cos, sin, heads)
    normalizers.copy_(scores.logsumexp(-1).flatten() / math.log(2))
    result.copy_(_by_token(scores.softmax(-1) @ v))


def attention_gradient(
    joined: Tensor, cos: Tensor, sin: Tensor, heads: Heads, result: Tensor, normalizers: Tensor, grad: Tensor
) -> Tensor:
    (scores, q, k, v), grad_joined = _scores(joined, cos, sin, heads), torch.empty_like(joined)
    p = (scores - normalizers.view(*scores.shape[:-1], 1) * math.log(2)).exp()
    grad, result = (_by_head(each, heads, cos.shape[1]) for each in (grad, result))
    grad_scores = p * (grad @ v.mT - (grad * result).sum(-1, keepdim=True)) * heads.scale
    grads = (grad_scores @ k, (grad_scores.mT @ q).sum(2, keepdim=True), (p.mT @ grad).sum(2, keepdim=True))
    rotate(grad_joined, [_by_token(each) for each in grads], cos, sin, backward=True)
    return grad_joined


def cross_entropy(logits: Tensor, targets: Tensor, losses: Tensor, ignored: int, lift: float) -> None:
    """Each row's loss. The logits are replaced with its gradient times `lift`. A target out of range gives NaN."""
    counted, index = targets != ignored, targets.clamp(0, logits.shape[1] - 1)[:, None]
    log_p = logits.float().log_softmax(1).masked_fill_((index != targets[:, None]) & counted[:, None], torch.nan)
    losses.copy_(torch.where(counted, -log_p.gather(1, index)[:, 0], 0))
    gradient = log_p.exp_().scatter_add_(1, index, log_p.new_full(index.shape, -1))
    logits.copy_(gradient.mul_(counted[:, None] * lift))


def widen(operand: Operand) -> Tensor:
    """Its values in float32, without the scales."""
    if operand.values.dtype == torch.bfloat16:
        return operand.values.float()
    element = rounding_of("fp8" if operand.values.dtype == torch.float8_e4m3fn else "fp8_e5m2").element
    return from_codes(operand.values.view(torch.uint8), element)


def _by_head(matrix: Tensor, heads: Heads, size: int) -> Tensor:
    """[sequence, key head, head of its group, position, size]"""
    return matrix.float().view(len(matrix) // heads.length, heads.length, heads.kv_count, -1, size).movedim(1, 3)


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.movedim(3, 1).flatten(2).flatten(0, 1)


def _scores(joined: Tensor, cos: Tensor, sin: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    size = cos.shape[1]
    parts = [joined.new_empty((len(joined), count * size)) for count in (heads.q_count, heads.kv_count, heads.kv_count)]
    rotate(joined, parts, cos, sin, backward=False)
    q, k, v = (_by_head(part, heads, size) for part in parts)
    later = joined.new_ones((heads.length, heads.length), dtype=torch.bool).triu(1)
    return (q @ k.mT * heads.scale).masked_fill(later, -torch.inf), q, k, v


def _produce(source: str, inputs: Sequence[Tensor]) -> Tensor:
    x = inputs[0].float()
    if source == "gained":
        return x * inputs[1].float()
    if source == "swiglu":
        gate, up = x.chunk(2, 1)
        return silu(gate) * up
    if source == "swiglu_gradient":
        gate, up = (inputs[1].float() if len(inputs) == 2 else _restore(Kept(*inputs[1:]))).chunk(2, 1)
        share = gate.sigmoid()
        return torch.cat((x * up * share * (1 + gate * (1 - share)), x * gate * share), 1)
    return x


def _restore(kept: Kept) -> Tensor:
    return (widen(Operand(*kept)).view(-1, GROUP) * kept.scales.float().view(-1, 1)).view(kept.codes.shape)


def _scales(peaks: Tensor, rounding: Rounding) -> tuple[Tensor, Tensor]:
    """The smallest allowed scales that clip nothing, and their inverses."""
    exponent = (peaks.view(torch.int32) & 0x7FFFFFFF) + (0x7FFFFF - rounding.largest_bits) >> 23
    exponent = (exponent + rounding.step - 1 & -rounding.step).clamp(rounding.lowest, 126)
    scales = power_of_two(exponent).clamp(min=2.0**-127)
    return scales.masked_fill(~peaks.isfinite(), torch.nan), power_of_two(-exponent)


def _round(matrix: Tensor, rounding: Rounding, to: Operand, noise: Tensor | None) -> None:
    if rounding.cover != "g32":
        matrix = pad(matrix, (0, to.values.shape[1] - matrix.shape[1], 0, len(to.values) - len(matrix)))
        peaks = matrix.abs().amax(1)
        scales, inverses = _scales(peaks if rounding.cover == "row" else peaks.amax(0, keepdim=True), rounding)
        to.values.copy_(matrix * inverses[:, None])
        to.scales.copy_(scales)
        return
    groups, element = pad_to(matrix, GROUP).reshape(len(matrix), -1, GROUP), rounding.element
    scales, inverses = _scales(groups.abs().amax(2, keepdim=True), rounding)
    scaled = groups * inverses
    spacing = power_of_two(exponent_of(scaled.abs()).clamp(min=element.min_exponent) - element.mantissa_bits)
    steps = scaled / spacing
    steps = steps.round_() if noise is None else steps.add_(pad_to(noise, GROUP).reshape(steps.shape)).floor_()
    to.values.copy_((steps * spacing * scales).flatten(1)[:, : matrix.shape[1]])


def _random_bits(like: Tensor, seed: Tensor) -> Tensor:
    """32 bits for each place: MurmurHash3's finalizer, over a sequence that starts at the seed."""
    bits = torch.arange(like.numel(), device=like.device).view(like.shape) * 0x9E3779B1 + seed & WORD
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & WORD
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & WORD
    return bits ^ bits >> 16
