"""What each Triton kernel supports. Its module, and with it Triton, is imported when a layer first runs it."""

import functools
import importlib
from collections.abc import Callable

import torch

from thinbit.formats.elements import E4M3, FP8_ELEMENTS, INT8, Element
from thinbit.formats.schemes import Scheme
from thinbit.kernels import probes
from thinbit.kernels.gemm.kernel import Kernel, Problem, Run
from thinbit.measure import cards

MAX_INT8_FEATURES = (2**31 - 1) // (127 * 127)


def _lazy(module: str, function: str = "bind") -> Callable[[Problem], Run]:
    return lambda problem: getattr(importlib.import_module(f"{__package__}.{module}"), function)(problem)


def _refusal(problem: Problem) -> str | None:
    if missing := probes.why_no_triton(problem.device):
        return missing
    if problem.dtype == torch.float64:
        return "does not compute in float64"
    needed = (8, 9) if problem.scheme.weights.element in FP8_ELEMENTS else (8, 0)
    if cards.capability(problem.device) < needed:
        return f"needs compute capability {needed[0]}.{needed[1]}"
    return None


def _dynamic_refusal(problem: Problem) -> str | None:
    if problem.scheme.weights.element == INT8 and problem.shape[1] > MAX_INT8_FEATURES:
        return f"int32 accumulators could overflow past {MAX_INT8_FEATURES} in_features"
    return _refusal(problem)


def _scaled_mm_lacks(scheme: Scheme) -> str | None:
    if scheme.weights.cover != scheme.activations.cover:
        return "needs both sides scaled by row, or both by tensor"
    return "cannot promote its accumulators every 32 values of K" if scheme.accumulation == "acc32" else None


def _scaled_mm_above(problem: Problem) -> int:
    """With many rows, the vendor's GEMM goes before the portable one. An H100's own goes before both."""
    return 0 if cards.capability(problem.device) == cards.HOPPER or _scaled_mm_lacks(problem.scheme) else 256


def _scaled_mm_refusal(problem: Problem) -> str | None:
    scheme = problem.scheme
    if problem.dtype != torch.bfloat16:
        return "needs bfloat16"
    if problem.shape[0] % 16 or problem.shape[1] % 16:
        return "in_features and out_features must be multiples of 16"
    if refusal := _scaled_mm_lacks(scheme) or _refusal(problem):
        return refusal
    by_row, fast = scheme.weights.cover == "row", scheme.accumulation == "fast"
    return probes.why_no_scaled_mm(problem.device, by_row=by_row, fast=fast)


def _weight_only(scheme: Scheme) -> bool:
    return scheme.weights.is_rowwise(INT8, *FP8_ELEMENTS) and not scheme.dynamic


def _both(scheme: Scheme, *elements: Element) -> bool:
    return scheme.weights.is_rowwise(*elements) and scheme.activations.is_rowwise(*elements)


_kernel = functools.partial(Kernel, device="cuda", refusal=_refusal)

_for_float32 = functools.partial(_kernel, serves=_weight_only, beaten_by=("hopper_weight_only", "portable_weight_only"))
"""They take 16 bits too, as a float32 layer needs under autocast."""

GEMV = _for_float32(name="triton_gemv", bind=_lazy("gemv"), default_rows=1, timed_rows=8)
FEW_ROWS = _for_float32(name="triton_few_rows", bind=_lazy("few_rows"), default_rows=64, timed_rows=256)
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
