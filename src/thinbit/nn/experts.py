"""The experts of a transformers mixture, whose weights are two 3-D parameters, with both quantized."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError
from thinbit.nn import grouped
from thinbit.nn.layers import Quantized, Stored
from thinbit.nn.record import VERSION
from thinbit.nn.weight_view import refuse_write

STACKS = ("up", "down")
"""The children that hold the weights. transformers would split tensors under the parameters' own names on saving."""
MARKER = f'{{"thinbit":{VERSION},"experts":true}}'.encode()
FLAGS = ("is_transposed", "has_bias", "has_gate", "_apply_gate")


def is_experts(module: nn.Module) -> bool:
    """Whether transformers' flags describe what it computes."""
    if isinstance(module, QuantExperts):
        return True
    if not all(hasattr(module, flag) for flag in FLAGS) or not hasattr(type(module).forward, "__wrapped__"):
        return False
    weights = [module._parameters.get(name) for name in weight_names(module)]
    return all(weight is not None and weight.dim() == 3 for weight in weights)


def weight_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def is_marker(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.dtype != torch.uint8 or tensor.numel() != len(MARKER):
        return False
    return bytes(tensor.flatten().tolist()) == MARKER


def marker() -> Tensor:
    """Stands where the float `down_proj` was, so that a loader that does not know thinbit fails on its shape."""
    return torch.tensor([[list(MARKER)]], dtype=torch.uint8, device="cpu")


class QuantStack(Quantized):
    """One weight of every expert, as [experts, out, in]."""

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        return grouped.product(x, ids, self.stored_parts(), self._shared.key)


def _float_weight(child: str) -> property:
    def weight(self: Any) -> Tensor:
        values: Tensor = self._modules[child].weight
        return values.mT if self.is_transposed else values

    return property(weight, refuse_write)


class QuantExperts(nn.Module):
    """Mixed into the module's own class, which keeps its gate, biases and settings."""

    up: QuantStack
    down: QuantStack
    gate_up_proj = up_proj = _float_weight("up")
    down_proj = _float_weight("down")

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x, chosen, shares = routing_of(args, kwargs)
        if x.shape[:1] != chosen.shape[:-1]:
            raise ThinbitError(
                f"quantized experts take a row of experts for each token, but got {tuple(chosen.shape)} for tokens of "
                f"shape {tuple(x.shape)}. Check the input."
            )
        ids, (first, second) = chosen.reshape(-1), weight_names(self)
        hidden = self._biased(self.up(x, ids), first, ids)
        y = self._biased(self.down(self._activated(hidden), ids), second, ids)
        if getattr(self, "has_post_expert_norm", False):
            y = self._apply_post_expert_norm(y, ids)
        result: Tensor = self._combined(y, shares.reshape(chosen.shape)).to(x.dtype)
        return result

    def _activated(self: Any, hidden: Tensor) -> Tensor:
        result: Tensor
        if not self.has_gate:
            result = self.act_fn(hidden)
        elif grouped.is_direct(self.down._shared.key, hidden) and _is_swiglu(self):
            from thinbit.kernels.elementwise.swiglu import swiglu

            with torch.cuda.device(hidden.device):
                result = swiglu(*hidden.contiguous().chunk(2, 1))
        else:
            result = self._apply_gate(hidden)
        return result

    def _combined(self, y: Tensor, shares: Tensor) -> Tensor:
        fits = y.shape[1] % 8 == 0 and shares.dtype in (y.dtype, torch.float32) and shares.device == y.device
        if fits and grouped.is_direct(self.down._shared.key, y, shares):
            from thinbit.kernels.gemm.sm90.grouped.run import combine

            with torch.cuda.device(y.device):
                return combine(y, shares)
        return (y.view(*shares.shape, y.shape[1]) * shares[..., None]).sum(1)

    def _biased(self, y: Tensor, name: str, ids: Tensor) -> Tensor:
        if not self.has_bias:
            return y
        bias: Tensor = getattr(self, f"{name}_bias")
        return y + bias[ids.clamp(max=len(bias) - 1)].to(y.dtype)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "down_proj"] = marker()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if is_marker(state_dict.get(prefix + "down_proj")):
            state_dict = {key: value for key, value in state_dict.items() if key != prefix + "down_proj"}
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new, (type(self).__bases__[1],), self.__getstate__()


def _is_swiglu(layer: Any) -> bool:
    """Whether the gate is transformers' default, with a SiLU that nothing listens to."""
    if getattr(layer._apply_gate, "__name__", "") != "_default_apply_gate":
        return False
    if (act := layer.act_fn) is nn.functional.silu:
        return True
    return type(act).__name__ in ("SiLU", "SiLUActivation") and not act._forward_hooks and not act._forward_pre_hooks


def routing_of(args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens, their experts, and those experts' shares. Each model has its own names for the last two."""
    given = [*args, *(value for _, value in sorted(kwargs.items(), key=lambda item: "hidden" not in item[0]))]
    x, chosen, shares = given
    return (x, shares, chosen) if chosen.is_floating_point() else (x, chosen, shares)


def convert_experts(module: nn.Module, stacks: Sequence[Stored], dtype: torch.dtype) -> None:
    for name in weight_names(module):
        del module._parameters[name]
    module.__class__ = _subclass(type(module))  # type: ignore[arg-type]
    for name, stored in zip(STACKS, stacks, strict=True):
        stack = module._modules[name] = QuantStack().train(module.training)
        stack.hold(stored, dtype, owner=True)


@functools.cache
def _subclass(base: Any) -> type[nn.Module]:
    return type(f"Quant{base.__name__}", (QuantExperts, base), {})


def _new(base: Any) -> nn.Module:
    return object.__new__(_subclass(base))
