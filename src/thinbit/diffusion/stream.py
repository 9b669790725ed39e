"""The residual stream of a fused step, and the branches that read it and add to it.

Each piece of work goes into the kernel before it where that can take it, or else into an elementwise kernel.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from thinbit.diffusion.attention import Heads
from thinbit.diffusion.layers import Layers, common_input_spec
from thinbit.kernels.elementwise import diffusion_reference
from thinbit.kernels.elementwise.diffusion_reference import Bound, Change, Norm
from thinbit.kernels.gemm.kernel import Operand
from thinbit.kernels.gemm.sm90.epilogues import GATED_ADD, GELU_FP8


def weight_bound_of(ops: Any, layers: Sequence[Layers], then: Layers) -> Tensor | None:
    """The largest row norm and bias in the last layer of each, if `then` can use an amax bound on their outputs."""
    if ops is diffusion_reference or not (common_input_spec(layers) and then.takes_bounded):
        return None
    bound = torch.zeros(2, dtype=torch.float32, device=then.last.problem.device)
    for layer in (each.last for each in layers):
        ops.weight_bound(layer.stored_parts(), layer.bias, layer.header.scheme.weights, layer.problem.dtype, bound)
    return bound


class Stream:
    """x is [images, tokens, width], and changes in place. `ops` is the elementwise kernels, or their torch twins.

    At most `readings` calls of `read` may ask for a bound.
    """

    def __init__(self, x: Tensor, ops: Any, readings: int) -> None:
        self.x, self.ops = x, ops
        self.change: Change | None = None
        """What has yet to be added."""
        self.zeros = iter(x.new_zeros((readings, len(x)), dtype=torch.float32))

    def read(self, norm: Norm | None, *layers: Layers, weights: Tensor | None = None) -> tuple[Operand, Bound | None]:
        """The input of `layers`. Given a bound on their `weights`, also an upper bound on their outputs' amax."""
        spec, change, self.change = common_input_spec(layers), self.change, None
        if weights is None:
            return self.ops.modulate(self.x, change, norm, spec), None
        max_norms = next(self.zeros)
        return self.ops.modulate(self.x, change, norm, spec, max_norms), Bound(max_norms, weights)

    def settle(self) -> None:
        """Brings x up to date."""
        self.read(None)

    def add(self, layer: Layers, operand: Operand, gate: Tensor | None = None) -> None:
        if adding := layer.with_epilogue(GATED_ADD, operand):
            adding(self.x, gate=gate, gate_stride=0 if gate is None else gate.stride(0))
        else:
            self.change = Change(layer(operand)[0], gate)

    def feed_forward(self, norm: Norm, up: Layers, down: Layers, weight_bound: Tensor | None, gate: Tensor) -> None:
        x, bound = self.read(norm, up, weights=weight_bound)
        self.add(down, self.operand(down, bound, up=(up, x)), gate)

    def operand(
        self, layer: Layers, bound: Bound | None, heads: Heads | None = None, up: tuple[Layers, Operand] | None = None
    ) -> Operand:
        """For `layer`: the result of attention, and beside it the GELU of `up`'s output. `bound` covers both."""
        bound = None if heads and not heads.quantizes else bound
        activating = bound and up and up[0].with_epilogue(GELU_FP8, up[1])
        if bound and (activating or not up):
            size, left = self.x.shape[:2], self.x.shape[2] if heads else 0
            codes = self.x.new_empty((*size, layer.last.in_features), dtype=torch.uint8)
            scales = self.x.new_empty(size, dtype=torch.float32)
            bound = replace(bound, scales=scales)
            if heads:
                heads.attend(codes=codes[..., :left], bound=bound)
            if activating:
                activating(codes[..., left:], bounded=vars(bound))
            return Operand(codes, scales)
        operand: Operand = self.ops.activate(heads and heads.attend(), up and up[0](up[1])[0], layer.input_spec)
        return operand
