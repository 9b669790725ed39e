"""Giving a transformer its fast forward, and taking it back."""

import inspect
import types
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from thinbit.compat.diffusers import WRAPPED_FORWARD
from thinbit.compat.modules import NoticesMoves
from thinbit.compilation import attach as compilation
from thinbit.compilation.attention import measured
from thinbit.diffusion import sdpa, watch
from thinbit.diffusion.attention import MIN_FP8_TOKENS, OWN_CHOICES
from thinbit.diffusion.flux import FluxStep
from thinbit.diffusion.layers import can_join
from thinbit.diffusion.pixart import PixArtStep
from thinbit.diffusion.runner import Runner, UnsupportedCallError
from thinbit.diffusion.step import Step, device_of
from thinbit.nn.fuse import SIBLINGS, fusing
from thinbit.nn.patch import Owner, is_converted, patch, stock_class, unpatch, warn

ATTENTIONS = ("auto", "torch", *OWN_CHOICES)
STEPS: dict[str, type[Step]] = {"PixArtTransformer2DModel": PixArtStep, "FluxTransformer2DModel": FluxStep}
ATTRIBUTE = "_thinbit_speed"
WHOLE_GRAPH = "thinbit's fused step replaces torch.compile. Leave that out, or optimize with fuse=False, compile=False"


@dataclass(frozen=True, kw_only=True)
class Switches:
    fuse: bool
    compile: bool
    attention: str = "auto"


@dataclass
class Attached:
    runner: Runner | None = None
    switches: Switches = Switches(fuse=False, compile=False)
    """Older pickles have none."""


def has_fused_step(transformer: nn.Module) -> bool:
    return _step_of(transformer) is not None


def renames_siblings(transformer: nn.Module, switches: Switches) -> bool:
    """Whether q/k/v become `qkv_fused`. A fused step and the compiler join them without that."""
    return switches.fuse and not switches.compile and not has_fused_step(transformer)


def attention_refusal(transformer: Any, switches: Switches) -> str | None:
    if switches.attention not in OWN_CHOICES:
        return None
    if not switches.fuse:
        return "thinbit's attention kernels need fuse=True"
    step = _step_of(transformer)
    if step and not watch.obstacle(transformer, step):
        refusal = step.kernel_refusal(transformer)
    else:
        head = transformer.config.get("attention_head_dim")
        refusal = sdpa.kernel_refusal(transformer.device, transformer.dtype, head if isinstance(head, int) else None)
    return f"thinbit's attention kernels {refusal}" if refusal else None


def attach(transformer: nn.Module, switches: Switches) -> list[str]:
    """Replaces whatever was attached before. Returns the plan's notes."""
    detach(transformer)
    step = _step_of(transformer)
    attached = Attached(switches=switches)
    notes: list[str] = []
    sdpa.attention_of(switches.attention).forget()
    if switches.fuse and step:
        attached.runner = Runner(step, switches.attention, switches.compile)
        notes += _step_notes(transformer, step, switches)
    elif switches.compile:
        notes += _compile_blocks(transformer, switches, graphs=True)
    if switches.attention == "fp8":
        notes.append(f"Attention runs in FP8 where it has at least {MIN_FP8_TOKENS:,} queries and as many keys.")
    vars(transformer)[ATTRIBUTE] = attached
    patch(transformer, Owner.DIFFUSION, _forward, _Moving)
    _rebind(transformer)
    innermost = vars(transformer).get(WRAPPED_FORWARD, transformer.forward)
    if attached.runner and getattr(innermost, "__func__", None) is not type(transformer).forward:
        notes.append("The transformer's forward is replaced, which may bypass the fused step. Optimize it first.")
    return notes


def detach(transformer: nn.Module) -> None:
    if vars(transformer).pop(ATTRIBUTE, None) is not None:
        compilation.detach(transformer)
        unpatch(transformer, Owner.DIFFUSION)
        _rebind(transformer)


def attention_timings(transformer: nn.Module) -> list[dict[str, Any]]:
    attached: Attached = vars(transformer).get(ATTRIBUTE, Attached())
    if attached.runner and attached.runner.step:
        return list(attached.runner.step.attention.timings)
    return list(sdpa.attention_of(attached.switches.attention).timings) if attached.switches.fuse else []


