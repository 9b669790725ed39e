"""thinbit makes a PyTorch model as fast as it can be on this hardware, inside an accuracy budget."""

import importlib
from typing import TYPE_CHECKING

from thinbit import pickles
from thinbit.compat import imports
from thinbit.errors import ThinbitError
from thinbit.version import __version__ as __version__

if TYPE_CHECKING:
    from thinbit import diffusion as diffusion
    from thinbit import train as train
    from thinbit.autotune.autoquant import autoquant
    from thinbit.io.checkpoint.api import load, save
    from thinbit.io.quantizer import ThinbitConfig
    from thinbit.kernels.quantize.dispatch import encode
    from thinbit.llm.generator import Generator
    from thinbit.nn.fuse import fuse
    from thinbit.nn.plan import Plan
    from thinbit.quantization.api import quantize
    from thinbit.recipes.dequantize import dequantize
    from thinbit.recipes.optimize import optimize

__all__ = ["Generator", "Plan", "ThinbitConfig", "ThinbitError"]
__all__ += ["autoquant", "dequantize", "encode", "fuse", "load", "optimize", "quantize", "save"]

# Imported on first use, so that the command line answers --help and Ctrl-C without waiting for torch.
_HOMES = {
    "Generator": "llm.generator",
    "Plan": "nn.plan",
    "ThinbitConfig": "io.quantizer",
    "autoquant": "autotune.autoquant",
    "dequantize": "recipes.dequantize",
    "encode": "kernels.quantize.dispatch",
    "fuse": "nn.fuse",
    "load": "io.checkpoint.api",
    "optimize": "recipes.optimize",
    "quantize": "quantization.api",
    "save": "io.checkpoint.api",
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


pickles.install()
# transformers learns of thinbit's checkpoints as soon as it is imported.
imports.on_import("transformers.quantizers.auto", lambda _: importlib.import_module("thinbit.io.quantizer"))
imports.on_import(
    "transformers.modeling_utils",
    lambda module: importlib.import_module("thinbit.compat.transformers").patch_models(module),
)
imports.on_import("peft", lambda _: importlib.import_module("thinbit.nn.adapters").install())
# Inductor learns how to fuse quantized layers, for any torch.compile.
imports.on_import(imports.INDUCTOR_PASSES, lambda _: importlib.import_module("thinbit.compilation.rewrite").install())
