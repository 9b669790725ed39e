"""The tables inside an `nn.Module`, and a tensor's version counter.

The dictionaries are the module's own: writing to one changes the module, without `__setattr__`'s checks.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as registry

Hooks = dict[int, Callable[..., Any]]


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def forward_pre_hooks(module: nn.Module) -> Hooks:
    return module._forward_pre_hooks


def forward_hooks(module: nn.Module) -> tuple[Hooks, Hooks]:
    """Those that run before the forward, and those that run after it."""
    return module._forward_pre_hooks, module._forward_hooks


def backward_hooks(module: nn.Module) -> tuple[Hooks, Hooks]:
    return module._backward_pre_hooks, module._backward_hooks


def has_global_forward_hooks() -> bool:
    return bool(registry._global_forward_pre_hooks or registry._global_forward_hooks)


def has_global_backward_hooks() -> bool:
    return bool(registry._global_backward_pre_hooks or registry._global_backward_hooks)


def version(tensor: Tensor) -> int:
    """Grows with each in-place write. Inference tensors have none, and raise."""
    return tensor._version
