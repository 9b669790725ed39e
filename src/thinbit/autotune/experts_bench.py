"""Timing a whole layer of experts, gate and sum included, on tokens that are routed at random."""

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from thinbit.autotune.capture import dtype_of
from thinbit.autotune.expert_calls import arguments_for
from thinbit.compat.modules import shallow_copy
from thinbit.formats.encoding import encode_weight
from thinbit.formats.schemes import Scheme
from thinbit.formats.stacked import Stacked
from thinbit.kernels.gemm.kernel import Kernel, Problem
from thinbit.kernels.gemm.reference import REFERENCE
from thinbit.measure.cache import Shape
from thinbit.measure.graphs import waiting_refused
from thinbit.measure.timing import Call, Yardstick, microseconds
from thinbit.nn.experts import convert_experts
from thinbit.nn.layers import Stored
from thinbit.nn.sites import Site

ROUTINGS = 8
"""Each reads other experts, so that the weights do not stay in the cache."""
DISTINCT = 3
"""Only this many experts are quantized. The others repeat them."""
TOLERANCE = 0.05


class ExpertsBench:
    def __init__(self, shape: Shape, site: Site) -> None:
        self.shape, self.site, self.device = shape, site, site.weight.device
        self.generator = torch.Generator().manual_seed(0)

    def fits(self, shape: Shape) -> bool:
        return replace(shape, rows=self.shape.rows) == self.shape

    def time_float(self, shape: Shape) -> float:
        return self._time(self.float_calls(shape))

    def float_calls(self, shape: Shape) -> list[Call]:
        return self._calls(self.site.owner, shape)

    def time_kernel(self, shape: Shape, problem: Problem, kernel: Kernel, beside: Yardstick | None) -> float:
        checked = min(shape.rows, 128 if kernel.grouped else 2)  # a grouped kernel has other code for many rows
        layer = self._layer(problem.scheme, kernel)
        call = self._call(replace(shape, rows=checked))
        expected = self._layer(problem.scheme, REFERENCE).forward(*call).float()
        if not (layer.forward(*call) - expected).norm() <= TOLERANCE * expected.norm():
            raise ArithmeticError("its result differs from the reference kernel's")
        return self._time(self._calls(layer, shape), beside)

    def _layer(self, scheme: Scheme, kernel: Kernel) -> nn.Module:
        dtype = self.site.weight.dtype
        stacks = []
        for stack in self.site.stacks:
            few = encode_weight(stack.weight[:DISTINCT], scheme.weights)
            index = torch.arange(stack.shape[0], device=self.device) % few.shape[0]
            weight = Stacked(few.spec, stack.shape, {name: part[index] for name, part in few.parts.items()})
            stacks.append(Stored.of(weight, scheme, dtype, ((None, kernel.name),)))
        layer = shallow_copy(self.site.owner)
        convert_experts(layer, stacks, dtype)
        return layer

    def _calls(self, layer: nn.Module, shape: Shape) -> list[Call]:
        count = min(ROUTINGS, math.ceil(shape.experts / (shape.rows * shape.chosen)))
        return [functools.partial(layer.forward, *self._call(shape)) for _ in range(count)]

    def _time(self, calls: list[Call], beside: Yardstick | None = None) -> float:
        if self.device.type == "cuda" and _syncs(calls[0]):
            return microseconds(calls, self.device, graph=False)
        return microseconds(calls, self.device, beside=beside)

    def _call(self, shape: Shape) -> tuple[Any, ...]:
        x = torch.randn(shape.rows, shape.in_features, generator=self.generator, device="cpu")
        scores = torch.rand(shape.rows, shape.experts, generator=self.generator, device="cpu")
        shares, chosen = scores.topk(shape.chosen)
        x, shares = (each.to(self.device, dtype_of(shape)) for each in (x, shares))
        return arguments_for(self.site, x, chosen.to(self.device), shares)


def _syncs(call: Call) -> bool:
    call()
    try:
        with waiting_refused():
            call()
    except RuntimeError:
        return True
    return False
