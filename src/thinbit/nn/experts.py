"""The experts of a transformers MoE layer, whose weights are 3-D parameters, with all of those quantized."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.compat.modules import own_parameters
from thinbit.compat.transformers import apply_gate, apply_output_norm, has_default_gate, has_experts_interface
from thinbit.errors import ThinbitError
from thinbit.kernels.elementwise.activation import Activation
from thinbit.kernels.elementwise.decoder import activate
from thinbit.kernels.gemm.sm90.entries import GROUPED
from thinbit.kernels.gemm.sm90.grouped import eight_bit
from thinbit.kernels.gemm.sm90.grouped.run import combine
from thinbit.nn import grouped
from thinbit.nn.layers import Quantized, Stored
from thinbit.nn.patch import alteration, extend, remember
from thinbit.nn.record import Marked, json_tensor
from thinbit.nn.weight_view import refuse_write, transposed

STACKS = ("gate", "up", "down")
"""The children that hold the weights. transformers would split tensors under the parameters' own names on saving."""
CLASS_PREFIX = "Quant"


@dataclass(frozen=True)
class Layout:
    """How a class of transformers holds its experts."""

    children: tuple[str, ...]
    """The `QuantStack` for each weight. An empty name stands for the module itself."""
    weights: tuple[str, ...]
    transposed: bool
    """Whether they are [experts, in, out]."""
    mixin: type[nn.Module]
    """It has the forward."""


def is_experts(module: nn.Module) -> bool:
    if isinstance(module, QuantExperts | QuantSortedExperts):
        return True
    if not has_experts_interface(module) and _own_layout(module) is None:
        return False
    weights = [own_parameters(module).get(name) for name in layout_of(module).weights]
    return all(weight is not None and weight.dim() == 3 for weight in weights)


def layout_of(module: nn.Module) -> Layout:
    if layout := _own_layout(module):
        return layout
    first = "gate_up_proj" if module.has_gate else "up_proj"
    return Layout(("up", "down"), (first, "down_proj"), bool(module.is_transposed), QuantExperts)


def _own_layout(module: nn.Module) -> Layout | None:
    kind = type(module)
    while kind.__module__.startswith("thinbit."):  # what `extend` made has the module's own class last
        kind = kind.__bases__[-1]
    if not kind.__module__.startswith("transformers.") or has_experts_interface(module):
        return None
    return LAYOUTS.get(kind.__name__)


def stacks_of(module: nn.Module) -> dict[str, "QuantStack"]:
    """Under the names of the float weights. Empty for float experts."""
    if not isinstance(module, QuantExperts | QuantSortedExperts):
        return {}
    layout = layout_of(module)
    children: list[Any] = [module.get_submodule(child) for child in layout.children]
    return dict(zip(layout.weights, children, strict=True))


