"""A block's forward under Dynamo, for more kinds of call than one function may have, without changing that limit.

Dynamo keeps compiled variants, their count and which sizes vary for each code object. So these have their own.
"""

import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from thinbit.compat import inductor

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
MOST_FUNCTIONS = 4
MISSED = object()
_NUMBERS = itertools.count()


def _forward(block: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], is_full: bool) -> Any:
    if not torch.compiler.is_compiling() and is_full:
        return MISSED
    return block.forward(*args, **kwargs)


class Variants:
    def __init__(self, name: str, backend: Backend, dynamic: bool | None, *, whole: bool) -> None:
        """Unless it is `whole`, the forward may have graph breaks."""
        self.name, self.backend, self.dynamic, self.whole = name, backend, dynamic, whole
        self.count = 0
        self._full: list[Callable[..., Any]] = []
        self._open: Callable[..., Any] | None = None

    def __call__(self, block: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """MISSED if no variant takes the call, and no more may be compiled."""
        for function in self._full:
            if (output := function(block, args, kwargs, is_full=True)) is not MISSED:
                return output
        if self._open is None and len(self._full) < MOST_FUNCTIONS:
            self._open = self._new_function()
        return self._open(block, args, kwargs, is_full=False) if self._open else MISSED

    def _new_function(self) -> Callable[..., Any]:
        code = _forward.__code__.replace(co_name=f"{self.name}_{next(_NUMBERS)}")
        source, first = types.FunctionType(code, _forward.__globals__), self.count

        def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            compiled = self.backend(graph, inputs)
            self.count += 1
            if self.whole and self.count - first == inductor.recompile_limit():
                self._full.append(inductor.without_compiling(source))
                self._open = None
            return compiled

        return torch.compile(source, backend=backend, fullgraph=self.whole, dynamic=self.dynamic)
