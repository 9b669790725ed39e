"""Attention inside compiled blocks: for a shape that recurs, the kernel that was measured to be the fastest."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from thinbit.compilation.attention_backends import fastest, preferring, time_backends, torch_backends_for
from thinbit.kernels.attention import diffusion as own
from thinbit.kernels.elementwise.diffusion import refusal
from thinbit.kernels.probes import why_no_triton
from thinbit.measure import cards
from thinbit.nn.ops import register_operator

DEFAULT, OWN, SHORT = "torch", "thinbit", "thinbit, short"
MOST_SHORT_SCORES = 1 << 24
"""With more in all heads, latency no longer counts, and that kernel is not worth compiling."""
MOST_SHAPES = 1024
TIMINGS: dict[Hashable, dict[str, float]] = {}
"""Each measured shape's microseconds by kernel, the chosen one first."""
_MEASURING = contextvars.ContextVar("measuring", default=False)


class Call(NamedTuple):
    """q, k and v are [batch, tokens, heads, head size], and so is the result."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    causal: bool
    scale: float
    grouped: bool


def measured(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for `scaled_dot_product_attention` where no gradient is recorded."""
    tensors = (query, key, value)
    fixed = isinstance(query.shape[-1], int) and isinstance(scale, float | int | None) and isinstance(is_causal, bool)
    if dropout_p or not fixed or not is_measurable(*tensors):
        return sdpa(*tensors, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None and attn_mask.dtype == torch.bool:  # torch would take three kernels for this
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
    factor = query.shape[-1] ** -0.5 if scale is None else float(scale)
    return OPERATOR(*(each.transpose(1, 2) for each in tensors), attn_mask, is_causal, factor, enable_gqa).transpose(
        1, 2
    )


def is_measurable(*qkv: Tensor) -> bool:
    q, k, v = qkv
    if not q.is_cuda or torch.is_autocast_enabled("cuda") or q.dtype not in (torch.bfloat16, torch.float16):
        return False
    return all(each.dim() == 4 and each.dtype == q.dtype for each in qkv) and q.shape[0] == k.shape[0] == v.shape[0]


@contextlib.contextmanager
def measuring() -> Iterator[None]:
    """Only here are new shapes measured. cuDNN builds a plan for each, which a shape seen once would not repay."""
    token = _MEASURING.set(True)
    try:
        yield
    finally:
        _MEASURING.reset(token)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
    operands: list[Any] = [x if x is None or x.stride(-1) == 1 else x.contiguous() for x in (q, k, v, mask)]
    call = Call(*operands, *options)
    tensors = [(each.shape, each.stride(), each.dtype, each.data_ptr() % 16) for each in call[:4] if each is not None]
    shape = (q.device, *tensors, *options)
    unknown = q.is_cuda and shape not in TIMINGS and len(TIMINGS) < MOST_SHAPES and q.numel() and k.numel()
    if unknown and _MEASURING.get() and not torch.cuda.is_current_stream_capturing():
        TIMINGS[shape] = _measure(call)
    return _kernel(next(iter(TIMINGS.get(shape, (DEFAULT,)))))(call)


def _measure(call: Call) -> dict[str, float]:
    q, k, v = (each.transpose(1, 2) for each in call[:3])
    in_torch = torch_backends_for(q, k, v, call.mask, causal=call.causal, grouped=call.grouped)
    names = [DEFAULT, *in_torch, *[OWN] * _suits_own(call), *[SHORT] * _suits_short(call)]
    times = time_backends({name: functools.partial(_kernel(name), call) for name in names}, q.device)
    best = fastest(times)
    return {best: times[best]} | times


def _kernel(name: str) -> Callable[[Call], Tensor]:
    return {DEFAULT: _torch, OWN: _own, SHORT: _short}.get(name) or functools.partial(_preferring, name)


def _torch(call: Call) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in call[:3])
    out = sdpa(q, k, v, call.mask, is_causal=call.causal, scale=call.scale, enable_gqa=call.grouped)
    return out.transpose(1, 2).contiguous()


def _preferring(name: str, call: Call) -> Tensor:
    with preferring(name):
        return _torch(call)


def _suits_own(call: Call) -> bool:
    q, k, v = call[:3]
    head = q.shape[3]
    plain = call.mask is None and not call.causal and math.isclose(call.scale, head**-0.5)
    if not plain or k.shape != v.shape or k.shape[2:] != q.shape[2:] or head % 8 or not 32 <= head <= own.MAX_HEAD:
        return False
    strides = [stride for each in (q, k, v) for stride in each.stride()[:2]]
    dense = all(each.stride(2) == head and each.data_ptr() % 16 == 0 for each in (q, k, v))
    return dense and all(stride and stride % 8 == 0 for stride in strides) and not refusal(q.device, q.dtype)


def _own(call: Call) -> Tensor:
    with torch.cuda.device(call.q.device):
        return own.attend(call.q.flatten(2), call.k.flatten(2), call.v.flatten(2), call.q.shape[2]).view(call.q.shape)


def _suits_short(call: Call) -> bool:
    q, k, v = call[:3]
    if call.causal or k.shape != v.shape or k.shape[2:] != q.shape[2:] or q.shape[3] > own.MAX_HEAD:
        return False
    small = q.shape[:3].numel() * k.shape[1] <= MOST_SHORT_SCORES and max(q.shape[0], q.shape[2]) < 1 << 16
    addressable = all(each is None or each.untyped_storage().nbytes() < 1 << 31 for each in call[:4])
    return small and addressable and cards.capability(q.device) >= cards.OLDEST and not why_no_triton(q.device)


def _short(call: Call) -> Tensor:
    from thinbit.kernels.attention import short

    return short.attend(call.q, call.k, call.v, call.mask, call.scale)


OPERATOR = register_operator(
    "attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float scale, bool grouped) -> Tensor",
    _attention,
    lambda q, k, v, *_: q.new_empty((*q.shape[:3], v.shape[3])),
    tags=(torch.Tag.flexible_layout,),
)
