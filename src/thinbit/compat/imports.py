"""Running code when a module is imported, without importing it first. It adds one finder to `sys.meta_path`."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

IMPORTING_PID = os.getpid()
"""Of the process that imported thinbit. Any other is a fork of it."""
INDUCTOR_PASSES = "torch._inductor.fx_passes.post_grad"
Callback = Callable[[ModuleType], object]


def on_import(name: str, callback: Callback, *, create: bool = False) -> None:
    """Calls back now if the module is already imported. With `create`, an empty package stands in for a missing one."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _FINDER.watched[name] = callback, create
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    def __init__(self) -> None:
        self.watched: dict[str, tuple[Callback, bool]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.watched:
            return None
        callback, create = self.watched[name]
        # A finder left by an earlier import of this file would ask this one in turn.
        others = (each for each in sys.meta_path if type(each).__module__ != __name__ and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if create and (spec is None or spec.loader is None):
            spec = ModuleSpec(name, _Empty(), is_package=True)  # type: ignore[arg-type]
        if spec is not None and spec.loader is not None:
            spec.loader = _CallingBack(spec.loader, callback)  # type: ignore[assignment]
        return spec


class _Empty:
    def create_module(self, spec: ModuleSpec) -> None:
        """None asks for a plain module."""

    def exec_module(self, module: ModuleType) -> None:
        """It has no code."""


class _CallingBack:
    def __init__(self, loader: Any, callback: Callback) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._callback(module)


_FINDER = _Finder()
