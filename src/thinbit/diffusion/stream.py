"""The residual stream of a fused step, and the branches that read it and add to it.

Each piece of work goes into the kernel before it where that can take it, and is otherwise left to a row kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinbit.diffusion.attention import Heads
from thinbit.diffusion.layers import Layers, common_cast
from thinbit.kernels.denoising import plain
from thinbit.kernels.denoising.plain import Bound, Change, Norm, Operand, Rounded
from thinbit.kernels.gemm.sm90.epilogues import GATED_ADD, GELU_FP8


def reach_of(rows: Any, layers: Sequence[Layers], then: Layers) -> Tensor | None:
    """For a `Bound` on what the last layer of each makes, if `then` can use one. It reads their whole weights."""
    if rows is plain or not (common_cast(layers) and then.takes_bounded):
        return None
    reach: Tensor = then.last._like.new_zeros(2, dtype=torch.float32)
    for layer in (each.last for each in layers):
        rows.measure_reach(layer.stored_parts(), layer.bias, layer.header.scheme.weights, layer._like.dtype, reach)
    return reach


class Stream:
    """x is [images, tokens, width], and changes in place. `rows` is that module, or its plain twin.

    At most `readings` may ask for a bound.
    """

    def __init__(self, x: Tensor, rows: Any, readings: int) -> None:
        self.x, self.rows = x, rows
        self.change: Change | None = None
        """What has yet to be added."""
        self.zeros = iter(x.new_zeros((readings, len(x)), dtype=torch.float32))

    def read(self, norm: Norm | None, *layers: Layers, reach: Tensor | None = None) -> tuple[Operand, Bound | None]:
        """For `layers`. With their `reach`, also a bound on what they make of it."""
        cast, change, self.change = common_cast(layers), self.change, None
        if reach is None:
            return self.rows.modulate(self.x, change, norm, cast), None
        lengths = next(self.zeros)
        return self.rows.modulate(self.x, change, norm, cast, lengths), Bound(lengths, reach)

    def settle(self) -> None:
        """Brings x up to date."""
        self.read(None)

    def add(self, layer: Layers, operand: Operand, gate: Tensor | None = None) -> None:
        if adding := layer.with_epilogue(GATED_ADD, operand):
            adding(self.x, gate=gate, gate_stride=0 if gate is None else gate.stride(0))
        else:
            self.change = Change(layer(operand)[0], gate)

    def feed_forward(self, norm: Norm, up: Layers, down: Layers, reach: Tensor | None, gate: Tensor) -> None:
        x, bound = self.read(norm, up, reach=reach)
        self.add(down, self.operand(down, bound, up=(up, x)), gate)

    def operand(
        self, layer: Layers, bound: Bound | None, heads: Heads | None = None, up: tuple[Layers, Operand] | None = None
    ) -> Operand:
        """For `layer`: the result of attention, and beside it the GELU of `up`'s product. `bound` covers both."""
        bound = None if heads and not heads.rounds else bound
        activating = bound and up and up[0].with_epilogue(GELU_FP8, up[1])
        if bound and (activating or not up):
            size, left = self.x.shape[:2], self.x.shape[2] if heads else 0
            codes = self.x.new_empty((*size, layer.last.in_features), dtype=torch.uint8)
            scales = self.x.new_empty(size, dtype=torch.float32)
            if heads:
                heads.attend(Rounded(codes[..., :left], scales, bound))
            if activating:
                activating(codes[..., left:], bounded=bound.arguments(scales))
            return Operand(codes, scales)
        operand: Operand = self.rows.activate(heads and heads.attend(), up and up[0](up[1])[0], layer.cast)
        return operand
