"""Calibrating a layer of experts: each expert's Hessian comes from the tokens that were routed to it.

The inputs are kept, and not the Hessians, of which hundreds would not fit in memory.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from thinbit.nn.experts import QuantExperts, QuantSortedExperts, layout_of, routing_of
from thinbit.nn.sites import Site
from thinbit.quantization.hessian import MAX_IMPORTANCE, Hessian

CHUNK = 1 << 14
"""Tokens that are in float32 at once."""
SHARED_PRIOR = 0.5
"""Each expert also gets the Hessian of all the layer's tokens, worth this many tokens for each input channel."""
OWN_PRIOR = 0.1
"""The same for the identity, where the input channels are the expert's own."""


@dataclass(frozen=True)
class _Call:
    x: Tensor
    ids: Tensor
    """[rows of x, experts of a row]. An id beyond the last expert stands for none."""
    importance: Tensor
    """What an error costs, for each id."""


class ExpertInputs:
    def __init__(self, site: Site, device: torch.device) -> None:
        self.site, self.device = site, device
        self._calls: dict[Site, list[_Call]] = {stack: [] for stack in site.stacks}
        self.tokens = 0

    def add(self, args: Sequence[Any], kwargs: dict[str, Any], importance: Tensor | None, mask: Tensor | None) -> None:
        """Takes the arguments of a call, a weight for each of its tokens, and the batch's attention mask."""
        count = self.site.shape[0]
        for stack, (x, ids) in _stack_inputs(self.site, args, kwargs).items():
            if not len(x):
                return
            weights = torch.ones_like(ids, dtype=torch.float32)
            if layout_of(self.site.owner).mixin is QuantExperts:  # an expert's error is scaled by its routing weight
                weights = routing_of(args, kwargs)[2].float().square()
                importance = None if importance is None else importance.clamp(max=MAX_IMPORTANCE)
                for each in (importance, None if mask is None else mask != 0):
                    if each is not None and each.numel() == len(weights):
                        weights = weights * each.to(weights).reshape(-1, 1)
            weights = weights.reshape(len(x), -1)
            ids = ids.view_as(weights).masked_fill(weights == 0, count)
            self._calls[stack].append(_Call(*(each.to(self.device, copy=True) for each in (x, ids, weights))))
        self.tokens += int((self._calls[self.site.stacks[0]][-1].ids < count).any(1).sum())

    @property
    def is_finite(self) -> bool:
        return all(call.x.isfinite().all() for calls in self._calls.values() for call in calls)

    @property
    def is_zero(self) -> bool:
        return not self.tokens or not all(any(call.x.any() for call in calls) for calls in self._calls.values())

    def counts(self) -> list[int]:
        """How many tokens each expert got."""
        ids, count = torch.cat([call.ids.flatten() for call in self._calls[self.site.stacks[0]]]), self.site.shape[0]
        return ids.bincount(minlength=count)[:count].tolist()

    def hessians(self, stack: Site) -> Iterator[Hessian]:
        """One for each expert. The fewer tokens it got, the more a prior counts, so even none gives a usable one."""
        calls, (count, _, width) = self._calls.pop(stack), stack.shape
        x, ids, importance = (torch.cat([getattr(call, name) for call in calls]) for name in ("x", "ids", "importance"))
        del calls
        if stack is self.site.stacks[-1] and len(self.site.stacks) > 1:
            prior, share = Hessian.identity(width, self.device), OWN_PRIOR
        else:
            prior, share = self._hessian(x, (ids < count).any(1).nonzero()[:, 0]), SHARED_PRIOR
        for expert in range(count):
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            hessian = self._hessian(x, rows, importance[rows, slots])
            hessian.add_prior(prior, math.ceil(share * width))
            yield hessian

    def _hessian(self, x: Tensor, rows: Tensor, importance: Tensor | None = None) -> Hessian:
        hessian = Hessian(x.shape[1], self.device)
        for start in range(0, len(rows), CHUNK):
            part = slice(start, start + CHUNK)
            hessian.add(x[rows[part]], None if importance is None else importance[part], outliers=False)
        return hessian


class _FloatStack:
    """Stands in for a `QuantStack`, and keeps its input."""

    def __init__(self, weight: Tensor, *, computes: bool) -> None:
        self._weight, self._computes = weight, computes

    def __call__(self, x: Tensor, ids: Tensor) -> Tensor:
        self.input = x, ids
        y = x.new_zeros(len(ids), self._weight.shape[1])
        for expert, weight in enumerate(self._weight if self._computes and len(x) else ()):
            (slots,) = (ids == expert).nonzero(as_tuple=True)
            y[slots] = linear(x[slots // (len(ids) // len(x))], weight.to(x.dtype)).to(y.dtype)
        return y

    def is_direct(self, *tensors: Tensor) -> bool:
        return False


class _StandIn:
    """Runs the quantized experts' forward on float stacks. The gate, biases and settings are the real module's."""

    def __init__(self, module: nn.Module, stacks: dict[str, _FloatStack]) -> None:
        vars(self).update(stacks, original=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["original"], name)


@cache
def _stand_in_for(mixin: Any) -> Any:
    return type("StandIn", (_StandIn, mixin), {})


def _stack_inputs(site: Site, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Site, tuple[Tensor, Tensor]]:
    """What each weight is multiplied with, and by which experts. The float forward does not show that."""
    layout = layout_of(site.owner)
    if layout.mixin is QuantSortedExperts:
        x, sizes = sorted((*args, *kwargs.values()), key=lambda each: getattr(each, "ndim", 1) != 2)
        return {site.stacks[0]: (x, torch.repeat_interleave(torch.as_tensor(sizes, device=x.device)))}
    stacks = {stack: _FloatStack(stack.weight, computes=stack is not site.stacks[-1]) for stack in site.stacks}
    _stand_in_for(cast(Any, layout.mixin))(
        site.owner, dict(zip(layout.children, stacks.values(), strict=True))
    ).forward(*args, **kwargs)
    return {stack: each.input for stack, each in stacks.items()}
