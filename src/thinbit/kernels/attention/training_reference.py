"""A training step's causal attention with RoPE, in plain torch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from thinbit.kernels.elementwise.training_reference import rope


class Heads(NamedTuple):
    """How attention divides [q | k | v], whose rows hold one sequence of `length` tokens after another.

    Only the vendors' kernels take a `window`.
    """

    q_count: int
    kv_count: int
    length: int
    scale: float
    window: int | None = None


def attention(qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads, out: Tensor, lse: Tensor) -> None:
    """`lse` gets each softmax's log-sum-exp in base 2, as [sequence, head, position]."""
    scores, _, _, v = _scores(qkv, cos, sin, heads)
    lse.copy_(scores.logsumexp(-1).flatten() / math.log(2))
    out.copy_(_by_token(scores.softmax(-1) @ v))


def attention_backward(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads, out: Tensor, lse: Tensor, grad: Tensor
) -> Tensor:
    scores, q, k, v = _scores(qkv, cos, sin, heads)
    p = (scores - lse.view(*scores.shape[:-1], 1) * math.log(2)).exp()
    grad, out = (_by_head(each, heads, cos.shape[1]) for each in (grad, out))
    grad_scores = p * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * heads.scale
    grads = (grad_scores @ k, (grad_scores.mT @ q).sum(2, keepdim=True), (p.mT @ grad).sum(2, keepdim=True))
    grad_qkv = torch.empty_like(qkv)
    rope(grad_qkv, [_by_token(each) for each in grads], cos, sin, backward=True)
    return grad_qkv


def vendor_attention(qkv: Sequence[Tensor], bounds: Tensor | None, heads: Heads) -> tuple[Tensor, Tensor]:
    """From q, k and v after RoPE. `bounds` are the rows at which sequences start, and then the count of rows.

    With them, `heads.length` is only a limit. The second result is for the backward pass.
    """
    rows, size = len(qkv[0]), qkv[0].shape[1] // heads.q_count
    q, k, v = (each.float().view(rows, -1, size).transpose(0, 1) for each in qkv)
    row = torch.arange(rows, device=q.device)
    sequence = row // heads.length if bounds is None else torch.bucketize(row, bounds, right=True)
    distance = row[:, None] - row
    mask = (sequence[:, None] == sequence) & (distance >= 0) & (distance < (heads.window or rows))
    out = scaled_dot_product_attention(q, k, v, mask, scale=heads.scale, enable_gqa=True)
    return out.transpose(0, 1).reshape(rows, -1).to(qkv[0].dtype), q.new_empty(0)


def vendor_attention_backward(
    qkv: Sequence[Tensor], bounds: Tensor | None, heads: Heads, out: Tensor, lse: Tensor, grad: Tensor
) -> list[Tensor]:
    with torch.enable_grad():
        inputs = [each.detach().requires_grad_() for each in qkv]
        return list(torch.autograd.grad(vendor_attention(inputs, bounds, heads)[0], inputs, grad))


def _by_head(matrix: Tensor, heads: Heads, size: int) -> Tensor:
    """[sequence, key head, head of its group, position, size]"""
    return matrix.float().view(len(matrix) // heads.length, heads.length, heads.kv_count, -1, size).movedim(1, 3)


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.movedim(3, 1).flatten(2).flatten(0, 1)


def _scores(qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    size = cos.shape[1]
    parts = [qkv.new_empty((len(qkv), count * size)) for count in (heads.q_count, heads.kv_count, heads.kv_count)]
    rope(qkv, parts, cos, sin, backward=False)
    q, k, v = (_by_head(part, heads, size) for part in parts)
    later = qkv.new_ones((heads.length, heads.length), dtype=torch.bool).triu(1)
    return (q @ k.mT * heads.scale).masked_fill(later, -torch.inf), q, k, v
