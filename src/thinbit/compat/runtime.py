"""Private parts of torch's runtime: the compiler's state, CPU features, and what happens inside a module."""

import copy
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn


def cpu_has_avx512_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


def dynamo_is_imported() -> bool:
    return "torch._dynamo" in sys.modules


def highest_recompile_limit() -> AbstractContextManager[None]:
    """Lets one function be compiled as often as dynamo allows for a whole process."""
    config = torch._dynamo.config
    context: AbstractContextManager[None] = config.patch(recompile_limit=config.accumulated_recompile_limit)
    return context


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def uncompile(module: nn.Module) -> None:
    """Undoes `module.compile()`."""
    module._compiled_call_impl = None


def shallow_copy(module: nn.Module) -> nn.Module:
    """A copy that shares the module's parameters and children, and in which they can be replaced."""
    other = copy.copy(module)
    other._parameters = dict(module._parameters)
    other._modules = dict(module._modules)
    return other


def experts_implementation(experts: Any) -> str:
    """What transformers runs a layer of float experts with."""
    return getattr(experts.config, "_experts_implementation", None) or "eager"


def submodules(model: nn.Module) -> list[nn.Module]:
    """All modules below the model, at a fraction of the time of `modules()`. Shared ones are repeated."""
    found = [model]
    for module in found:
        found += [child for child in module._modules.values() if child is not None]
    return found[1:]


def add_fingerprint(module: nn.Module, marks: list[object]) -> None:
    """Appends values that change with the module's forward hooks, and with its own tensors' addresses and versions."""
    marks += (len(module._forward_hooks), len(module._forward_pre_hooks))
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is None:
            continue
        if type(tensor) in (nn.Parameter, Tensor):
            marks += (tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version)
        else:  # a subclass may have no storage
            marks.append(id(tensor))


class NoticesMoves:
    """A mixin for modules. `before_move` runs before `.to()`, `.cuda()`, `.half()` and the like."""

    def before_move(self) -> None:
        raise NotImplementedError

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        self.before_move()
        return super()._apply(*arguments, **options)  # type: ignore[misc]
