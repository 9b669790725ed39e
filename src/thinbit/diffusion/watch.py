"""Noticing that a model is no longer the one that its fused step was built from, or no longer one that it can run."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from thinbit.diffusion.step import Step, device_of, dtype_of
from thinbit.nn.layers import QuantLinear
from thinbit.nn.slices import Slice
from thinbit.nn.stock import alteration, stock_class

HOMES = ("diffusers.models.", "torch.nn.modules.")
"""Of the classes that a stock model is made of."""
DEPTHS = ("num_layers", "num_single_layers")


def fingerprint(model: nn.Module) -> list[object]:
    """Changes with any module, hook or processor, and any tensor's place or version. It is taken at every step."""
    hooks = nn.modules.module
    marks: list[object] = [len(hooks._global_forward_hooks), len(hooks._global_forward_pre_hooks)]
    marks.append(stock_class(model).forward)
    for module in _modules(model):
        state, kind = vars(module), type(module)
        marks += (id(module), kind, kind.forward, module.training, state.get("_chunk_size"))
        marks.append("forward" in state and (True, _is_leftover(module)))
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


def drop_leftover_forwards(model: nn.Module) -> None:
    """diffusers and accelerate take a hook off by binding the old forward to the module, where it looks replaced."""
    for module in filter(_is_leftover, _modules(model)):
        del vars(module)["forward"]


def obstacle(model: Any, step: type[Step]) -> str | None:
    """Why the step would not compute what the model's forward does."""
    hooks = nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return "a hook is set on all modules"
    kind = stock_class(model)
    if getattr(kind.forward, "__module__", None) != kind.__module__:
        return "its class has its forward replaced"
    for name, module in list(model.named_modules())[1:]:
        if reason := _module_obstacle(module, step):
            return f"{name} {reason}"
    if rebuilt := _rebuilt_part(model):
        return f"{rebuilt} is not what the model's config builds"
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
    if kind is Slice:
        return "was joined by thinbit.fuse, which the fused step does not need"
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


def _rebuilt_part(model: Any) -> str | None:
    """The step has the blocks' arithmetic written out, and its kernels rely on their widths."""
    kind = stock_class(model)
    config = {name: 1 if name in DEPTHS else model.config[name] for name in inspect.signature(kind).parameters}
    with torch.device("meta"):
        stock = kind(**config)
    for name, expected in stock.named_children():
        child, stacked = model._modules.get(name), isinstance(expected, nn.ModuleList)
        if child is None:
            return name
        wanted = _outline(next(expected.children()) if stacked else expected, widths=stacked)
        for prefix, part in child._modules.items() if stacked else [("", child)]:
            found = _outline(part, widths=stacked)
            for inner in wanted | found:
                if wanted.get(inner) != found.get(inner):
                    return ".".join(filter(None, (name, prefix, inner)))
    return None


def _outline(part: nn.Module, *, widths: bool) -> dict[str, object]:
    """Outside the blocks a width may differ: FLUX's Control LoRAs change the config's channels."""
    outline: dict[str, object] = {}
    for name, module in part.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear):
            outline[name] = (module.bias is None, widths and module.out_features)
        else:
            settings = None if isinstance(module, nn.Dropout) else module.extra_repr()
            outline[name] = (type(module), settings, vars(module).get("approximate"))
    return outline


def _is_leftover(module: nn.Module) -> bool:
    bound = vars(module).get("forward")
    return inspect.ismethod(bound) and bound.__self__ is module and bound.__func__ is type(module).forward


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
