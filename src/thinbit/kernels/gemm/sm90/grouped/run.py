"""The grouped GEMM of a stack of experts in the tiled layout, routing, and the sum over a token's experts."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.formats.elements import INT8
from thinbit.formats.schemes import Scheme, for_activations
from thinbit.kernels.gemm.kernel import GroupedRun, Problem
from thinbit.kernels.gemm.sm90.config import SM_SHARED_BYTES
from thinbit.kernels.gemm.sm90.grouped import eight_bit
from thinbit.kernels.gemm.sm90.grouped.sorting import BAND
from thinbit.kernels.gemm.sm90.grouped.sorting import sort_source as sort_source
from thinbit.kernels.gemm.sm90.grouped.sorting import sorted_rows as sorted_rows
from thinbit.kernels.gemm.sm90.layout import ROWS
from thinbit.kernels.gemm.sm90.mainloops import mainloop_for
from thinbit.kernels.jit.launch import aligned, load
from thinbit.kernels.jit.source import Source
from thinbit.kernels.quantize import run as quantizers

THREADS = 128
MAX_STAGES = 4


class Few(NamedTuple):
    """A tiling of few_rows.cu. `resident` blocks fit on an SM."""

    warpgroups: int
    resident: int


class Many(NamedTuple):
    """A tiling of many_rows.cu, which explains the fields. A group has at most `slots` rows."""

    slots: int
    warpgroups: int
    resident: int
    steps: int


MANY = (Many(16, 1, 4, 4), Many(32, 2, 2, 4), Many(64, 2, 2, 4), Many(96, 4, 1, 2), Many(128, 4, 1, 1))


def tiling_for(rows: int, experts: int, shape: tuple[int, int]) -> Few | Many:
    """As measured at the shapes of Qwen3-30B-A3B and Mixtral-8x7B. A group has room for 1.5 times the mean."""
    if rows > min(64, experts):
        return next((tiling for tiling in MANY if 1.5 * rows <= tiling.slots * experts), MANY[-1])
    one_wave = rows * shape[0] <= 64 * 2 * 132
    return Few(3, 2) if one_wave or shape[1] >= 4096 else Few(1, 5)


def bind(problem: Problem) -> GroupedRun:
    scheme, experts, (outputs, inputs) = problem.scheme, problem.experts, problem.shape
    n_tiles, activations = cdiv(outputs, ROWS), for_activations(scheme.activations)
    kernel = functools.cache(lambda tiling: load(gemm_source(scheme, problem.dtype, experts, tiling), problem.device))

    def run(x: Tensor, parts: Sequence[Tensor], ids: Tensor) -> Tensor:
        if eight_bit.takes(problem, len(ids)):
            return eight_bit.gemm(problem, x, parts, eight_bit.Rows.of(problem, ids))
        if scheme.dynamic:  # fake quantization
            x = quantizers.dequantize(quantizers.quantize(x, activations), x.dtype)
        rows = len(ids)
        tiling, y = tiling_for(rows, experts, problem.shape), x.new_empty((rows, outputs))
        tensors = {"tiles": aligned(parts[0]), "row_scales": parts[1], "x": aligned(x), "y": y}
        sizes = {"repeats": rows // len(x), "inputs": inputs, "outputs": outputs}
        if isinstance(tiling, Few):
            kernel(tiling)(rows * n_tiles, ids=ids, rows=rows, **tensors, **sizes)
        else:
            order, groups = sorted_rows(ids, experts, tiling.slots)
            blocks = len(groups) * cdiv(n_tiles, tiling.warpgroups)
            kernel(tiling)(blocks, order=order, groups=groups, **tensors, **sizes)
        return y

    return run


class Routing(NamedTuple):
    """What routing.cuh is compiled for."""

    experts: int
    top_k: int
    normalized: bool

    def constants(self) -> dict[str, Any]:
        return {name.upper(): value for name, value in self._asdict().items()}


def route(routing: Routing, router: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Each token's experts, flattened, and their weights. `router` is the struct in routing.cuh."""
    logits = router["logits"]
    ids = logits.new_empty(len(logits) * routing.top_k, dtype=torch.int64)
    weights = logits.new_empty((len(logits), routing.top_k), dtype=torch.float32)
    kernel = load(route_source(routing, logits.dtype), logits.device)
    kernel(cdiv(len(logits), THREADS // 32), router=router, ids=ids, weights=weights, tokens=len(logits))
    return ids, weights


def combine(
    y: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    ids: Tensor | None = None,
    shared: Sequence[Tensor | None] = (None, None),
) -> Tensor:
    """Each token's rows of y, summed with its routing weights, which are float32 or of y's type.

    The length of a row is a multiple of 8. `shared` is a shared expert's result and the logit of its weight.
    """
    out = y.new_empty((len(weights), y.shape[1]))
    source = combine_source(y.dtype, weights.dtype, weights.shape[1], bias=bias is not None)
    function, eights = load(source, y.device), out.numel() // 8
    tensors = {"y": aligned(y), "weights": weights.contiguous(), "bias": bias, "ids": ids, "out": out}
    tensors |= {"shared_y": shared[0], "shared_logit": shared[1]}
    function(cdiv(eights, THREADS), eights=eights, in_row=y.shape[1] // 8, **tensors)
    return out


def gemm_source(scheme: Scheme, dtype: torch.dtype, experts: int, tiling: Few | Many) -> Source:
    mainloop = mainloop_for(Scheme(scheme.weights), dtype)
    if tiling == Few(3, 2) and scheme.weights.format.element == INT8 and scheme.weights.group:
        tiling = Few(2, 2)  # three warpgroups would spill
    constants = {**mainloop.constants, "EXPERTS": experts}
    constants |= {name.upper(): value for name, value in tiling._asdict().items()}
    if isinstance(tiling, Few):
        return Source.of("gemm/sm90/grouped/few_rows.cu", constants, threads=128 * tiling.warpgroups)
    stage_bytes, index_bytes = tiling.slots * 256 + tiling.warpgroups * mainloop.tile_bytes, tiling.slots * 8
    stages = min(MAX_STAGES, (SM_SHARED_BYTES // tiling.resident - 1024 - index_bytes) // stage_bytes)
    return Source.of(
        "gemm/sm90/grouped/many_rows.cu",
        constants | {"STAGES": stages, "BAND": BAND},
        threads=128 * tiling.warpgroups,
        shared_bytes=max(stages * stage_bytes, tiling.slots * (128 * tiling.warpgroups + 16)) + index_bytes,
        generated=mainloop.instruction.function(tiling.slots),
    )


@functools.cache
def combine_source(dtype: torch.dtype, weights: torch.dtype, top_k: int, *, bias: bool = False) -> Source:
    constants = {"FLOAT16": dtype == torch.float16, "FLOAT32_WEIGHTS": weights == torch.float32, "TOP_K": top_k}
    return Source.of("gemm/sm90/grouped/combine.cu", constants | {"BIAS": bias}, threads=THREADS, beside_gemms=True)


@functools.cache
def route_source(routing: Routing, dtype: torch.dtype) -> Source:
    constants = routing.constants() | {"FLOAT16": dtype == torch.float16}
    return Source.of("gemm/sm90/grouped/route.cu", constants, threads=THREADS, beside_gemms=True)
