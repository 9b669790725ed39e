"""Reading and making up the arguments of a layer of experts, for each of the interfaces in `nn/experts.py`."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.nn.experts import QuantDenseExperts, QuantExperts, QuantSortedExperts, layout_of, routing_of
from thinbit.nn.sites import Site


def in_order(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    """The tokens come first."""
    if layout_of(module).mixin is QuantExperts:
        return routing_of(args, kwargs)
    return inspect.signature(module.forward).bind(*args, **kwargs).args


def tokens_and_chosen(site: Site, arguments: Sequence[Any]) -> tuple[int, int]:
    """How many tokens a call has, and how many experts run on each."""
    mixin, experts, x = layout_of(site.owner).mixin, site.shape[0], arguments[0]
    rows = x.numel() // x.shape[-1]
    if mixin is QuantSortedExperts:
        return rows, 1
    if mixin is QuantDenseExperts:
        return rows // experts, max(1, round(int(x.any(-1).sum()) * experts / max(rows, 1)))
    return rows, arguments[1].shape[-1]


def arguments_for(site: Site, x: Tensor, chosen: Tensor, shares: Tensor) -> tuple[Any, ...]:
    """`chosen` and `shares` are [tokens, experts of a token]."""
    mixin, experts = layout_of(site.owner).mixin, site.shape[0]
    if mixin is QuantSortedExperts:
        return x, torch.bincount(chosen.flatten(), minlength=experts).tolist()
    if mixin is QuantDenseExperts:
        scores = shares.new_zeros(len(x), experts).scatter(1, chosen, shares)
        return ((scores.T[..., None] * x).flatten(0, 1),)
    return (x, chosen, shares) if mixin is QuantExperts else (x, shares)
