"""A training step's RMSNorm, RoPE, cross-entropy and AdamW, in plain torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinbit.kernels.quantize.training_operands import AmaxHistory, OperandFormat, Operands
from thinbit.kernels.quantize.training_reference import quantize, random_bits


class Quantizing(NamedTuple):
    """The last arguments of `quantize`, for a norm that also quantizes its result."""

    format: OperandFormat
    out: Operands
    seed: Tensor | None
    amax: AmaxHistory


class HeadNorms(NamedTuple):
    """RMSNorm of each head of the queries and of the keys, before RoPE."""

    weights: Sequence[Tensor]
    epsilon: float
    before: Tensor | None = None
    """For the backward pass: [q | k | v] as the forward took it."""
    grad_weights: Tensor | None = None
    """The backward pass fills it: float32, [2, head size]."""


class Moments(NamedTuple):
    weight: Tensor
    grad: Tensor
    mean: Tensor
    square: Tensor
    """This and `mean` are bfloat16."""
    seed: int


class AdamWStep(NamedTuple):
    mean_rate: float
    square_rate: float
    root_factor: float
    """The second moment's bias correction."""
    epsilon: float
    rate: float
    """With the first moment's bias correction."""
    decay_factor: float


def add(hidden: Tensor, branch: Sequence[Tensor], total: Tensor) -> None:
    """`branch` is a matrix, and perhaps a weight for its columns."""
    total.copy_(hidden + (branch[0] if len(branch) == 1 else branch[0].float() * branch[1].float()))


def rms_norm(
    hidden: Tensor, branch: Sequence[Tensor], results: Sequence[Tensor], epsilon: float, weight: Tensor | None,
    into: Quantizing | None,
) -> None:  # fmt: skip
    """`results` are the sum with the branch if there is one, that over its rms, and 1 / rms.

    The norm's weight is only applied for quantizing.
    """
    total, normed, rstd = results
    if branch:
        add(hidden, branch, total)
    x = (total if branch else hidden).float()
    rstd.copy_((x.square().mean(1) + epsilon).rsqrt())
    normed.copy_(x * rstd[:, None])
    if into and weight is not None:
        quantize("norm_weight", [normed, weight], *into)


def rms_norm_backward(
    inputs: Sequence[Tensor], grad_residual: Tensor | None, results: Sequence[Tensor], into: Quantizing | None
) -> None:
    """`inputs` are the gradient, the normed rows, 1 / rms and the weight.

    `results` are the hidden state's gradient with `grad_residual` added, and the weight's in float32, unless empty.
    """
    (grad, normed, rstd, weight), (grad_hidden, grad_weight) = (each.float() for each in inputs), results
    result = _norm_gradient(grad * weight, normed, rstd[:, None])
    grad_hidden.copy_(result if grad_residual is None else result + grad_residual)
    if len(grad_weight):
        grad_weight.copy_((grad * normed).sum(0))
    if into:
        quantize("none", [grad_hidden], *into)


def rope(
    qkv: Tensor, parts: Sequence[Tensor], cos: Tensor, sin: Tensor, norms: HeadNorms | None = None, *, backward: bool
) -> None:
    """Splits [q | k | v] into `parts`, with RoPE on q and k. `backward` goes the other way, for their gradients.

    The rows of `cos` and `sin` repeat over the tokens.
    """
    half, widths = cos.shape[1] // 2, [part.shape[1] for part in parts]
    cos, sin = cos.float()[:, None], sin.float()[:, None]
    sin = torch.cat((-sin[..., :half], sin[..., half:]), -1)
    for index, (piece, part) in enumerate(zip(qkv.split(widths, 1), parts, strict=True)):
        x, target = (part, piece) if backward else (piece, part)
        if index < 2 and part.numel():
            x = x.float().reshape(-1, len(cos), widths[index] // (2 * half), 2 * half)
            if norms:
                before = x if norms.before is None else norms.before.split(widths, 1)[index].float().reshape(x.shape)
                rstd = (before.square().mean(-1, keepdim=True) + norms.epsilon).rsqrt()
                normed, weight = before * rstd, norms.weights[index].float()
                x = x if backward else normed * weight
            x = x * cos + ((x * sin).roll(half, -1) if backward else x.roll(half, -1) * sin)
            if norms and norms.grad_weights is not None:
                norms.grad_weights[index] = (x * normed).sum((0, 1, 2))
                x = _norm_gradient(x * weight, normed, rstd)
        if part.numel():
            target.copy_(x.reshape(target.shape))


def _norm_gradient(grad: Tensor, normed: Tensor, rstd: Tensor) -> Tensor:
    return (grad - normed * (grad * normed).mean(-1, keepdim=True)) * rstd


def cross_entropy(
    logits: Tensor, targets: Tensor, losses: Tensor, out: Tensor, ignored: int, cap: float, loss_scale: float
) -> None:
    """Each row's loss. `out` gets its gradient times `loss_scale`. A target out of range gives NaN.

    `out` is the logits themselves, or e5m2 codes with padded rows. Unless `cap` is 0, a logit counts as
    cap * tanh(logit / cap).
    """
    counted = targets != ignored
    index = targets.clamp(0, logits.shape[1] - 1)[:, None]
    tanh = (logits.float() / cap).tanh_() if cap else None
    log_p = logits.float().log_softmax(1) if tanh is None else (tanh * cap).log_softmax(1)
    log_p.masked_fill_((index != targets[:, None]) & counted[:, None], torch.nan)
    losses.copy_(torch.where(counted, -log_p.gather(1, index)[:, 0], 0))
    gradient = log_p.exp_().scatter_add_(1, index, log_p.new_full(index.shape, -1))
    if tanh is not None:
        gradient *= 1 - tanh.square()
    out.copy_(pad(gradient.mul_(counted[:, None] * loss_scale), (0, out.shape[1] - logits.shape[1])))


def adamw(tensors: Sequence[Moments], step: AdamWStep) -> None:
    for each in tensors:
        grad, noise = each.grad.float(), random_bits(each.weight, torch.tensor(each.seed))
        mean = each.mean.float().lerp_(grad, step.mean_rate)
        square = each.square.float().lerp_(grad.square(), step.square_rate)
        change = mean / (square.sqrt() * step.root_factor + step.epsilon) * step.rate
        each.weight.copy_(each.weight * step.decay_factor - change)
        for state, value, bits in ((each.mean, mean, noise & 0xFFFF), (each.square, square, noise >> 16)):
            rounded = ((value.view(torch.int32) + bits.int()) & -0x10000).view(torch.float32)
            state.copy_(value.where(value.isnan(), rounded))
