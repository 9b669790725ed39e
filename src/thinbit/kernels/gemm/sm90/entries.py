"""What the H100 products support. Their launcher is imported when a layer first runs one."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from thinbit.formats.elements import E2M1, E2M3, E3M2, E4M3, E5M2, INT8, UINT4, Element
from thinbit.formats.schemes import BLOCK, FORMATS, ScaleType, Scheme, for_activations
from thinbit.kernels.gemm.kernel import CANONICAL, FP8, Kernel, Layout, Problem, is_plain
from thinbit.kernels.gemm.sm90.units import TILED
from thinbit.kernels.jit.tools import missing_tool
from thinbit.kernels.quantize.sources import Cast

DEQUANTIZED: dict[Element | None, tuple[ScaleType, ...]] = {
    INT8: ("float32",),
    UINT4: ("bfloat16", "float32"),
    E4M3: ("float32", "e8m0"),
    E5M2: ("float32", "e8m0"),
    E2M3: ("e8m0",),
    E3M2: ("e8m0",),
    E2M1: ("e8m0", "e4m3"),
}
"""The element types that the tiled layout holds and the kernels dequantize, each with its scale types."""
MAX_EXPERTS = 4000
"""Their counts must fit in the shared memory of the block that sorts rows."""


def _tiles(scheme: Scheme) -> bool:
    weights = scheme.weights
    return weights.format.scale in DEQUANTIZED.get(weights.format.element, ()) and not weights.sparse


def _weight_only(scheme: Scheme) -> bool:
    return _tiles(scheme) and not scheme.dynamic


def _fused_rows(scheme: Scheme) -> int | None:
    """With many rows, the formats that take the most instructions to decode are faster through `hopper_widen`."""
    weights = scheme.weights
    light = weights.group is None or weights.format.name in ("int4", "mxfp4")
    return None if light else 4096


def _eight_bit(scheme: Scheme) -> bool:
    weights, activations = scheme.weights, scheme.activations
    names = {weights.format.name, activations.format.name}
    groups = (None,) if weights.sparse else (None, BLOCK)
    return (names == {"int8"} or names <= set(FP8)) and weights.group == activations.group and weights.group in groups


def _int4_fp8(scheme: Scheme) -> bool:
    int4 = scheme.weights.format == FORMATS["int4"] and not scheme.weights.sparse
    return int4 and is_plain(scheme.activations, *FP8) and scheme.accumulation != "acc32"


def _rounded(scheme: Scheme) -> bool:
    return _tiles(scheme) and scheme.dynamic and not _eight_bit(scheme) and not _int4_fp8(scheme)


def _refusal(problem: Problem) -> str | None:
    scheme, inputs = problem.scheme, problem.shape[1]
    if missing := missing_tool():
        return missing
    if torch.cuda.get_device_capability(problem.device) != (9, 0):
        return "needs compute capability 9.0, as in an H100 or H200"
    if problem.dtype not in (torch.bfloat16, torch.float16):
        return "needs bfloat16 or float16"
    if not scheme.dynamic:
        return None
    # The copy engine needs every row of codes, and of 2:4 positions, to start on 16 bytes.
    multiple = 1 if _rounded(scheme) else 128 if scheme.weights.sparse else 16
    if inputs % multiple:
        return f"in_features must be a multiple of {multiple}"
    return Cast(for_activations(scheme.activations), inputs, problem.dtype).refusal(quantizing=True)


def _grouped_refusal(problem: Problem) -> str | None:
    activations = problem.scheme.activations
    if problem.scheme.dynamic and (activations.cover == "tensor" or activations.format.scale == "e4m3"):
        return "one scale would cover the activations of all experts"
    if problem.experts > MAX_EXPERTS:
        return f"takes at most {MAX_EXPERTS} experts"
    return _refusal(problem) or ("in_features must be a multiple of 16" if problem.shape[1] % 16 else None)


def _lazy(function: str, *last: int, module: str = "gemm.sm90.bind") -> Callable[..., Any]:
    return lambda *first: getattr(importlib.import_module(f"thinbit.kernels.{module}"), function)(*first, *last)


_kernel = partial(Kernel, device="cuda", refusal=_refusal)


def _with_runners_up(
    name: str, serves: Callable[[Scheme], bool], layout: Layout, limit: Callable[[Scheme], int | None] | None = None
) -> Iterator[Kernel]:
    """`NAME_2` and `NAME_3` take the second and third likeliest tilings, so that autoquant can measure those too."""
    for rank in range(3):
        kernel = partial(_kernel, serves=serves, layout=layout, bind=_lazy("bind", rank), source=_lazy("source", rank))
        yield kernel(name=f"{name}_{rank + 1}", default_rows=0) if rank else kernel(name=name, default_rows_of=limit)


KERNELS = (
    *_with_runners_up("hopper_weight_only", _weight_only, TILED, _fused_rows),
    *_with_runners_up("hopper_8bit", _eight_bit, CANONICAL),
    *_with_runners_up("hopper_int4_fp8", _int4_fp8, TILED),
    _kernel(name="hopper_rounded", serves=_rounded, layout=TILED, bind=_lazy("bind_rounded")),
    _kernel(name="hopper_widen", serves=_weight_only, layout=TILED, bind=_lazy("bind_widened")),
)
GROUPED = _kernel(
    name="hopper_grouped",
    serves=_tiles,
    refusal=_grouped_refusal,
    layout=TILED,
    bind=_lazy("bind", module="gemm.sm90.grouped.run"),
    bind_grouped=_lazy("bind", module="gemm.sm90.grouped.run"),
)
