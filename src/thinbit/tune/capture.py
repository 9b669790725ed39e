"""Step 1: which layers the workload calls, with how many rows, and how often."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.measure.cache import Shape
from thinbit.nn.record import dtype_name
from thinbit.nn.sites import Site, is_linear

Usage = dict[Shape, int]
"""Calls of one weight in one run of the workload."""
MAX_ROW_COUNTS = 4


def capture(run: Callable[[], object], sites: Sequence[Site]) -> dict[Site, Usage]:
    """Leaves out the sites that are never called."""
    calls: dict[Site, Counter[Shape]] = defaultdict(Counter)

    def count(site: Site, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> None:
        outputs, inputs = site.shape
        if rows := output.numel() // outputs:
            bias = module.bias is not None
            calls[site][Shape(inputs, outputs, rows, dtype_name(output.dtype), bias, site.transposed)] += 1

    with ExitStack() as hooks:
        for site in sites:
            for module in filter(is_linear, site.modules):
                hooks.enter_context(module.register_forward_hook(partial(count, site), with_kwargs=True))
        run()
    return {site: _coarsen(calls[site]) for site in sites if site in calls}


def dtype_of(shape: Shape) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, shape.dtype)
    return dtype


def _coarsen(calls: Counter[Shape]) -> Usage:
    """Inputs of many lengths are timed at the nearest powers of two."""
    if len(calls) <= MAX_ROW_COUNTS:
        return dict(calls)
    coarse: Counter[Shape] = Counter()
    for shape, count in calls.items():
        coarse[replace(shape, rows=1 << (shape.rows * 4 // 3).bit_length() - 1)] += count
    return dict(coarse)
