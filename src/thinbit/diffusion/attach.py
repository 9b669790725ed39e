"""Giving a transformer its fast forward, and taking it back."""

import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from thinbit.compat import compiler
from thinbit.compat.diffusers import WRAPPED_FORWARD
from thinbit.compat.modules import NoticesMoves
from thinbit.diffusion import watch
from thinbit.diffusion.flux import FluxStep
from thinbit.diffusion.layers import can_join
from thinbit.diffusion.pixart import PixArtStep
from thinbit.diffusion.runner import Runner, UnsupportedCallError
from thinbit.diffusion.step import Step, device_of
from thinbit.diffusion.target import block_lists
from thinbit.nn.fuse import fusing
from thinbit.nn.patch import Owner, is_converted, patch, stock_class, unpatch, warn

ATTENTIONS = ("auto", "torch", "thinbit", "8bit")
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
    compiled: list[nn.Module] = field(default_factory=list)
    """The blocks that were given to torch.compile."""


def has_fused_step(transformer: nn.Module) -> bool:
    return _step_of(transformer) is not None


def attention_refusal(transformer: nn.Module, switches: Switches) -> str | None:
    step = _step_of(transformer)
    if switches.attention in ("auto", "torch"):
        return None
    if step is None or not switches.fuse:
        return "thinbit's attention kernels need PixArt or FLUX.1, and fuse=True"
    if obstacle := watch.obstacle(transformer, step):
        return obstacle
    refusal = step.kernel_refusal(transformer)
    return f"thinbit's attention kernels {refusal}" if refusal else None


def attach(transformer: nn.Module, switches: Switches) -> list[str]:
    """Replaces whatever was attached before. Returns the plan's notes."""
    detach(transformer)
    step = _step_of(transformer)
    attached = Attached()
    notes: list[str] = []
    if switches.fuse and step:
        attached.runner = Runner(step, switches.attention, switches.compile)
        notes += _step_notes(transformer, step, switches)
    elif switches.fuse:
        with fusing(transformer) as unfused:
            notes.append(f"thinbit has no fused step for {type(transformer).__name__}, so fuse only joins q/k/v.")
            notes += unfused
    if switches.compile and not attached.runner:
        blocks = [block for name in block_lists(transformer) for block in transformer.get_submodule(name).children()]
        attached.compiled = [block for block in blocks if not compiler.is_compiled(block)]
        for block in attached.compiled:
            block.compile(dynamic=False)
        notes.append(f"torch.compile takes {len(attached.compiled)} blocks at the first step, and at each new size.")
    vars(transformer)[ATTRIBUTE] = attached
    patch(transformer, Owner.DIFFUSION, _forward, _Moving)
    _rebind(transformer)
    innermost = vars(transformer).get(WRAPPED_FORWARD, transformer.forward)
    if attached.runner and getattr(innermost, "__func__", None) is not type(transformer).forward:
        notes.append("The transformer's forward is replaced, which may bypass the fused step. Optimize it first.")
    return notes


def detach(transformer: nn.Module) -> None:
    attached: Attached | None = vars(transformer).pop(ATTRIBUTE, None)
    if attached is not None:
        for block in attached.compiled:
            compiler.uncompile(block)
        unpatch(transformer, Owner.DIFFUSION)
        _rebind(transformer)


def attention_timings(transformer: nn.Module) -> list[dict[str, Any]]:
    runner = vars(transformer).get(ATTRIBUTE, Attached()).runner
    return list(runner.step.attention.timings) if runner and runner.step else []


class _Moving(NoticesMoves):
    def before_move(self) -> None:
        """Graphs hold the weights, which would stay on the GPU after `.to("cpu")`."""
        if runner := vars(self)[ATTRIBUTE].runner:
            runner.forget()


_Renamed = _Moving
"""Older pickles name it."""


def _forward(base: Any) -> Callable[..., Any]:
    from diffusers.models.modeling_outputs import Transformer2DModelOutput

    signature = inspect.signature(base.forward)

    @torch.compiler.disable(reason=WHOLE_GRAPH)  # type: ignore[untyped-decorator]
    def fused(model: Any, runner: Runner, *arguments: Any, **options: Any) -> Any:
        call = signature.bind(model, *arguments, **options)
        call.apply_defaults()
        try:
            output = runner(model, call.arguments)
        except UnsupportedCallError as reason:
            warn(f"{base.__name__} runs its own, slower forward, because {reason}.")
        else:
            return Transformer2DModelOutput(sample=output) if call.arguments["return_dict"] else (output,)
        return base.forward(model, *arguments, **options)

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        attached = vars(self)[ATTRIBUTE] if is_converted(self) else Attached()
        if attached.runner:
            return fused(self, attached.runner, *arguments, **options)
        if not attached.compiled or torch.compiler.is_compiling():
            return base.forward(self, *arguments, **options)
        # Blocks whose plans differ compile one by one.
        with compiler.highest_recompile_limit():
            return base.forward(self, *arguments, **options)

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
