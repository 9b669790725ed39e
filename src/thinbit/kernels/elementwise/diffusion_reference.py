"""The torch twins of diffusion.py, which run wherever its kernels do not. Tensors are [batch, tokens, width]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, rms_norm

from thinbit.formats.schemes import Spec
from thinbit.kernels.gemm.kernel import Operand as Operand
from thinbit.kernels.gemm.kernel import narrow


@dataclass(frozen=True)
class Bound:
    """An amax bound for each image, from which a kernel scales its result to fp8: see bounded_scale.cuh."""

    input_norms: Tensor | None = None
    weight_bound: Tensor | None = None
    scales: Tensor | None = None


class Change(NamedTuple):
    """What a branch adds to the residual stream. `gate` is [batch, width]."""

    values: Tensor
    gate: Tensor | None = None


class Norm(NamedTuple):
    """A layer norm without weights, and its modulation, which is [batch, width]."""

    shift: Tensor
    scale: Tensor
    epsilon: float


def modulate(x: Tensor, change: Change | None, norm: Norm | None, spec: Spec | None) -> Operand:
    """Adds `change` to x in place, and returns x after `norm`. The twins leave quantizing to `spec` to the GEMM."""
    if change is not None:
        gate = 1 if change.gate is None else _wide(change.gate)[:, None]
        x.copy_(narrow(_wide(x) + _wide(change.values) * gate, x.dtype))
    if norm is None:
        return Operand(x)
    normed = layer_norm(_wide(x), x.shape[-1:], eps=norm.epsilon)
    return Operand(narrow(torch.addcmul(_wide(norm.shift)[:, None], normed, 1 + _wide(norm.scale)[:, None]), x.dtype))


def activate(plain: Tensor | None, gated: Tensor | None, spec: Spec | None) -> Operand:
    """`plain`, and beside it the GELU of `gated`."""
    parts = [part for part in (plain, None if gated is None else gelu(gated, approximate="tanh")) if part is not None]
    return Operand(parts[0] if len(parts) == 1 else torch.cat(parts, -1))


def qk_norm_rope(
    qkv: Sequence[Tensor], out: Sequence[Tensor] | None, norms: Sequence[Tensor], cos: Tensor, sin: Tensor, eps: float
) -> None:
    """RMS norm and RoPE for q and k, in place or into `out`, which then gets v too. The angles are [tokens, head]."""
    for part, to, weight in zip(qkv[:2], (out or qkv)[:2], norms, strict=True):
        heads = rms_norm(_wide(part).unflatten(-1, (-1, len(weight))), weight.shape, _wide(weight), eps)
        rotated = torch.stack((-heads[..., 1::2], heads[..., ::2]), -1).flatten(-2)
        to.copy_((heads * cos[:, None] + rotated * sin[:, None]).flatten(-2))
    if out:
        out[2].copy_(qkv[2])


def norm_rope(x: Tensor, out: Tensor, weight: Tensor | None, epsilon: float, tables: Sequence[Tensor]) -> None:
    """RMS norm over groups of the weight's size, and then RoPE. The tables are [batch or 1, tokens, a divisor of the
    width]: each value's cosine and sine, or one table in which each pair's alternate."""
    y = _wide(x)
    if weight is not None:
        y = rms_norm(y.unflatten(-1, (-1, len(weight))), weight.shape, _wide(weight), epsilon).flatten(2)
    if tables:
        cos, sin = tables if len(tables) == 2 else (tables[0][..., i::2].repeat_interleave(2, -1) for i in range(2))
        y = y.unflatten(-1, (-1, cos.shape[2]))
        rotated = torch.stack((-y[..., 1::2], y[..., ::2]), -1).flatten(-2)
        y = (y * cos[:, :, None] + rotated * sin[:, :, None]).flatten(2)
    out.copy_(y)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
