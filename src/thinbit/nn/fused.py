"""Layers that share an input, run as one GEMM with an epilogue. The registry says which kernel does it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from thinbit.arithmetic import round_up
from thinbit.formats.schemes import FLOAT, Scheme
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import (
    FRAGMENT_ROWS,
    JOINED_MULTIPLE,
    Epilogue,
    Extent,
    FusedRun,
    Fusion,
    Operand,
    Problem,
    Weight,
)
from thinbit.kernels.gemm.registry import Route
from thinbit.nn import joining
from thinbit.nn.layers import QuantLinear


class FusedGemm:
    """It can be called unless it has an `obstacle`, which says why the layers cannot have this epilogue."""

    def __init__(self, layers: Sequence[nn.Linear], epilogue: Epilogue, rows: int, *, prologue: bool = False) -> None:
        self.weights = [_weight(layer) for layer in layers]
        self.outputs = sum(weight.outputs for weight in self.weights) // (2 if epilogue.paired else 1)
        self.scheme = _scheme(layers[0])
        self._run: FusedRun | None = None
        self.obstacle = self._bind(layers, Fusion(epilogue, rows, len(layers), prologue=prologue))

    def __call__(self, x: Operand, y: Tensor | None = None, **epilogue: Any) -> Tensor:
        assert self._run is not None, self.obstacle
        y = x.values.new_empty((len(x.values), self.outputs)) if y is None else y
        self._run(x, self.weights, y, **epilogue)
        return y

    def _bind(self, layers: Sequence[nn.Linear], fusion: Fusion) -> str | None:
        first = layers[0]
        if joining.obstacle(layers, joining.Join.POINTERS):
            return "q/k/v or gate/up differ in their schemes or dtypes"
        like = first.like if isinstance(first, QuantLinear) else first.weight
        shape = (sum(round_up(layer.out_features, JOINED_MULTIPLE) for layer in layers), first.in_features)
        problem = Problem(_scheme(first), shape, like.dtype, like.device)
        for route in map(_route, layers):
            if not registry.fusing_kernel(problem, route, fusion.rows):
                return registry.why_unfused(problem, route, fusion.rows)
        tensors = [tensor for weight in self.weights for tensor in (*weight.parts, weight.bias) if tensor is not None]
        if not all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in tensors):
            return "their weights are not contiguous, or do not start on 16 bytes"
        if fusion.epilogue.paired and len(layers) == 1 and first.out_features % 128:
            return "gate and up are one layer, whose halves are not multiples of 64"
        self._run = registry.bind_fused(problem, _route(first), fusion)
        if not self._run and fusion.epilogue.by_fragment and fusion.rows > FRAGMENT_ROWS:
            return f"the batch has more than {FRAGMENT_ROWS} rows"
        return None if self._run else "the epilogue has no tiling for these weights at this many rows"


def extent_of(layer: nn.Linear) -> Extent:
    codes = _weight(layer).parts[0]
    return Extent(codes.data_ptr(), len(codes), codes.nbytes // len(codes))


def _scheme(layer: nn.Linear) -> Scheme:
    return layer.header.scheme if isinstance(layer, QuantLinear) else Scheme(FLOAT)


def _route(layer: nn.Linear) -> Route:
    return layer.header.route if isinstance(layer, QuantLinear) else ()


def _weight(layer: nn.Linear) -> Weight:
    parts = layer.stored_parts() if isinstance(layer, QuantLinear) else [layer.weight]
    return Weight(layer.out_features, parts, layer.bias)
