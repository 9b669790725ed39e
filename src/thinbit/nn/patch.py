"""Giving a module another forward, and taking it back, without touching its parameters, hooks or name.

transformers, FSDP and peft know modules by their class and its name, so the module gets a subclass of that name.
"""

import enum
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from thinbit.errors import ThinbitError
from thinbit.nn.stock import STOCK_CLASS, stock_class

Forward = Callable[[Any], Callable[..., Any]]
"""Makes the new forward for a class. It must check `is_converted`: a wrapper may still call it after `unpatch`."""


class Owner(enum.Enum):
    """Who patched a module. Each value is the call that did it."""

    TRAINING = "thinbit.train.convert"
    DIFFUSION = "thinbit.diffusion.optimize"


OWNER = "_thinbit_owner"


def patch(module: nn.Module, owner: Owner, forward: Forward, mixin: type | None = None) -> None:
    """`mixin` overrides other methods. A module has one patch at a time, and only its owner may replace it."""
    if owner_of(module) not in (None, owner):
        raise ThinbitError(f"{type(module).__name__} is already patched by {getattr(module, OWNER).value}.")
    kind: Any = stock_class(module)
    module.__class__ = _subclass(kind, forward, mixin, owner)


def unpatch(module: nn.Module, owner: Owner) -> None:
    """Leaves another owner's patch in place."""
    if owner_of(module) is owner:
        module.__class__ = stock_class(module)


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
