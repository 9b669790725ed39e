"""Launches many_rows_8bit.cu: the grouped GEMM for 8-bit weights and activations."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.formats.elements import FP8_ELEMENTS, INT8
from thinbit.formats.schemes import BLOCK, Scheme, for_activations
from thinbit.kernels.elementwise.activation import Activation
from thinbit.kernels.gemm.kernel import Problem
from thinbit.kernels.gemm.sm90.config import SM_SHARED_BYTES
from thinbit.kernels.gemm.sm90.grouped.sorting import BAND, sorted_rows
from thinbit.kernels.gemm.sm90.layout import ROWS
from thinbit.kernels.gemm.sm90.mainloops import PTX_TYPES, layout_constants, promote_steps
from thinbit.kernels.gemm.sm90.wgmma import Instruction
from thinbit.kernels.jit.launch import aligned, load
from thinbit.kernels.jit.source import Source
from thinbit.kernels.quantize.run import Conversion, activation_quantizer

JOB_TILES = 4
FEW_ROWS = 64
WIDTH_STEP = 32
"""The instruction for a group covers a multiple of this many rows."""


class Tiling(NamedTuple):
    """A group has at most `slots` rows."""

    slots: int
    streams: bool
    """Most weights are read once, so they need not stay in L2."""


def tiling_for(problem: Problem, rows: int) -> Tiling:
    slots = 64 if problem.scheme.accumulation == "acc32" else 128  # it keeps more of the weight in registers
    return Tiling(slots, streams=4 * rows <= 3 * slots * problem.experts)


class Rows(NamedTuple):
    """The rows in groups by expert, for any number of GEMMs."""

    tiling: Tiling
    order: Tensor
    groups: Tensor

    @classmethod
    def of(cls, problem: Problem, ids: Tensor) -> Self:
        tiling = tiling_for(problem, len(ids))
        return cls(tiling, *sorted_rows(ids, problem.experts, tiling.slots))


@functools.cache
def serves(scheme: Scheme) -> bool:
    weights, activations = scheme.weights, scheme.activations
    elements = {weights.format.element, activations.format.element}
    scaled_alike = weights.group == activations.group and weights.format.scale == activations.format.scale == "float32"
    return (elements == {INT8} or elements <= {*FP8_ELEMENTS}) and scaled_alike and weights.group in (None, BLOCK)


def takes(problem: Problem, rows: int) -> bool:
    """For a problem that the grouped kernels accept. A few rows are faster without the sort."""
    return rows > FEW_ROWS and problem.shape[0] % 8 == 0 and serves(problem.scheme)


def can_gate(up: Problem, down: Problem, activation: Activation) -> bool:
    """Whether `gemm` can apply the activation, for which gate and up must be separate tiles, and both share `Rows`."""
    alike = (up.experts, up.scheme.accumulation) == (down.experts, down.scheme.accumulation)
    return alike and not activation.interleaved and up.shape[0] == 2 * down.shape[1] and down.shape[1] % ROWS == 0


def gemm(
    problem: Problem, x: Tensor, parts: Sequence[Tensor], rows: Rows, activation: Activation | None = None
) -> Tensor:
    """With an `activation`, the weight is gate and up, and the result is half as wide."""
    (outputs, inputs), count = problem.shape, len(rows.order)
    codes, scales = _quantizer(problem)(x)
    y = x.new_empty((count, outputs // 2 if activation else outputs))
    kernel = load(source(problem.scheme, problem.dtype, problem.experts, rows.tiling, activation), problem.device)
    kernel(
        min(len(rows.groups) * cdiv(outputs, JOB_TILES * ROWS), kernel.resident_clusters),
        tiles=aligned(parts[0]),
        row_scales=parts[1],
        x=codes,
        x_scales=scales,
        order=rows.order,
        groups=rows.groups,
        y=y,
        repeats=count // len(x),
        inputs=inputs,
        outputs=outputs,
        group_count=len(rows.groups),
        scale_stride=scales.stride(0),
    )
    return y


@functools.cache
def source(scheme: Scheme, dtype: torch.dtype, experts: int, tiling: Tiling, activation: Activation | None) -> Source:
    layout = layout_constants(scheme, dtype)
    # The size of `Shared` in the kernel.
    stage_bytes = tiling.slots * (128 + 8) + JOB_TILES * (layout["TILE_BYTES"] + 4 * ROWS) + 32
    stages = (SM_SHARED_BYTES - 1024) // stage_bytes
    constants = {name.upper(): value for name, value in tiling._asdict().items()}
    constants |= layout | (activation or Activation()).constants()
    constants |= {"EXPERTS": experts, "STAGES": stages, "BAND": BAND, "GATED": activation is not None}
    constants |= {"PROMOTE_STEPS": promote_steps(scheme), "BLOCK_SCALES": scheme.weights.cover == "block"}
    constants["WIDTH_STEP"] = WIDTH_STEP
    w_type, x_type = (PTX_TYPES[side.format.element] for side in (scheme.weights, scheme.activations))
    instruction = Instruction(w_type=w_type, x_type=x_type, w_in_registers=True)
    widths = range(WIDTH_STEP, tiling.slots + 1, WIDTH_STEP)
    return Source.of(
        "gemm/sm90/grouped/many_rows_8bit.cu",
        constants,
        threads=3 * 128,
        shared_bytes=stages * stage_bytes,
        generated="\n".join(map(instruction.function, widths)),
    )


@functools.cache
def _quantizer(problem: Problem) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    conversion = Conversion(for_activations(problem.scheme.activations), problem.shape[1], problem.dtype)
    return activation_quantizer(conversion, problem.device, interleaved=True)
