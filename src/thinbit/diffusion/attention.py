"""Attention for the fused step and for compiled blocks. Each shape runs on the backend that was fastest at first."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from thinbit.arithmetic import round_up
from thinbit.compilation.attention_backends import fastest, preferring, time_backends, torch_backends_for
from thinbit.kernels.attention.diffusion import MAX_HEAD, attend
from thinbit.kernels.attention.diffusion_fp8 import attend_fp8

OWN_CHOICES = ("thinbit", "8bit", "fp8")
"""The values of `attention` that need thinbit's kernels."""
FP8 = "thinbit, FP8"
MIN_FP8_TOKENS = 2048
"""With fewer queries or keys, quantizing q, k and v costs more than the FP8 matmuls save."""


@dataclass(frozen=True)
class Mask:
    """Each image attends to its first `counts` keys."""

    counts: Tensor
    additive: Tensor

    @classmethod
    def of(cls, counts: Tensor, keys: int, dtype: torch.dtype) -> Self:
        hidden = torch.arange(keys, device=counts.device) >= counts[:, None]
        return cls(counts.int(), torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, -torch.inf))


Backend = Callable[..., Tensor]
"""Takes q, k, v, the count of heads and the mask."""
Shape = tuple[int, int, int, int, int, bool, torch.dtype, torch.device]
"""Batch, heads, queries, keys, head size, and whether there is a mask."""
_TIMES: dict[Shape, dict[str, float]] = {}
"""Shared, so that all models of a process make the same choice."""


@dataclass(frozen=True)
class Heads:
    """Attention that is ready to run."""

    backend: Backend
    arguments: tuple[Tensor, Tensor, Tensor, int, Mask | None]

    @property
    def quantizes(self) -> bool:
        """Whether `attend` can take `codes` and a `bound`."""
        return self.backend in (_in_own_kernel, _in_eight_bits, _in_fp8)

    def attend(self, **output: Any) -> Tensor:
        return self.backend(*self.arguments, **output)


class Attention:
    """Tensors are [batch, tokens, heads x head size]."""

    def __init__(self, choice: str, *, own_kernel: bool) -> None:
        self.choice = choice
        self.own_kernel = own_kernel and choice != "torch"
        self.chosen: dict[object, Backend] = {}
        self.timings: list[dict[str, Any]] = []

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Mask | None = None) -> Heads:
        shape = (len(q), heads, q.shape[1], k.shape[1], q.shape[2] // heads, mask is not None, q.dtype, q.device)
        similar = (*shape[:2], *map(_rounded, shape[2:4]), *shape[4:], self._forced(q, k, mask))
        if similar not in self.chosen:
            if q.is_cuda and torch.cuda.is_current_stream_capturing():  # nothing can be timed
                first = next(iter(self._backends(q, k, v, heads, mask).values()), _in_torch)
                return Heads(first, (q, k, v, heads, mask))
            self.chosen[similar] = self._fastest(shape, q, k, v, mask)
        return Heads(self.chosen[similar], (q, k, v, heads, mask))

    def forget(self) -> None:
        self.chosen.clear()
        self.timings.clear()

    def _forced(self, q: Tensor, k: Tensor, mask: Mask | None) -> str | None:
        """8 bits go by a rule and not by timing, so that a plan's error is the same on every machine."""
        if self.own_kernel and self.choice == "8bit" and mask is None and q.shape == k.shape:
            return "thinbit, 8-bit"
        if self.own_kernel and self.choice == "fp8" and min(q.shape[1], k.shape[1]) >= MIN_FP8_TOKENS:
            return FP8
        return None

    def _fastest(self, shape: Shape, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None) -> Backend:
        batch, heads, queries, keys, head = shape[:5]
        backends = self._backends(q, k, v, heads, mask)
        known = _TIMES.setdefault(shape, {})
        calls = {name: functools.partial(backend, q, k, v, heads, mask) for name, backend in backends.items()}
        known |= time_backends({name: call for name, call in calls.items() if name not in known}, q.device)
        times = {name: known[name] for name in backends if name in known}
        if not times:
            return _in_torch
        winner = fastest(times)
        label = f"{batch} x {heads} heads of {head}, {queries} x {keys}" + (", masked" if mask else "")
        self.timings += [
            {"shape": label, "backend": name, "microseconds": time, "chosen": name == winner}
            for name, time in times.items()
        ]
        return backends[winner]

    def _backends(self, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Mask | None) -> dict[str, Backend]:
        if forced := self._forced(q, k, mask):
            return {forced: _in_fp8 if self.choice == "fp8" else _in_eight_bits}
        found: dict[str, Backend] = {"thinbit": _in_own_kernel} if self.own_kernel else {}
        if q.is_cuda and self.choice != "thinbit":
            for name in torch_backends_for(*_by_head(q, k, v, heads, mask)):
                found[name] = functools.partial(_in_torch_backend, name)
        return found


def head_refusal(head: int) -> str | None:
    return None if head % 8 == 0 and head <= MAX_HEAD else f"need a head size of 8, 16, ... {MAX_HEAD}"


def _in_own_kernel(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Mask | None, **options: Any) -> Tensor:
    return attend(q, k, v, heads, mask.counts if mask else None, **options)


_in_eight_bits = functools.partial(_in_own_kernel, eight_bit=True)


def _in_fp8(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Mask | None, **options: Any) -> Tensor:
    return attend_fp8(q, k, v, heads, mask.counts if mask else None, **options)


def _rounded(tokens: int) -> int:
    """Prompts of similar lengths share a choice, and so are not timed one by one."""
    return tokens if tokens < 2 else round_up(tokens, 256)


def _by_head(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Mask | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return q, k, v, mask.additive[:, None, None] if mask else None


def _in_torch(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Mask | None) -> Tensor:
    return scaled_dot_product_attention(*_by_head(q, k, v, heads, mask)).transpose(1, 2).flatten(2)


def _in_torch_backend(name: str, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Mask | None) -> Tensor:
    with preferring(name):
        return _in_torch(q, k, v, heads, mask)
