"""thinbit makes a PyTorch model as fast as it can be on this hardware, inside an accuracy budget."""

import importlib
from typing import TYPE_CHECKING

from thinbit import hooking
from thinbit.errors import ThinbitError

if TYPE_CHECKING:
    from thinbit import diffusion as diffusion
    from thinbit import train as train
    from thinbit.io.checkpoint import load, save
    from thinbit.io.quantizer import ThinbitConfig
    from thinbit.kernels.casts.dispatch import encode
    from thinbit.llm.generator import Generator
    from thinbit.nn.fuse import fuse
    from thinbit.nn.plan import Plan
    from thinbit.rounding.api import quantize
    from thinbit.tune.autoquant import autoquant

__all__ = [
    "Generator",
    "Plan",
    "ThinbitConfig",
    "ThinbitError",
    "autoquant",
    "encode",
    "fuse",
    "load",
    "quantize",
    "save",
]
__version__ = "0.1.0"

# Imported on first use, so that the command line answers --help and Ctrl-C without waiting for torch.
_HOMES = {
    "Generator": "llm.generator",
    "Plan": "nn.plan",
    "ThinbitConfig": "io.quantizer",
    "autoquant": "tune.autoquant",
    "encode": "kernels.casts.dispatch",
    "fuse": "nn.fuse",
    "load": "io.checkpoint",
    "quantize": "rounding.api",
    "save": "io.checkpoint",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("diffusion", "train"):
            return importlib.import_module(f"thinbit.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'thinbit' has no attribute '{name}'")
        return getattr(importlib.import_module(f"thinbit.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "diffusion", "train", "__version__"]


hooking.install()
