"""Noticing that a model is no longer the one that its fused step was built from, or no longer one that it can run."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from thinbit.diffusion.step import Step, device_of, dtype_of
from thinbit.nn.layers import QuantLinear
from thinbit.nn.stock import alteration

HOMES = ("diffusers.models.", "torch.nn.modules.")
"""Of the classes that a stock model is made of."""


def fingerprint(model: nn.Module) -> list[object]:
    """Changes with any module, hook or processor, and any tensor's place or version. It is taken at every step."""
    hooks = nn.modules.module
    marks: list[object] = [len(hooks._global_forward_hooks), len(hooks._global_forward_pre_hooks)]
    for module in _modules(model):
        state = vars(module)
        marks += (id(module), type(module), module.training, "forward" in state, state.get("_chunk_size"))
        marks += (len(module._forward_hooks), len(module._forward_pre_hooks))
        if processor := state.get("processor"):
            marks += (type(processor), *_processor_settings(processor), state.get("fused_projections"))
        if shared := state.get("_shared"):
            marks.append(shared.key)
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                marks += (
                    (tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version)
                    if _is_plain(tensor)
                    else (id(tensor),)
                )
    return marks


def obstacle(model: Any, step: type[Step]) -> str | None:
    """Why the step would not compute what the model's forward does."""
    hooks = nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return "a hook is set on all modules"
    for name, module in list(model.named_modules())[1:]:
        if reason := _module_obstacle(module, step):
            return f"{name} {reason}"
    for name, parameter in model.named_parameters():
        if not _is_plain(parameter):
            return f"{name} is a {type(parameter).__name__}"
        if parameter.device != device_of(model) or (
            parameter.is_floating_point() and parameter.dtype != dtype_of(model)
        ):
            return f"{name} has another device or dtype than the rest"
    return step.config_refusal(model)


def _module_obstacle(module: nn.Module, step: type[Step]) -> str | None:
    kind, processor = type(module), vars(module).get("processor", module._modules.get("processor"))
    if kind.__module__.startswith("peft."):
        return "has a LoRA or another adapter"
    if kind is not QuantLinear and not kind.__module__.startswith(HOMES):
        return f"is a {kind.__name__}"
    if isinstance(module, nn.Dropout) and module.training and module.p:
        return "is in training mode"
    if processor is not None:
        if type(processor).__name__ != step.PROCESSOR or not type(processor).__module__.startswith(HOMES):
            return f"has the processor {type(processor).__name__}"
        if any(_processor_settings(processor)) or vars(module).get("fused_projections"):
            return "has an attention backend, parallelism or fused projections of diffusers"
    return "has a chunked feed-forward" if vars(module).get("_chunk_size") else alteration(module, backward=False)


def _processor_settings(processor: object) -> tuple[object, object]:
    return getattr(processor, "_attention_backend", None), getattr(processor, "_parallel_config", None)


def _is_plain(tensor: object) -> bool:
    return type(tensor) in (nn.Parameter, nn.Parameter.__base__)


def _modules(model: nn.Module) -> Iterator[nn.Module]:
    """Those below the model, at a fraction of the time of `modules()`."""
    waiting = list(model._modules.values())
    while waiting:
        if (module := waiting.pop()) is not None:
            waiting += module._modules.values()
            yield module
