"""The experts of a transformers MoE layer, whose weights are two 3-D parameters, with both quantized."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.compat.modules import own_parameters
from thinbit.compat.transformers import apply_gate, apply_output_norm, has_default_gate, has_experts_interface
from thinbit.errors import ThinbitError
from thinbit.kernels.elementwise.activation import Activation
from thinbit.kernels.elementwise.decoder import activate
from thinbit.kernels.gemm.sm90.grouped.run import combine
from thinbit.nn import grouped
from thinbit.nn.layers import Quantized, Stored
from thinbit.nn.patch import alteration, extend
from thinbit.nn.record import Marked, json_tensor
from thinbit.nn.weight_view import refuse_write

STACKS = ("up", "down")
"""The children that hold the weights. transformers would split tensors under the parameters' own names on saving."""
CLASS_PREFIX = "Quant"


def is_experts(module: nn.Module) -> bool:
    if isinstance(module, QuantExperts):
        return True
    if not has_experts_interface(module):
        return False
    weights = [own_parameters(module).get(name) for name in weight_names(module)]
    return all(weight is not None and weight.dim() == 3 for weight in weights)


def weight_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class QuantStack(Quantized):
    """One weight of every expert, as [experts, out, in]."""

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        return grouped.gemm(x, ids, self.stored_parts(), self.key)

    def is_direct(self, *tensors: Tensor) -> bool:
        return grouped.is_direct(self.key, *tensors)


def _float_weight(child: str) -> property:
    def weight(self: Any) -> Tensor:
        values: Tensor = getattr(self, child).weight
        return values.mT if self.is_transposed else values

    return property(weight, refuse_write)


class QuantExperts(Marked):
    """Mixed into the module's own class, which keeps its gate, biases and settings."""

    MARKED = "down_proj"
    up: QuantStack
    down: QuantStack
    gate_up_proj = up_proj = _float_weight("up")
    down_proj = _float_weight("down")

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x, chosen, weights = routing_of(args, kwargs)
        if x.shape[:1] != chosen.shape[:-1]:
            raise ThinbitError(
                f"quantized experts take a row of experts for each token, but got {tuple(chosen.shape)} for tokens of "
                f"shape {tuple(x.shape)}. Check the input."
            )
        ids = chosen.reshape(-1)
        first, second = weight_names(self)
        hidden = self._biased(self.up(x, ids), first, ids)
        y = self._biased(self.down(self._activated(hidden), ids), second, ids)
        y = apply_output_norm(self, y, ids)
        result: Tensor = self._combined(y, weights.reshape(chosen.shape)).to(x.dtype)
        return result

    def _activated(self: Any, hidden: Tensor) -> Any:
        if self.has_gate and self.down.is_direct(hidden) and _is_swiglu(self):
            with torch.cuda.device(hidden.device):
                return activate(Activation(), *hidden.contiguous().chunk(2, 1))
        return apply_gate(self, hidden) if self.has_gate else self.act_fn(hidden)

    def _combined(self, y: Tensor, weights: Tensor) -> Tensor:
        fits = y.shape[1] % 8 == 0 and weights.dtype in (y.dtype, torch.float32) and weights.device == y.device
        if fits and self.down.is_direct(y, weights):
            with torch.cuda.device(y.device):
                return combine(y, weights)
        return (y.view(*weights.shape, y.shape[1]) * weights[..., None]).sum(1)

    def _biased(self, y: Tensor, name: str, ids: Tensor) -> Tensor:
        if not self.has_bias:
            return y
        bias: Tensor = getattr(self, f"{name}_bias")
        return y + bias[ids.clamp(max=len(bias) - 1)].to(y.dtype)

    @staticmethod
    def marker() -> Tensor:
        return json_tensor(experts=True)[None, None]


is_marker = QuantExperts.is_marker


def _is_swiglu(layer: Any) -> bool:
    """Whether the gate is transformers' default, with a stock SiLU."""
    act = layer.act_fn if has_default_gate(layer) else None
    if isinstance(act, nn.Module):
        return type(act).__name__ in ("SiLU", "SiLUActivation") and not alteration(act, backward=False)
    return act is nn.functional.silu


def routing_of(args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens, their experts, and those experts' routing weights. Each model has its own names for the last two."""
    given = [*args, *(value for _, value in sorted(kwargs.items(), key=lambda item: "hidden" not in item[0]))]
    x, chosen, weights = given
    return (x, weights, chosen) if chosen.is_floating_point() else (x, chosen, weights)


def convert_experts(module: nn.Module, stacks: Sequence[Stored], dtype: torch.dtype) -> None:
    for name in weight_names(module):
        del own_parameters(module)[name]
    extend(module, QuantExperts, CLASS_PREFIX)
    for name, stored in zip(STACKS, stacks, strict=True):
        stack = QuantStack().train(module.training)
        stack.hold(stored, dtype, owner=True)
        module.add_module(name, stack)