class QuantStack(Quantized):
    """One weight of every expert, as [experts, out, in]."""

    updates: tuple[tuple[Tensor, Tensor], ...] = ()
    """The LoRA adapters of this forward, each as B [experts, out, rank] and A [experts, rank, in]."""

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        y = grouped.gemm(self.arranged(x, ids), ids, self.stored_parts(), self.key)
        for b, a in self.updates if len(x) else ():
            # Every expert's A runs on every row, and a mask keeps the row's own. That needs no sort and no sync.
            low = torch.einsum("ti,eri->ter", x.to(a.dtype), a).repeat_interleave(len(ids) // len(x), 0)
            is_own = ids[:, None] == torch.arange(len(a), device=ids.device)
            y = y + torch.einsum("ter,eor->to", low * is_own[..., None], b).to(y.dtype)
        return y

    def is_direct(self, *tensors: Tensor) -> bool:
        return grouped.is_direct(self.key, *tensors)


def fuses_gate(up: QuantStack, down: QuantStack, activation: Activation, x: Tensor, ids: Tensor) -> bool:
    """Whether `gated` can stand in for calling both stacks."""
    if not x.is_cuda or {type(up), type(down)} != {QuantStack} or torch.is_autocast_enabled("cuda"):
        return False
    fits = x.shape[1:] == up.header.shape[1:] and eight_bit.can_gate(up.problem, down.problem, activation)
    return fits and all(
        not stack.updates
        and not alteration(stack, backward=False)
        and (stack.like.dtype, stack.like.device, ids.device) == (x.dtype, x.device, x.device)
        and eight_bit.takes(stack.problem, len(ids))
        and stack.is_direct(x)
        and grouped.kernel_at(stack.key, x, len(ids)) == GROUPED.name
        for stack in (up, down)
    )


def gated(up: QuantStack, down: QuantStack, activation: Activation, x: Tensor, ids: Tensor) -> Tensor:
    """A row for each id. Both GEMMs share one sort, and the activation is the epilogue of the first."""
    with torch.cuda.device(x.device):
        rows = eight_bit.Rows.of(up.problem, ids.long().contiguous())
        inner = eight_bit.gemm(up.problem, x, up.stored_parts(), rows, activation)
        return eight_bit.gemm(down.problem, inner, down.stored_parts(), rows)


def _float_weight(child: str) -> property:
    def weight(self: Any) -> Tensor:
        values: Tensor = getattr(self, child).weight
        return transposed(values) if layout_of(self).transposed else values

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
        plain_gate = self.has_gate and not self.has_bias and not torch.compiler.is_compiling()
        if plain_gate and fuses_gate(self.up, self.down, Activation(), x, ids) and _is_swiglu(self):
            y = gated(self.up, self.down, Activation(), x, ids)
        else:
            hidden = self._biased(self.up(x, ids), "gate_up_proj" if self.has_gate else "up_proj", ids)
            y = self.down(self._activated(hidden), ids)
        y = apply_output_norm(self, self._biased(y, "down_proj", ids), ids)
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


class QuantDenseExperts(QuantExperts):
    """Llama 4's. Each expert gets a copy of every token, which is zero unless it was chosen for it."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        x, count = hidden_states.reshape(-1, hidden_states.shape[-1]), self.num_experts
        # Zeros give zeros, so those rows go to no expert, and only the chosen experts' weights are read.
        ids = torch.arange(count, device=x.device).repeat_interleave(len(x) // count).masked_fill(~x.any(1), count)
        gate, up = self.up(x, ids).chunk(2, -1)
        y: Tensor = self.down(up * self.act_fn(gate), ids)
        return y


class QuantSharedExperts(QuantExperts):
    """Inkling's shared experts, which all run on every token."""

    gate_proj = _float_weight("gate")

    def forward(self: Any, hidden_states: Tensor, gammas: Tensor) -> Tensor:  # type: ignore[override]
        x, count = hidden_states.reshape(-1, hidden_states.shape[-1]), self.n_shared_experts
        ids = torch.arange(count, device=x.device).repeat(len(x))
        hidden = self.act_fn(self.gate(x, ids)) * self.up(x, ids) * gammas.reshape(-1, 1)
        y: Tensor = self.down(hidden.to(x.dtype), ids).unflatten(0, (-1, count))
        return y.float().sum(1).to(x.dtype).view(hidden_states.shape)


class QuantSortedExperts(QuantStack):
    """JetMoE's: one weight, for rows that are sorted by expert."""

    def forward(self, inputs: Tensor, expert_size: Sequence[int] | Tensor) -> Tensor:
        sizes = torch.as_tensor(expert_size, device=inputs.device)
        return super().forward(inputs, torch.repeat_interleave(sizes, output_size=len(inputs)))


SORTED = Layout(("",), ("weight",), transposed=False, mixin=QuantSortedExperts)
LAYOUTS = {
    "Llama4TextExperts": Layout(
        ("up", "down"), ("gate_up_proj", "down_proj"), transposed=True, mixin=QuantDenseExperts
    ),
    "InklingSharedExperts": Layout(
        STACKS, ("gate_proj", "up_proj", "down_proj"), transposed=False, mixin=QuantSharedExperts
    ),
    **{
        f"{family}ParallelExperts": SORTED
        for family in ("JetMoe", "GraniteMoe", "GraniteMoeShared", "GraniteMoeHybrid")
    },
}
"""The classes that lack transformers' common interface. Granite's have it in recent versions."""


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
    layout = layout_of(module)
    remember(module)
    for name in layout.weights:
        del own_parameters(module)[name]
    extend(module, layout.mixin, CLASS_PREFIX)
    for name, stored in zip(layout.children, stacks, strict=True):
        if name:
            module.add_module(name, QuantStack().train(module.training))
        stack: Any = module.get_submodule(name)
        stack.hold(stored, dtype, owner=True)
