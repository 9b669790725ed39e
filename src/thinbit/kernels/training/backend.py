"""Where the training kernels run, and the modules that hold them. Triton is imported on first use."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from thinbit.kernels.gemm.triton.entries import missing_tool


@functools.cache
def why_emulated(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "needs an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 9):
        return "needs compute capability 8.9"
    return missing_tool()


def accelerated(tensor: Tensor) -> bool:
    return why_emulated(tensor.device) is None


def kernels(module: str, like: Tensor) -> Any:
    """`casts`, `rows` or `attention`, or `plain`, which has the functions of them all."""
    return _module(module if accelerated(like) else "plain")


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")
