"""The tables and private methods of an `nn.Module`, and a tensor's version counter.

The dictionaries are the module's own: writing to one changes the module, without `__setattr__`'s checks.
"""

import copy
from collections.abc import Callable, Collection
from typing import Any, Self, TypeVar

from torch import Tensor, nn
from torch.nn.modules import module as registry

Hooks = dict[int, Callable[..., Any]]
TensorMap = Callable[[Tensor], Tensor]
Module = TypeVar("Module", bound=nn.Module)
PLAIN_TENSORS = (nn.Parameter, Tensor)
PARAMETERS = "_parameters"
TABLES = (PARAMETERS, "_modules", "_buffers", "_non_persistent_buffers_set", "_forward_pre_hooks")
"""The containers among a module's attributes that converting it may change."""


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def with_cloned_parameters(module: Module) -> Module:
    """A copy that shares all else with the module, at a fraction of a deep copy's time."""
    other = object.__new__(type(module))
    clones = {name: p if p is None else nn.Parameter(p.clone(), False) for name, p in module._parameters.items()}
    vars(other).update(vars(module), _parameters=clones)
    return other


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


def shallow_copy(module: nn.Module) -> nn.Module:
    """A copy that shares the module's parameters and children, and in which they can be replaced."""
    other = copy.copy(module)
    other._parameters = dict(module._parameters)
    other._modules = dict(module._modules)
    return other


def submodules(model: nn.Module) -> list[nn.Module]:
    """All modules below the model, at a fraction of the time of `modules()`. Shared ones are repeated."""
    found = [model]
    for module in found:
        found += [child for child in module._modules.values() if child is not None]
    return found[1:]


def add_fingerprint(module: nn.Module, marks: list[object], *, versions: bool = True) -> None:
    """Appends values that change with the module's forward hooks, and with its own tensors' memory and versions."""
    marks += (len(module._forward_hooks), len(module._forward_pre_hooks))
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is None:
            continue
        if type(tensor) in PLAIN_TENSORS:
            version = versions and not tensor.is_inference() and tensor._version
            marks += (tensor.data_ptr(), version, tensor.shape, tensor.stride())
        else:  # a subclass may have no storage
            marks.append(id(tensor))


class CustomState(nn.Module):
    """A module with `state_dict` entries that are not its parameters and buffers."""

    def write_state(self, state: dict[str, Any], prefix: str) -> None:
        """Edits the entries that torch has written for this module."""
        raise NotImplementedError

    def read_state(self, state: dict[str, Any], prefix: str, missing: list[str], errors: list[str]) -> Collection[str]:
        """Returns the keys that it has taken care of. torch loads the rest."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self.write_state(destination, prefix)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        metadata, strict, missing, unexpected, errors = arguments
        taken = self.read_state(state_dict, prefix, missing, errors)
        rest = {key: value for key, value in state_dict.items() if key not in taken}
        absent: list[str] = []
        super()._load_from_state_dict(rest, prefix, metadata, strict, absent, unexpected, errors)
        missing.extend(key for key in absent if key not in taken)


class CustomMove(nn.Module):
    """A module that takes part in `.to()`, `.cuda()`, `.half()` and the like."""

    def move(self, convert: TensorMap, proceed: Callable[[TensorMap], object]) -> None:
        """`convert` is what was asked for. `proceed` has torch apply a function to the module's tensors."""
        raise NotImplementedError

    def _apply(self, fn: TensorMap, recurse: bool = True) -> Self:
        apply = super()._apply
        self.move(fn, lambda convert: apply(convert, recurse))
        return self


class NoticesMoves:
    """A mixin for modules. `before_move` runs before `.to()`, `.cuda()`, `.half()` and the like."""

    def before_move(self) -> None:
        raise NotImplementedError

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        self.before_move()
        return super()._apply(*arguments, **options)  # type: ignore[misc]
