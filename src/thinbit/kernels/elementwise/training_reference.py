"""A training step's RMSNorm, RoPE and cross-entropy, in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def add(hidden: Tensor, branch: Tensor, total: Tensor) -> None:
    torch.add(hidden, branch, out=total)


def rms_norm(
    hidden: Tensor, branch: Tensor | None, total: Tensor | None, normed: Tensor, rstd: Tensor, epsilon: float
) -> None:
    """Of `total = hidden + branch`, without the norm weight, which the quantize kernel after it applies."""
    x = (hidden if branch is None else torch.add(hidden, branch, out=total)).float()
    rstd.copy_((x.square().mean(1) + epsilon).rsqrt())
    normed.copy_(x * rstd[:, None])


def rms_norm_backward(
    grad: Tensor, normed: Tensor, rstd: Tensor, weight: Tensor, grad_residual: Tensor, grad_hidden: Tensor
) -> Tensor:
    """Fills `grad_hidden`, with `grad_residual` added. Returns the weight's gradient, in float32."""
    grad, normed = grad.float(), normed.float()
    weighted = grad * weight.float()
    grad_hidden.copy_((weighted - normed * (weighted * normed).mean(1, keepdim=True)) * rstd[:, None] + grad_residual)
    return (grad * normed).sum(0)


def rope(qkv: Tensor, parts: Sequence[Tensor], cos: Tensor, sin: Tensor, *, backward: bool) -> None:
    """Splits [q | k | v] into `parts`, with RoPE on q and k. `backward` goes the other way, for their gradients.

    The rows of `cos` and `sin` repeat over the tokens.
    """
    half = cos.shape[1] // 2
    cos, sin = cos.float()[:, None], sin.float()[:, None]
    sin = torch.cat((-sin[..., :half], sin[..., half:]), -1)
    for name, piece, part in zip("qkv", qkv.split([part.shape[1] for part in parts], 1), parts, strict=True):
        source, target = (part, piece) if backward else (piece, part)
        if name != "v":
            x = source.float().reshape(-1, len(cos), source.shape[1] // (2 * half), 2 * half)
            source = x * cos + ((x * sin).roll(half, -1) if backward else x.roll(half, -1) * sin)
        target.copy_(source.reshape(target.shape))


def cross_entropy(logits: Tensor, targets: Tensor, losses: Tensor, ignored: int, loss_scale: float) -> None:
    """Each row's loss. The logits become its gradient times `loss_scale`. A target out of range gives NaN."""
    counted = targets != ignored
    index = targets.clamp(0, logits.shape[1] - 1)[:, None]
    log_p = logits.float().log_softmax(1).masked_fill_((index != targets[:, None]) & counted[:, None], torch.nan)
    losses.copy_(torch.where(counted, -log_p.gather(1, index)[:, 0], 0))
    gradient = log_p.exp_().scatter_add_(1, index, log_p.new_full(index.shape, -1))
    logits.copy_(gradient.mul_(counted[:, None] * loss_scale))
