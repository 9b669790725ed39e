"""Stage 1: which layers the workload calls, with how many rows, and how often."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.arithmetic import cdiv, round_up
from thinbit.autotune.expert_calls import in_order, tokens_and_chosen
from thinbit.compat.transformers import experts_implementation
from thinbit.formats.schemes import Scheme
from thinbit.kernels.gemm.kernel import JOINED_MULTIPLE, Epilogue, Problem
from thinbit.measure.cache import Shape
from thinbit.nn.record import dtype_name
from thinbit.nn.sites import Site, is_linear

Usage = dict[Shape, float]
"""Calls of one weight in one run of the workload. Layers that run as one GEMM share its calls, by their outputs."""
MAX_ROW_COUNTS = 4


@dataclass(frozen=True)
class FusedStep:
    """A workload's own way to run some layers, which their hooks do not show: joined, and with epilogues."""

    rows: int | None
    """None stands for any count."""
    gemms: Sequence[tuple[Sequence[nn.Linear], Epilogue]]
    bind: Callable[[Epilogue, nn.Linear, Tensor], Callable[[], object]]
    """Gives the call that runs one layer so."""
    width_multiple: int = JOINED_MULTIPLE
    """Each layer's outputs are padded to a multiple of this."""

    def epilogue_of(self, shape: Shape) -> Epilogue | None:
        return next((epilogue for _, epilogue in self.gemms if epilogue.name == shape.implementation), None)

    def apply_to(self, usage: dict[Site, Usage]) -> None:
        """Replaces the layers' calls at `rows` by those of the GEMMs that run in their place."""
        site_of = {module: site for site in usage for module in site.modules}
        for layers, epilogue in self.gemms:
            if not all(layer in site_of for layer in layers):
                continue
            widths = [round_up(layer.out_features, self.width_multiple) for layer in layers]
            for layer, width in zip(layers, widths, strict=True):
                calls = usage[site_of[layer]]
                for shape in [shape for shape in calls if self.rows in (None, shape.rows) and not shape.implementation]:
                    joined = replace(shape, out_features=sum(widths), implementation=epilogue.name)
                    calls[joined] = calls.pop(shape) * width / sum(widths)


def capture(run: Callable[[], object], sites: Sequence[Site]) -> dict[Site, Usage]:
    """Leaves out the sites that are never called."""
    calls: dict[Site, Counter[Shape]] = defaultdict(Counter)

    def count(site: Site, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> None:
        outputs, inputs = site.weights[0].shape[-2:]
        dtype = dtype_name(output.dtype)
        if site.is_table:  # a lookup runs no GEMM, so there is nothing to time
            calls.setdefault(site, Counter())
            return
        if site.stacks:
            tokens, chosen = tokens_and_chosen(site, in_order(module, args, kwargs))
            shape = Shape(inputs, outputs, tokens, dtype, getattr(module, "has_bias", False), site.transposed)
            implementation = f"{type(module).__name__} {experts_implementation(module)}"
            shape = replace(shape, experts=site.shape[0], chosen=chosen, implementation=implementation)
        else:
            shape = Shape(inputs, outputs, output.numel() // outputs, dtype, module.bias is not None, site.transposed)
        if shape.rows:
            calls[site][shape] += 1

    with ExitStack() as hooks:
        for site in sites:
            for module in (
                site.modules if site.stacks or site.is_table or site.kernel_size else filter(is_linear, site.modules)
            ):
                hooks.enter_context(module.register_forward_hook(partial(count, site), with_kwargs=True))
        run()
    return {site: _coarsen(calls[site]) for site in sites if site in calls}


def dtype_of(shape: Shape) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, shape.dtype)
    return dtype


def problem_of(shape: Shape, scheme: Scheme, device: torch.device) -> Problem:
    return Problem(scheme, (shape.out_features, shape.in_features), dtype_of(shape), device, shape.experts)


def rows_of_kernel(shape: Shape, *, grouped: bool) -> int:
    """A grouped kernel gets the rows of all experts, and any other those of one."""
    if not shape.experts:
        return shape.rows
    return cdiv(shape.rows * shape.chosen, 1 if grouped else shape.experts)


def _coarsen(calls: Counter[Shape]) -> Usage:
    """Inputs of many lengths are timed at the nearest powers of two."""
    if len(calls) <= MAX_ROW_COUNTS:
        return dict(calls)
    coarse: Counter[Shape] = Counter()
    for shape, count in calls.items():
        coarse[replace(shape, rows=2 ** ((shape.rows * 4 // 3).bit_length() - 1))] += count
    return dict(coarse)