def _compile_blocks(transformer: nn.Module, switches: Switches, *, graphs: bool) -> list[str]:
    own = switches.fuse and switches.attention != "torch"
    attention = sdpa.replacement(switches.attention, measured) if own else scaled_dot_product_attention
    return compilation.attach(transformer, graphs=graphs, attention=attention)


class _Moving(NoticesMoves):
    def before_move(self) -> None:
        """Graphs hold the weights, which would stay on the GPU after `.to("cpu")`."""
        if runner := vars(self)[ATTRIBUTE].runner:
            runner.forget()

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        """One with `qkv_fused` layers, as `optimize` makes them without `compile`, fuses these here too."""
        names = {f".{name}." for name in SIBLINGS.values()}
        parents = {key.partition(name)[0] for key in state_dict for name in names if name in key}
        model: Any = self
        with fusing(model, lambda site: site.name.rpartition(".")[0] in parents) if parents else nullcontext():
            return super().load_state_dict(state_dict, *arguments, **options)  # type: ignore[misc]


_Renamed = _Moving
"""Older pickles name it."""


def _forward(base: Any) -> Callable[..., Any]:
    from diffusers.models.modeling_outputs import Transformer2DModelOutput

    signature = inspect.signature(base.forward)

    @torch.compiler.disable(reason=WHOLE_GRAPH)  # type: ignore[untyped-decorator]
    def fused(model: Any, attached: Attached, *arguments: Any, **options: Any) -> Any:
        assert attached.runner
        call = signature.bind(model, *arguments, **options)
        call.apply_defaults()
        try:
            output = attached.runner(model, call.arguments)
        except UnsupportedCallError as reason:
            how = "own forward, with compiled blocks" if attached.switches.compile else "own, slower forward"
            warn(f"{base.__name__} runs its {how}, because {reason}.")
        else:
            return Transformer2DModelOutput(sample=output) if call.arguments["return_dict"] else (output,)
        if attached.switches.compile and not compilation.is_attached(model):
            _compile_blocks(model, attached.switches, graphs=False)  # a later call may take the step, which has its own
        return own(model, attached.switches, *arguments, **options)

    def own(model: Any, switches: Switches, *arguments: Any, **options: Any) -> Any:
        if switches.attention not in OWN_CHOICES or torch.compiler.is_compiling() or compilation.is_attached(model):
            return base.forward(model, *arguments, **options)
        with sdpa.Replacing(switches.attention):
            return base.forward(model, *arguments, **options)

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        attached = vars(self)[ATTRIBUTE] if is_converted(self) else Attached()
        if attached.runner:
            return fused(self, attached, *arguments, **options)
        return own(self, attached.switches, *arguments, **options)

    return forward


def _rebind(transformer: nn.Module) -> None:
    """accelerate's offloading keeps the forward of the class that the model had then."""
    for name in ("forward", WRAPPED_FORWARD):
        bound = vars(transformer).get(name)
        if isinstance(bound, types.MethodType) and bound.__func__ is stock_class(transformer).forward:
            vars(transformer)[name] = types.MethodType(type(transformer).forward, transformer)


def _step_of(transformer: nn.Module) -> type[Step] | None:
    kind = stock_class(transformer)
    return STEPS.get(kind.__name__) if kind.__module__.startswith(watch.STOCK_PACKAGES) else None


def _step_notes(transformer: Any, step: type[Step], switches: Switches) -> list[str]:
    if obstacle := watch.obstacle(transformer, step):
        return [f"The transformer runs its own forward, not the fused step, for as long as {obstacle}."]
    notes = ["The fused step joins q/k/v, and does the prompt's work once an image."]
    if refusal := step.kernel_refusal(transformer):
        notes.append(f"Its norms and attention run in plain torch: thinbit's kernels {refusal}.")
    if apart := sum(not can_join(layers) for layers in step.siblings(transformer)):
        notes.append(f"{apart} groups such as q/k/v stay apart: their schemes differ, or are not stored row by row.")
    if switches.compile:
        on_gpu = device_of(transformer).type == "cuda"
        notes.append("It runs as a CUDA graph." if on_gpu else "Once it is on a GPU, it runs as a CUDA graph.")
    return notes
