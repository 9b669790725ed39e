"""Old names, which models stored with `torch.save` by earlier versions still ask for.

A pickle names each class and function by its module. To move or rename one, add its old name to `MOVED`.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from thinbit.compat.imports import on_import

MOVED: dict[str, dict[str, str]] = {
    "thinbit.kernels.casts": {},
    "thinbit.kernels.casts.dispatch": {"_Dispatching": "thinbit.kernels.quantize.dispatch._Dispatching"},
    "thinbit.nn.classes": {"_new": "thinbit.pickles.new_patched"},
    "thinbit.nn.experts": {"_new": "thinbit.pickles.new_experts"},
    "thinbit.nn.slices": {"SharedProduct": "thinbit.nn.slices.SharedGemm"},
    "thinbit.train.classes": {"_new": "thinbit.pickles.new_patched"},
}
"""For each old module, the new home of each name that left it. A package that is gone needs an empty entry."""


def install() -> None:
    """Nothing is imported until a pickle asks for an old name."""
    for name in MOVED:
        on_import(name, _add_old_names, create=True)


def new_patched(base: type, forward: Callable[..., Any], mixin: type | None = None) -> Any:
    """A patched module from before patches had owners. The package of its forward tells who made it."""
    from thinbit.nn import patch

    owner = patch.Owner.DIFFUSION if forward.__module__.startswith("thinbit.diffusion.") else patch.Owner.TRAINING
    return patch.new_patched(base, forward, mixin, owner)


def new_experts(base: type) -> Any:
    from thinbit.nn import experts, patch

    return patch.new_extended(base, experts.QuantExperts, experts.CLASS_PREFIX)


def _add_old_names(module: ModuleType) -> None:
    homes = MOVED[module.__name__]

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module '{module.__name__}' has no attribute '{name}'")
        home, _, new_name = homes[name].rpartition(".")
        return getattr(importlib.import_module(home), new_name)

    vars(module)["__getattr__"] = find
