"""Linear layers as the fused step calls them: joined where they read one input, and fed codes where they take them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from thinbit.formats.elements import E4M3
from thinbit.formats.schemes import Spec, for_activations
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import CANONICAL, Epilogue, Fusion, Operand, Weight
from thinbit.kernels.gemm.sm90.epilogues import STORE
from thinbit.nn import ops
from thinbit.nn.joining import Join, obstacle
from thinbit.nn.layers import QuantLinear

JOINED = "_thinbit_joined"
"""On a parameter's storage: the tensor that it is a part of."""


class Layers:
    """Layers with one input. Neighbours that may be joined become one GEMM, and no module or name changes."""

    def __init__(self, *layers: Any) -> None:
        runs = [[layers[0]]]
        for layer in layers[1:]:
            if can_join([*runs[-1], layer]):
                runs[-1].append(layer)
            else:
                runs.append([layer])
        self.gemms, self.last = [_Gemm(run) for run in runs], layers[-1]
        self.input_spec = common_input_spec(self.gemms)
        """What the kernel before them should quantize their input to, if anything."""
        self.takes_bounded = self.input_spec is not None and self.input_spec.element == E4M3
        """Whether a scale from an amax bound will do. Integers have no range to spare."""

    def __call__(self, x: Operand) -> list[Tensor]:
        return [y for gemm in self.gemms for y in gemm(x).split(gemm.widths, -1)]

    def with_epilogue(self, epilogue: Epilogue, x: Operand) -> Callable[..., None] | None:
        """One layer's GEMM of x, if it can have that epilogue. It takes y, and the epilogue's arguments."""
        (gemm,) = self.gemms
        return None if x.scales is None else gemm.with_epilogue(epilogue, x)


def common_input_spec(readers: Sequence["Layers | _Gemm"]) -> Spec | None:
    specs = {reader.input_spec for reader in readers}
    return specs.pop() if len(specs) == 1 else None


def can_join(layers: Sequence[nn.Module]) -> bool:
    return obstacle(layers, Join.CONCATENATE) is None


class _Gemm:
    def __init__(self, layers: Sequence[Any]) -> None:
        first = layers[0]
        self.widths = [layer.out_features for layer in layers]
        self.bias = None if first.bias is None else _side_by_side([layer.bias for layer in layers])
        stored = [layer.stored_parts() if isinstance(layer, QuantLinear) else [layer.weight] for layer in layers]
        self.parts = [_side_by_side(part) for part in zip(*stored, strict=True)]
        self.key: str | None = None
        self.input_spec: Spec | None = None
        if isinstance(first, QuantLinear):
            header = replace(first.header, shape=(sum(self.widths), first.in_features))
            self.key, self.route, self.problem = header.key, header.route, replace(first.problem, shape=header.shape)
            takes_codes = header.layout == CANONICAL.name and registry.fusing_kernel(self.problem, self.route, 1)
            spec = for_activations(header.scheme.activations) if takes_codes else None
            self.input_spec = spec if spec and spec.cover == "row" else None

    def with_epilogue(self, epilogue: Epilogue, x: Operand) -> Callable[..., None] | None:
        batch, tokens, _ = x.values.shape
        run = registry.bind_fused(self.problem, self.route, Fusion(epilogue, tokens, batch=batch))
        return run and functools.partial(run, x, [Weight(sum(self.widths), self.parts, self.bias)])

    def __call__(self, x: Operand) -> Tensor:
        if x.scales is not None:
            y = x.values.new_empty((*x.values.shape[:2], sum(self.widths)), dtype=self.problem.dtype)
            store = self.with_epilogue(STORE, Operand(x.values.flatten(0, 1)[None], x.scales))
            assert store is not None
            store(y)
            return y
        if self.key is None:
            return linear(x.values, self.parts[0], self.bias)
        return ops.linear(x.values, self.parts, self.bias, self.key)


def _side_by_side(parameters: Sequence[Tensor]) -> Tensor:
    """One tensor, whose memory the parameters share. So no weight is held twice, or can go stale.

    Each gets a storage of its own over its rows. accelerate takes views of one storage for tied weights, and saves
    only the first.
    """
    first, lengths = parameters[0].data, [len(each) for each in parameters]
    if len(parameters) == 1:
        return first
    joined: Tensor | None = getattr(first.untyped_storage(), JOINED, None)
    if joined is not None and len(joined) == sum(lengths):
        pairs = zip(parameters, joined.split(lengths), strict=True)
        if all(_place(parameter) == _place(rows) for parameter, rows in pairs):
            return joined
    with torch.inference_mode(first.is_inference()):
        joined = torch.cat([each.data for each in parameters])
        for parameter, rows in zip(parameters, joined.split(lengths), strict=True):
            start = rows.data_ptr() - joined.data_ptr()
            storage = joined.untyped_storage()[start : start + rows.nbytes]
            setattr(storage, JOINED, joined)
            parameter.data = rows.new_empty(0).set_(storage, 0, rows.shape, rows.stride())
    return joined


def _place(x: Tensor) -> tuple[object, ...]:
    return x.data_ptr(), x.shape, x.stride(), x.dtype
