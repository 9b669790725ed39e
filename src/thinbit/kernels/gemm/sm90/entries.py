"""The H100 kernels' entries in the registry: what each supports."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from thinbit.formats.elements import E2M1, E2M3, E3M2, E4M3, E5M2, INT8, UINT4, Element
from thinbit.formats.schemes import ScaleType, Scheme, for_activations
from thinbit.kernels.gemm.kernel import CANONICAL, Kernel, Layout, Problem
from thinbit.kernels.gemm.sm90 import bind
from thinbit.kernels.gemm.sm90.grouped import run as grouped
from thinbit.kernels.gemm.sm90.layout import TILED, tile_of
from thinbit.kernels.gemm.sm90.mainloops import is_eight_bit
from thinbit.kernels.jit.launch import missing_tool
from thinbit.kernels.quantize.run import Conversion
from thinbit.measure import cards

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
FP8 = {E4M3, E5M2}
MAX_EXPERTS = 4000
"""Their counts must fit in the shared memory of the block that sorts rows."""


def is_tiled(scheme: Scheme) -> bool:
    weights = scheme.weights
    return weights.format.scale in DEQUANTIZED.get(weights.format.element, ()) and not weights.sparse


def is_weight_only(scheme: Scheme) -> bool:
    return is_tiled(scheme) and not scheme.dynamic


def _most_rows(scheme: Scheme) -> int | None:
    """With many rows, the formats that take the most instructions to dequantize are faster through `hopper_widen`."""
    tile = tile_of(scheme.weights)
    light = not tile.group or (tile.element.bits == 4 and tile.group >= 32)
    return None if light else 4096


def _int4_fp8(scheme: Scheme) -> bool:
    weights, activations = scheme.weights, scheme.activations
    int4 = weights.format.element == UINT4 and weights.format.scale == "bfloat16" and not weights.sparse
    return int4 and activations.format.element in FP8 and activations.group is None and scheme.accumulation != "acc32"


def _fake_quantized(scheme: Scheme) -> bool:
    return is_tiled(scheme) and scheme.dynamic and not is_eight_bit(scheme) and not _int4_fp8(scheme)


def _suits(problem: Problem) -> bool:
    return cards.capability(problem.device) == cards.HOPPER


def _refusal(problem: Problem) -> str | None:
    if missing := missing_tool():
        return missing
    if not _suits(problem):
        return "needs compute capability 9.0, as in an H100 or H200"
    return operands_refusal(problem, reads_codes=not _fake_quantized(problem.scheme))


def operands_refusal(problem: Problem, *, reads_codes: bool) -> str | None:
    """For the portable GEMM too. `reads_codes` is whether quantized activations reach the tensor cores as they are."""
    scheme, inputs = problem.scheme, problem.shape[1]
    if problem.dtype not in (torch.bfloat16, torch.float16):
        return "needs bfloat16 or float16"
    if not scheme.dynamic:
        return None
    # TMA and cp.async need every row of codes, and of 2:4 positions, to start on 16 bytes.
    multiple = 1 if not reads_codes else 128 if scheme.weights.sparse else 16
    if inputs % multiple:
        return f"in_features must be a multiple of {multiple}"
    return Conversion(for_activations(scheme.activations), inputs, problem.dtype).refusal(quantizing=True)


def experts_refusal(problem: Problem, refusal: Callable[[Problem], str | None]) -> str | None:
    """Of a grouped GEMM, given that of the same kernels for one weight."""
    activations = problem.scheme.activations
    if problem.scheme.dynamic and (activations.cover == "tensor" or activations.format.scale == "e4m3"):
        return "one scale would cover the activations of all experts"
    if problem.experts > MAX_EXPERTS:
        return f"takes at most {MAX_EXPERTS} experts"
    return refusal(problem) or ("in_features must be a multiple of 16" if problem.shape[1] % 16 else None)


_kernel = partial(Kernel, device="cuda", suits=_suits, refusal=_refusal)


def _with_runners_up(
    name: str, serves: Callable[[Scheme], bool], layout: Layout, limit: Callable[[Scheme], int | None] | None = None
) -> Iterator[Kernel]:
    """`NAME_2` and `NAME_3` take the second and third likeliest tilings, so that autoquant can measure those too."""
    for rank in range(3):
        yield _kernel(
            name=f"{name}_{rank + 1}" if rank else name,
            serves=serves,
            layout=layout,
            bind=partial(bind.bind, rank=rank),
            bind_fused=partial(bind.bind_fused, rank=rank),
            source=partial(bind.source, rank=rank),
            default_rows=0 if rank else None,
            default_rows_of=None if rank else limit,
        )


# Plans store these names.
KERNELS = (
    *_with_runners_up("hopper_weight_only", is_weight_only, TILED, _most_rows),
    *_with_runners_up("hopper_8bit", is_eight_bit, CANONICAL),
    *_with_runners_up("hopper_int4_fp8", _int4_fp8, TILED),
    _kernel(name="hopper_rounded", serves=_fake_quantized, layout=TILED, bind=bind.bind_fake_quantized),
    _kernel(name="hopper_widen", serves=is_weight_only, layout=TILED, bind=bind.bind_dequantized),
)
GROUPED = _kernel(
    name="hopper_grouped",
    serves=is_tiled,
    refusal=partial(experts_refusal, refusal=_refusal),
    layout=TILED,
    bind=bind.bind,
    bind_grouped=grouped.bind,
)
FLOAT = _kernel(name="hopper_float", serves=lambda scheme: scheme.is_float, bind=bind.bind, bind_fused=bind.bind_fused)
"""Only for decoding's epilogues. Otherwise a float layer is left to cuBLAS."""
