"""Whether Triton and PyTorch's FP8 GEMM run on a card. Where it may be newer than they are, a small call tells."""

import functools
import importlib.util
import os
import shutil

import torch

from thinbit.compat import aten
from thinbit.errors import first_line
from thinbit.formats.schemes import parse
from thinbit.measure import cards


def why_no_triton(device: torch.device) -> str | None:
    if missing := missing_tool():
        return missing
    return None if cards.capability(device) <= cards.HOPPER else _try_triton(device)


def why_no_scaled_mm(device: torch.device, *, by_row: bool, fast: bool) -> str | None:
    """For a card that has FP8. Which forms it takes depends on PyTorch's version and build."""
    if device.type != "cuda" or cards.capability(device) == cards.HOPPER:
        return None
    return _try_scaled_mm(device, by_row=by_row, fast=fast)


@functools.cache
def missing_tool() -> str | None:
    if torch.version.hip or importlib.util.find_spec("triton") is None:
        return "needs an NVIDIA GPU and Triton"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler to build its launcher"
    return None


@functools.cache
def _try_triton(device: torch.device) -> str | None:
    try:
        from thinbit.kernels.gemm.triton.activations import quantizer

        with torch.cuda.device(device):
            quantizer(parse("int8").weights, 128)(torch.zeros((1, 128), device=device))
    except Exception as error:  # Triton's errors have no common base
        return f"Triton cannot compile for this card ({first_line(error)})"
    return None


@functools.cache
def _try_scaled_mm(device: torch.device, *, by_row: bool, fast: bool) -> str | None:
    codes = torch.zeros((64, 64), dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
    scales = torch.ones((64 if by_row else 1, 1), dtype=torch.float32, device=device)
    try:
        aten.scaled_mm(codes, codes.t(), scales, scales.view(1, -1), out_dtype=torch.bfloat16, use_fast_accum=fast)
    except (RuntimeError, ValueError) as error:
        return f"PyTorch refuses scaled_mm by {'row' if by_row else 'tensor'} on this card ({first_line(error)})"
    return None
