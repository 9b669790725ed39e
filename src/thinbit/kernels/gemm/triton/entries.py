"""What each Triton kernel supports. Its module, and with it Triton, is imported when a layer first runs it."""

import functools
import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable

import torch

from thinbit.compat import aten
from thinbit.errors import first_line
from thinbit.formats.elements import E4M3, FP8_ELEMENTS, INT8, Element
from thinbit.formats.schemes import Scheme, parse
from thinbit.kernels.gemm.kernel import Kernel, Problem, Run
from thinbit.measure import cards

MAX_INT8_FEATURES = (2**31 - 1) // (127 * 127)


def _lazy(module: str, function: str = "bind") -> Callable[[Problem], Run]:
    return lambda problem: getattr(importlib.import_module(f"{__package__}.{module}"), function)(problem)


@functools.cache
def missing_tool() -> str | None:
    if torch.version.hip or importlib.util.find_spec("triton") is None:
        return "needs an NVIDIA GPU and Triton"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler to build its launcher"
    return None


def _refusal(problem: Problem) -> str | None:
    if missing := missing_tool():
        return missing
    if problem.dtype == torch.float64:
        return "does not compute in float64"
    needed = (8, 9) if problem.scheme.weights.element in FP8_ELEMENTS else (8, 0)
    if cards.capability(problem.device) < needed:
        return f"needs compute capability {needed[0]}.{needed[1]}"
    return None if cards.capability(problem.device) <= cards.HOPPER else _try_triton(problem.device)


@functools.cache
def _try_triton(device: torch.device) -> str | None:
    """For a card that may be newer than Triton's assembler."""
    try:
        from thinbit.kernels.gemm.triton.activations import quantizer

        with torch.cuda.device(device):
            quantizer(parse("int8").weights, 128)(torch.zeros((1, 128), device=device))
    except Exception as error:  # Triton's errors have no common base
        return f"Triton cannot compile for this card ({first_line(error)})"
    return None


def _dynamic_refusal(problem: Problem) -> str | None:
    if problem.scheme.weights.element == INT8 and problem.shape[1] > MAX_INT8_FEATURES:
        return f"int32 accumulators could overflow past {MAX_INT8_FEATURES} in_features"
    return _refusal(problem)


def _scaled_mm_limits(problem: Problem) -> str | None:
    scheme = problem.scheme
    if problem.dtype != torch.bfloat16:
        return "needs bfloat16"
    if problem.shape[0] % 16 or problem.shape[1] % 16:
        return "in_features and out_features must be multiples of 16"
    if scheme.weights.cover != scheme.activations.cover:
        return "needs both sides scaled by row, or both by tensor"
    if scheme.accumulation == "acc32":
        return "cannot promote its accumulators every 32 values of K"
    return _refusal(problem)


def _scaled_mm_above(problem: Problem) -> int:
    """With many rows, the vendor's GEMM goes before the portable one. An H100's own goes before both."""
    return 0 if cards.capability(problem.device) == cards.HOPPER or _scaled_mm_limits(problem) else 256


def _scaled_mm_refusal(problem: Problem) -> str | None:
    scheme, limit = problem.scheme, _scaled_mm_limits(problem)
    if limit or cards.capability(problem.device) == cards.HOPPER:
        return limit
    return _try_scaled_mm(problem.device, by_row=scheme.weights.cover == "row", fast=scheme.accumulation == "fast")


@functools.cache
def _try_scaled_mm(device: torch.device, *, by_row: bool, fast: bool) -> str | None:
    """Which of its forms a card has depends on PyTorch's version and build, and only a call tells."""
    codes = torch.zeros((64, 64), dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
    scales = torch.ones((64 if by_row else 1, 1), dtype=torch.float32, device=device)
    try:
        aten.scaled_mm(codes, codes.t(), scales, scales.view(1, -1), out_dtype=torch.bfloat16, use_fast_accum=fast)
    except (RuntimeError, ValueError) as error:
        return f"PyTorch refuses it on this card ({first_line(error)})"
    return None


def _weight_only(scheme: Scheme) -> bool:
    return scheme.weights.is_rowwise(INT8, *FP8_ELEMENTS) and not scheme.dynamic


def _both(scheme: Scheme, *elements: Element) -> bool:
    return scheme.weights.is_rowwise(*elements) and scheme.activations.is_rowwise(*elements)


_kernel = functools.partial(Kernel, device="cuda", refusal=_refusal)

GEMV = _kernel(name="triton_gemv", serves=_weight_only, bind=_lazy("gemv"), default_rows=1, timed_rows=8)
FEW_ROWS = _kernel(name="triton_few_rows", serves=_weight_only, bind=_lazy("few_rows"), default_rows=64, timed_rows=256)
DYNAMIC = _kernel(
    name="triton_dynamic",
    serves=lambda scheme: _both(scheme, INT8) or _both(scheme, *FP8_ELEMENTS),
    refusal=_dynamic_refusal,
    bind=_lazy("dynamic"),
)
SCALED_MM = _kernel(
    name="scaled_mm",
    serves=lambda scheme: _both(scheme, E4M3),
    refusal=_scaled_mm_refusal,
    default_above_of=_scaled_mm_above,
    bind=_lazy("dynamic", "bind_scaled_mm"),
)
