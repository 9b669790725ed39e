"""Changing a module's class in place, which keeps its parameters and hooks, and telling whether one is still stock."""

import enum
import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from thinbit.compat import modules
from thinbit.errors import ThinbitError

Forward = Callable[[Any], Callable[..., Any]]
"""Makes the new forward for a class. It must check `is_converted`: a wrapper may still call it after `unpatch`."""


class Owner(enum.Enum):
    """Who patched a module. Each value is the call that did it."""

    TRAINING = "thinbit.train.convert"
    DIFFUSION = "thinbit.diffusion.optimize"


OWNER = "_thinbit_owner"
ORIGINAL = "_thinbit_original"


@dataclass(frozen=True)
class Original:
    """What a module was before it was quantized or fused. It keeps this under `ORIGINAL`, for `dequantize`."""

    kind: type[nn.Module]
    parameters: tuple[str, ...]
    """Their names, in order."""


def remember(module: nn.Module) -> None:
    vars(module).setdefault(ORIGINAL, Original(stock_class(module), tuple(modules.own_parameters(module))))


def set_class(module: nn.Module, kind: type[nn.Module], owner: Owner | None = None) -> None:
    """The only place where a class is swapped. Only its owner may replace a patch."""
    current = owner_of(module)
    if current and current is not owner and kind is not type(module):
        raise ThinbitError(f"{type(module).__name__} is already patched by {current.value}.")
    if not has_instance_forward(module):
        vars(module).pop("forward", None)  # the old class's, left by accelerate, would hide the new one
    module.__class__ = kind


def extend(module: nn.Module, mixin: Any, prefix: str) -> None:
    """For good: the module becomes a subclass of `mixin` and of its own class, whose name gets the prefix."""
    kind: Any = type(module)
    set_class(module, _extended(kind, mixin, prefix))


def patch(module: nn.Module, owner: Owner, forward: Forward, mixin: type | None = None) -> None:
    """Until `unpatch`: gives the module another forward. `mixin` overrides other methods.

    transformers, FSDP and peft know modules by their class and its name, so the module gets a subclass of that name.
    """
    kind: Any = stock_class(module)
    set_class(module, _subclass(kind, forward, mixin, owner), owner)


def unpatch(module: nn.Module, owner: Owner) -> None:
    """Leaves another owner's patch in place."""
    if owner_of(module) is owner:
        set_class(module, stock_class(module), owner)


def owner_of(module: nn.Module) -> Owner | None:
    owner: Owner | None = getattr(type(module), OWNER, None)
    return owner


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn(message: str) -> None:
    """Under torch.compile it speaks while tracing."""
    warnings.warn(f"thinbit: {message}", stacklevel=1)


@functools.cache
def _subclass(base: Any, make_forward: Forward, mixin: Any, owner: Owner) -> type[nn.Module]:
    forward: Any = make_forward(base)
    if inspect.getfullargspec(forward).varargs:  # Trainer reads the arguments' names from it
        forward.__signature__ = inspect.signature(base.forward)
    members = {
        "forward": forward,
        "__module__": base.__module__,
        "__reduce_ex__": lambda self, _: (new_patched, (base, make_forward, mixin, owner), self.__getstate__()),
        STOCK_CLASS: base,
        OWNER: owner,
    }
    return type(base.__name__, (mixin, base) if mixin else (base,), members)


def new_patched(base: Any, forward: Forward, mixin: Any, owner: Owner) -> nn.Module:
    return object.__new__(_subclass(base, forward, mixin, owner))


@functools.cache
def _extended(base: Any, mixin: Any, prefix: str) -> type[nn.Module]:
    members = {
        "__module__": mixin.__module__,
        "__reduce_ex__": lambda self, _: (new_extended, (base, mixin, prefix), self.__getstate__()),
    }
    return type(prefix + base.__name__, (mixin, base), members)


def new_extended(base: Any, mixin: Any, prefix: str) -> nn.Module:
    return object.__new__(_extended(base, mixin, prefix))


STOCK_CLASS = "_thinbit_stock_class"
"""On the classes that `patch` gives to modules: the class that they had before."""


def stock_class(module: nn.Module) -> type[nn.Module]:
    kind: type[nn.Module] = getattr(type(module), STOCK_CLASS, type(module))
    return kind


def is_converted(module: nn.Module) -> bool:
    return hasattr(type(module), STOCK_CLASS)


class Alteration(enum.StrEnum):
    """Each value completes a sentence about the module."""

    FORWARD = "has its forward replaced"
    HOOK = "has a hook"
    GLOBAL_HOOK = "is watched by a global module hook"


def alteration(module: nn.Module, *, backward: bool = True) -> Alteration | None:
    """What would be missed by code that computes the module's result without calling it. Its own changes come first.

    `backward` counts hooks on its gradients too.
    """
    if has_replaced_forward(module):
        return Alteration.FORWARD
    for hooks in (*modules.forward_hooks(module), *(modules.backward_hooks(module) if backward else ())):
        for hook in hooks.values():
            # transformers leaves hooks behind once it was asked for hidden states. They change nothing.
            if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
                return Alteration.HOOK
    if modules.has_global_forward_hooks() or (backward and modules.has_global_backward_hooks()):
        return Alteration.GLOBAL_HOOK
    return None


def has_replaced_forward(module: nn.Module) -> bool:
    """On the module itself, or on its class."""
    kind = stock_class(module)
    home = getattr(kind.forward, "__module__", None)
    if home not in (kind.__module__, nn.Module.__module__) and home not in [base.__module__ for base in kind.__mro__]:
        return True
    return has_instance_forward(module)


def has_instance_forward(module: nn.Module) -> bool:
    """When accelerate removes its hooks, it leaves the class's own forward on the instance. That does not count."""
    if "forward" not in module.__dict__:
        return False
    bound = module.__dict__["forward"]
    is_own = getattr(bound, "__self__", None) is module and getattr(bound, "__func__", None) is type(module).forward
    return not is_own
