"""Noticing that a model is no longer the one that its fused step was built from, or no longer one that it can run."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.compat.diffusers import CHUNK_SIZE, processor_settings
from thinbit.compat.modules import add_fingerprint, has_global_forward_hooks, own_children, submodules
from thinbit.diffusion.step import Step, device_of, dtype_of
from thinbit.nn.layers import QuantLinear
from thinbit.nn.patch import alteration, owner_of, stock_class
from thinbit.nn.slices import Slice

STOCK_PACKAGES = ("diffusers.models.", "torch.nn.modules.")
"""Of the classes that a stock model is made of."""
DEPTHS = ("num_layers", "num_single_layers")


def fingerprint(model: nn.Module) -> list[object]:
    """Changes with any module, hook or processor, and any tensor's address or version. It is taken at every step."""
    marks: list[object] = [has_global_forward_hooks(), stock_class(model).forward]
    for module in submodules(model):
        state, kind = vars(module), type(module)
        marks += (id(module), kind, kind.forward, module.training, state.get("forward"), state.get(CHUNK_SIZE))
        if processor := state.get("processor"):
            marks += (type(processor), processor_settings(processor), state.get("fused_projections"))
        if kind is QuantLinear:
            marks.append(module.header)
        add_fingerprint(module, marks)
    return marks


def drop_leftover_forwards(model: nn.Module) -> None:
    """diffusers and accelerate remove a hook by binding the class's forward to the module. A quantized layer would
    go on to call that."""
    for module in submodules(model):
        bound = vars(module).get("forward")
        if inspect.ismethod(bound) and bound.__self__ is module and bound.__func__ is type(module).forward:
            del vars(module)["forward"]


def obstacle(model: Any, step: type[Step]) -> str | None:
    """Why the step would not compute what the model's forward does. Hooks on the model itself run either way."""
    kind = stock_class(model)
    if getattr(kind.forward, "__module__", None) != kind.__module__:
        return "its class has its forward replaced"
    for name, module in list(model.named_modules())[1:]:
        if reason := _module_obstacle(module, step):
            return f"{name} {reason}"
    if rebuilt := _rebuilt_part(model):
        return f"{rebuilt} is not what the model's config builds"
    for name, parameter in model.named_parameters():
        if type(parameter) not in (nn.Parameter, Tensor):
            return f"{name} is a {type(parameter).__name__}"
        other_dtype = parameter.is_floating_point() and parameter.dtype != dtype_of(model)
        if other_dtype or parameter.device != device_of(model):
            return f"{name} has another device or dtype than the rest"
    return step.config_refusal(model)


def _module_obstacle(module: nn.Module, step: type[Step]) -> str | None:
    kind = type(module)
    if owner := owner_of(module):
        return f"was changed by {owner.value}"
    if kind.__module__.startswith("peft."):
        return "has a LoRA or another adapter"
    if kind is Slice:
        return "was joined by thinbit.fuse, which the fused step does not need"
    if kind is not QuantLinear and not kind.__module__.startswith(STOCK_PACKAGES):
        return f"is a {kind.__name__}"
    if isinstance(module, nn.Dropout) and module.training and module.p:
        return "is in training mode"
    if (processor := getattr(module, "processor", None)) is not None:
        if type(processor).__name__ != step.PROCESSOR or not type(processor).__module__.startswith(STOCK_PACKAGES):
            return f"has the processor {type(processor).__name__}"
        if any(processor_settings(processor)) or vars(module).get("fused_projections"):
            return "has an attention backend, parallelism or fused projections of diffusers"
    if vars(module).get(CHUNK_SIZE):
        return "has a chunked feed-forward"
    return alteration(module, backward=False)


def _rebuilt_part(model: Any) -> str | None:
    """The step has the blocks' arithmetic written out, and its kernels rely on their widths."""
    kind = stock_class(model)
    config = {name: 1 if name in DEPTHS else model.config[name] for name in inspect.signature(kind).parameters}
    with torch.device("meta"):
        stock = kind(**config)
    for name, expected in stock.named_children():
        child = own_children(model).get(name)
        if child is None:
            return name
        stacked = isinstance(expected, nn.ModuleList)
        wanted = _outline(next(expected.children()) if stacked else expected, widths=stacked)
        for prefix, part in child.named_children() if stacked else [("", child)]:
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
