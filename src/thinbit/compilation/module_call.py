"""What takes the place of a module's call, as `module.compile()` does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from thinbit.compat.compiler import call_uncompiled, called_module, is_forced_eager
from thinbit.compat.tensors import is_tracing


class ModuleCall(ABC):
    """It steps aside for whatever traces the module, and for the module's copies and replicas."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_tracing() or is_forced_eager():
            return call_uncompiled(self.module, args, kwargs)
        if (called := called_module(self.module)) is not self.module:
            return call_uncompiled(called, args, kwargs)
        return self.run(args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A module with its own `__getstate__` does not leave this behind, so its copy gets None."""
        return type(None), ()

    @abstractmethod
    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def forget_calls(self) -> None:
        """Drops what it has learnt of the module and its calls, and any reference to a weight."""
