"""Attention inside compiled blocks: for a shape that recurs, the kernel that was measured to be the fastest."""

import contextlib
import contextvars
import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from thinbit.kernels.attention import diffusion as own
from thinbit.kernels.elementwise.diffusion import refusal
from thinbit.measure.timing import MIN_GAIN, microseconds
from thinbit.nn.ops import register_operator

BACKENDS = {
    "cudnn": (SDPBackend.CUDNN_ATTENTION, cuda.cudnn_sdp_enabled, cuda.can_use_cudnn_attention),
    "flash": (SDPBackend.FLASH_ATTENTION, cuda.flash_sdp_enabled, cuda.can_use_flash_attention),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, cuda.mem_efficient_sdp_enabled, cuda.can_use_efficient_attention),
}
DEFAULT, OWN = "torch", "thinbit"
MOST_SHAPES = 1024
TIMINGS: dict[Hashable, dict[str, float]] = {}
"""Each measured shape's microseconds by kernel, the chosen one first."""
_MEASURING = contextvars.ContextVar("measuring", default=False)
_PRIORITY_LOCK = threading.Lock()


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
    parameters = cuda.SDPAParams(q, k, v, call.mask, 0.0, call.causal, call.grouped)
    names = [DEFAULT, *(name for name, (_, enabled, able) in BACKENDS.items() if enabled() and able(parameters))]
    if "flash" in names:  # which is faster wherever both can run
        names = [name for name in names if name != "efficient"]
    times = {}
    for name in [*names, *[OWN] * _suits_own(call)]:
        run = functools.partial(_kernel(name), call)
        with contextlib.suppress(RuntimeError):  # cuDNN has no plan for some shapes that torch offers it
            times[name] = microseconds([run], q.device, seconds_each=0.002, replays=3)
    best = min(times, key=lambda name: times[name] * (1 - MIN_GAIN * (name == DEFAULT)), default=DEFAULT)
    return {best: times.get(best, math.nan)} | times


def _kernel(name: str) -> Callable[[Call], Tensor]:
    return {DEFAULT: _torch, OWN: _own}.get(name) or functools.partial(_preferring, BACKENDS[name][0])


def _torch(call: Call) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in call[:3])
    out = sdpa(q, k, v, call.mask, is_causal=call.causal, scale=call.scale, enable_gqa=call.grouped)
    return out.transpose(1, 2).contiguous()


def _preferring(backend: SDPBackend, call: Call) -> Tensor:
    """Only the order of the backends changes, for the time of the launch, so another thread's call still finds one."""
    with _PRIORITY_LOCK:
        allowed = [each for each, enabled, _ in BACKENDS.values() if enabled()]
        order = sorted(allowed, key=lambda each: each != backend) + [SDPBackend.MATH] * cuda.math_sdp_enabled()
        with sdpa_kernel(order, set_priority=True):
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


OPERATOR = register_operator(
    "attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float scale, bool grouped) -> Tensor",
    _attention,
    lambda q, k, v, *_: q.new_empty((*q.shape[:3], v.shape[3])),
    tags=(torch.Tag.flexible_layout,),
)
