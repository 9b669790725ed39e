"""Where the training kernels run.

An operation's package has them in Triton, in `training`. Its `training_reference` has the same functions in plain
torch, which define the results and run everywhere else.
"""

import functools
import importlib
from typing import Any, Literal

import torch

from thinbit.kernels.probes import why_no_scaled_mm, why_no_triton
from thinbit.measure import cards


@functools.cache
def why_emulated(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "needs an NVIDIA GPU"
    if cards.capability(device) < (8, 9):
        return "needs compute capability 8.9"
    return why_no_triton(device) or why_no_scaled_mm(device, by_row=False, fast=True)


@functools.cache
def why_scaled_afterwards(device: torch.device) -> str | None:
    """Why row scales are applied in a pass of their own, after the GEMM."""
    return why_no_scaled_mm(device, by_row=True, fast=True) or why_no_scaled_mm(device, by_row=True, fast=False)


@torch.compiler.assume_constant_result
def has_fp8(device: torch.device) -> bool:
    return not why_emulated(device)


@torch.compiler.assume_constant_result
def is_hopper(device: torch.device) -> bool:
    return _capability(device) == (9, 0)


@functools.cache
def _capability(device: torch.device) -> tuple[int, int] | None:
    return None if why_emulated(device) else cards.capability(device)


@functools.cache
def kernels(operation: Literal["quantize", "elementwise", "attention", "gemm.lora"], device: torch.device) -> Any:
    module = "training_reference" if why_emulated(device) else "training"
    return importlib.import_module(f"{__package__}.{operation}.{module}")
