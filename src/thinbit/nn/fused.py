"""Layers that share an input, run as one GEMM with an epilogue. The registry says which kernel does it."""

import enum
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from thinbit.arithmetic import round_up
from thinbit.formats.schemes import FLOAT, Scheme
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import JOINED_MULTIPLE, Epilogue, FusedRun, Fusion, Operand, Problem, Weight
from thinbit.kernels.gemm.registry import Route
from thinbit.nn import joining
from thinbit.nn.layers import QuantLinear


class Obstacle(enum.Enum):
    """Why layers cannot have an epilogue."""

    MIXED_SCHEMES = "q/k/v or gate/up differ in their schemes or dtypes"
    NO_KERNEL = "their kernels take no epilogue, or the GPU is not an H100 or H200"
    UNALIGNED = "their weights are not contiguous, or do not start on 16 bytes"
    ODD_HALVES = "gate and up are one layer, whose halves are not multiples of 64"
    NO_TILING = "the epilogue has no tiling for these weights at this many rows"


class FusedGemm:
    """It can be called unless it has an `obstacle`."""

    def __init__(self, layers: Sequence[nn.Linear], epilogue: Epilogue, rows: int) -> None:
        self.weights = [_weight(layer) for layer in layers]
        self.outputs = sum(weight.outputs for weight in self.weights) // (2 if epilogue.paired else 1)
        self._run: FusedRun | None = None
        self.obstacle = self._bind(layers, Fusion(epilogue, rows, len(layers)))

    def __call__(self, x: Operand, y: Tensor | None = None, **epilogue: Any) -> Tensor:
        assert self._run is not None, self.obstacle
        y = x.values.new_empty((len(x.values), self.outputs)) if y is None else y
        self._run(x, self.weights, y, **epilogue)
        return y

    def _bind(self, layers: Sequence[nn.Linear], fusion: Fusion) -> Obstacle | None:
        first = layers[0]
        if joining.obstacle(layers, joining.Join.POINTERS):
            return Obstacle.MIXED_SCHEMES
        like = first.like if isinstance(first, QuantLinear) else first.weight
        shape = (sum(round_up(layer.out_features, JOINED_MULTIPLE) for layer in layers), first.in_features)
        problem = Problem(_scheme(first), shape, like.dtype, like.device)
        if not all(registry.fusing_kernel(problem, _route(layer), fusion.rows) for layer in layers):
            return Obstacle.NO_KERNEL
        tensors = [tensor for weight in self.weights for tensor in (*weight.parts, weight.bias) if tensor is not None]
        if not all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in tensors):
            return Obstacle.UNALIGNED
        if fusion.epilogue.paired and len(layers) == 1 and first.out_features % 128:
            return Obstacle.ODD_HALVES
        self._run = registry.bind_fused(problem, _route(first), fusion)
        return None if self._run else Obstacle.NO_TILING


def _scheme(layer: nn.Linear) -> Scheme:
    return layer.header.scheme if isinstance(layer, QuantLinear) else Scheme(FLOAT)


def _route(layer: nn.Linear) -> Route:
    return layer.header.route if isinstance(layer, QuantLinear) else ()


def _weight(layer: nn.Linear) -> Weight:
    parts = layer.stored_parts() if isinstance(layer, QuantLinear) else [layer.weight]
    return Weight(layer.out_features, parts, layer.bias)
