"""Giving a module another forward, and taking it back, without touching its parameters, hooks or name.

transformers, FSDP and peft know modules by their class and its name, so the module gets a subclass of that name.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from thinbit.nn.stock import STOCK_CLASS, stock_class

Forward = Callable[[Any], Callable[..., Any]]
"""Makes the new forward for a class. It must check `is_converted`: a wrapper may still call it after `revert`."""


def adapt(module: nn.Module, forward: Forward, mixin: type | None = None) -> None:
    """`mixin` overrides other methods."""
    kind: Any = type(module)
    module.__class__ = _subclass(kind, forward, mixin)


def revert(module: nn.Module) -> None:
    module.__class__ = stock_class(module)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn(message: str) -> None:
    """Under torch.compile it speaks while tracing."""
    warnings.warn(f"thinbit: {message}", stacklevel=1)


@functools.cache
def _subclass(base: Any, make_forward: Forward, mixin: Any) -> type[nn.Module]:
    forward: Any = make_forward(base)
    if inspect.getfullargspec(forward).varargs:  # Trainer reads the arguments' names from it
        forward.__signature__ = inspect.signature(base.forward)
    members = {
        "forward": forward,
        "__module__": base.__module__,
        "__reduce_ex__": lambda self, _: (_new, (base, make_forward, mixin), self.__getstate__()),
        STOCK_CLASS: base,
    }
    return type(base.__name__, (mixin, base) if mixin else (base,), members)


def _new(base: Any, forward: Forward, mixin: Any = None) -> nn.Module:
    return object.__new__(_subclass(base, forward, mixin))
