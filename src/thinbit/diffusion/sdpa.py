"""The measured attention, in place of the `scaled_dot_product_attention` that a model's own blocks call."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from thinbit.diffusion.attention import Attention, Mask, head_refusal
from thinbit.kernels.elementwise import diffusion as kernels

Sdpa = Callable[..., Tensor]


@functools.cache
def attention_of(choice: str) -> Attention:
    """Compiled code is shared between models, and so is this."""
    return Attention(choice, own_kernel=True)


def kernel_refusal(device: torch.device, dtype: torch.dtype, head: int | None) -> str | None:
    return kernels.refusal(device, dtype) or (None if head is None else head_refusal(head))


@functools.cache
def replacement(choice: str, otherwise: Sdpa) -> Sdpa:
    """A function with the signature of torch's. `otherwise` gets the calls that thinbit's kernels cannot compute."""

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if dropout_p or is_causal or not _is_usual(query, key, value, attn_mask, scale, grouped=enable_gqa):
            return otherwise(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        heads, group = query.shape[1], query.shape[1] // key.shape[1]
        if group > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        q, k, v = (x.transpose(1, 2).flatten(2) for x in (query, key, value))
        attended: Tensor
        if attn_mask is None:
            attended = torch.ops.thinbit.diffusion_attention(q, k, v, heads, None, choice)
        else:
            order, counts = _visible_first(attn_mask[:, 0, 0].expand(q.shape[0], -1))
            k, v = (x.gather(1, order[..., None].expand_as(x)) for x in (k, v))
            attended = torch.ops.thinbit.diffusion_attention(q, k, v, heads, counts.clamp(min=1), choice)
            attended = attended.where(counts[:, None, None] > 0, 0)
        return torch.unflatten(attended, 2, (heads, -1)).transpose(1, 2)

    return attention


class Replacing(TorchFunctionMode):
    """For blocks that are not compiled."""

    def __init__(self, choice: str) -> None:
        super().__init__()
        self.attention = replacement(choice, scaled_dot_product_attention)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        return (self.attention if function is scaled_dot_product_attention else function)(*arguments, **(options or {}))


def _is_usual(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, *, grouped: bool) -> bool:
    if not (q.dim() == k.dim() == 4 and k.shape == v.shape and q.dtype == k.dtype == v.dtype):
        return False
    batch, heads, _, head = q.shape
    if k.shape[0] != batch or k.shape[3] != head or q.numel() == 0 or k.numel() == 0:
        return False
    if heads % k.shape[1] or (heads != k.shape[1] and not grouped):
        return False
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        return False
    if scale is not None and not math.isclose(scale, int(head) ** -0.5, rel_tol=1e-6):
        return False
    return (mask is None or _masks_keys(mask, k.shape[2])) and kernel_refusal(q.device, q.dtype, int(head)) is None


def _masks_keys(mask: Tensor, keys: int) -> bool:
    """Whether it hides whole keys, from every head and query alike. An additive mask may hold any bias."""
    if mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[3] != keys:
        return False
    return all(mask.shape[axis] == 1 or mask.stride(axis) == 0 for axis in (1, 2))


def _visible_first(visible: Tensor) -> tuple[Tensor, Tensor]:
    """An order of the keys with the visible ones first, and their count. Attention does not depend on that order."""
    keys = visible.shape[1]
    before, places = visible.cumsum(1), torch.arange(keys, device=visible.device).expand_as(visible)
    counts = before[:, -1]
    targets = torch.where(visible, before - 1, counts[:, None] + places - before)
    return torch.zeros_like(targets).scatter(1, targets, places), counts


def _attention(q: Tensor, k: Tensor, v: Tensor, heads: int, counts: Tensor | None, choice: str) -> Tensor:
    mask = None if counts is None else Mask.of(counts, k.shape[1], q.dtype)
    with torch.cuda.device(q.device if q.is_cuda else -1):
        q, k, v = map(kernels.in_aligned_rows, (q, k, v))
        return attention_of(choice)(q, k, v, heads, mask).attend().contiguous()


# With a flexible layout, Inductor passes views of a joined q/k/v without copying them.
_SCHEMA = "(Tensor q, Tensor k, Tensor v, SymInt heads, Tensor? key_counts, str choice) -> Tensor"
torch.library.define("thinbit::diffusion_attention", _SCHEMA, tags=(torch.Tag.flexible_layout,))
torch.library.impl("thinbit::diffusion_attention", "CompositeExplicitAutograd", _attention)
torch.library.register_fake("thinbit::diffusion_attention", lambda q, *_: q.new_empty(q.shape))
