"""torch's attention backends, and choosing the fastest of several kernels, for compiled blocks and fused steps."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from thinbit.measure.timing import MIN_GAIN, microseconds


class TorchBackend(NamedTuple):
    kind: SDPBackend
    is_enabled: Callable[[], bool]
    can_run: Callable[[cuda.SDPAParams], bool]


FLASH, EFFICIENT = "FlashAttention", "memory-efficient"
TORCH_BACKENDS = {
    "cuDNN": TorchBackend(SDPBackend.CUDNN_ATTENTION, cuda.cudnn_sdp_enabled, cuda.can_use_cudnn_attention),
    FLASH: TorchBackend(SDPBackend.FLASH_ATTENTION, cuda.flash_sdp_enabled, cuda.can_use_flash_attention),
    EFFICIENT: TorchBackend(
        SDPBackend.EFFICIENT_ATTENTION, cuda.mem_efficient_sdp_enabled, cuda.can_use_efficient_attention
    ),
}
_PRIORITY_LOCK = threading.Lock()


def torch_backends_for(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool = False, grouped: bool = False
) -> list[str]:
    """Those worth timing, for the arguments of `scaled_dot_product_attention`."""
    _settle_default_order(q.device)
    problem = cuda.SDPAParams(q, k, v, mask, 0.0, causal, grouped)
    names = [name for name, each in TORCH_BACKENDS.items() if each.is_enabled() and each.can_run(problem)]
    return [name for name in names if name != EFFICIENT or FLASH not in names]


@functools.cache
def _settle_default_order(device: torch.device) -> None:
    """torch puts cuDNN first during a process's first attention. Inside `preferring`, that would be undone for good."""
    x = torch.zeros(1, 1, 1, 8, device=device)
    torch.nn.functional.scaled_dot_product_attention(x, x, x)


@contextlib.contextmanager
def preferring(name: str) -> Iterator[None]:
    """Only the order of torch's backends changes, so another thread's call still finds one."""
    with _PRIORITY_LOCK:
        allowed = [each.kind for each in TORCH_BACKENDS.values() if each.is_enabled()]
        order = sorted(allowed, key=lambda kind: kind != TORCH_BACKENDS[name].kind)
        with sdpa_kernel(order + [SDPBackend.MATH] * cuda.math_sdp_enabled(), set_priority=True):
            yield


def time_backends(calls: Mapping[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    """Microseconds, in the order given. cuDNN is left out where it has no plan for a shape that torch offers it."""
    times = {}
    for name, call in calls.items():
        with contextlib.suppress(RuntimeError) if name in TORCH_BACKENDS else contextlib.nullcontext():
            times[name] = microseconds([call], device, seconds_each=0.005, replays=5)
    return times


def fastest(times: Mapping[str, float]) -> str:
    """A later one has to be clearly faster, so that noise does not change a result's rounding between runs."""
    winner, *others = times
    for name in others:
        if times[name] < (1 - MIN_GAIN) * times[winner]:
            winner = name
    return winner
