"""Launching the products of a stack of experts in the tiled layout, and the sum over a token's experts."""

import functools
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from thinbit.formats.schemes import Scheme, for_activations
from thinbit.kernels.gemm.kernel import Problem, Run
from thinbit.kernels.gemm.sm90.grouped import sources
from thinbit.kernels.gemm.sm90.grouped.sources import BAND, Few, Many
from thinbit.kernels.gemm.sm90.units import ROWS
from thinbit.kernels.jit.launch import Function, address, aligned, load
from thinbit.kernels.jit.source import Source
from thinbit.kernels.quantize import run as casts

FEW, MANY, SORT, COMBINE = map(struct.Struct, ("5Q4i", "6Q3i4x", "3Q3i4x", "3Q2I"))


def bind(problem: Problem) -> Run:
    (outputs, inputs), experts, rounded = problem.shape, problem.experts, _rounding(problem.scheme)
    strips = -(-outputs // ROWS)

    @functools.cache
    def product(cut: Few | Many) -> Function:
        source = sources.product(problem.scheme, problem.dtype, experts, cut)
        return load(source, problem.device, FEW if isinstance(cut, Few) else MANY)

    def run(x: Tensor, parts: Sequence[Tensor], ids: Tensor | None) -> Tensor:
        assert ids is not None
        rows, operands = len(ids), (aligned(parts[0]), parts[1], aligned(rounded(x)))
        cut, y = sources.cut_for(rows, experts, problem.shape), x.new_empty((rows, outputs))
        sizes = (rows // len(x), inputs, outputs)
        if isinstance(cut, Few):
            product(cut)(rows * strips, *map(address, (*operands, ids, y)), rows, *sizes)
        else:
            order, groups = _grouped_rows(ids, experts, cut.slots)
            product(cut)(len(groups) * -(-strips // cut.teams), *map(address, (*operands, order, groups, y)), *sizes)
        return y

    return run


def _grouped_rows(ids: Tensor, experts: int, slots: int) -> tuple[Tensor, Tensor]:
    """The rows by expert, and as many groups as any routing could need."""
    count = -(-min(len(ids), len(ids) // slots + experts + 1) // BAND) * BAND
    order, groups = (ids.new_empty(size, dtype=torch.int32) for size in ((len(ids),), (count, 4)))
    function = _loaded(ids.device, SORT, sources.sort_rows, experts)
    function(1, *map(address, (ids, order, groups)), len(ids), slots, count)
    return order, groups


def combine(y: Tensor, shares: Tensor) -> Tensor:
    """Each token's rows of y, summed by their shares, which are float32 or of y's type. A row is whole eights."""
    y, shares, out = aligned(y), shares.contiguous(), y.new_empty((len(shares), y.shape[1]))
    function = _loaded(y.device, COMBINE, sources.combine, y.dtype, shares.dtype, shares.shape[1])
    eights = out.numel() // 8
    function(-(-eights // sources.THREADS), *map(address, (y, shares, out)), eights, y.shape[1] // 8)
    return out


@functools.cache
def _loaded(device: torch.device, fields: struct.Struct, source: Callable[..., Source], *arguments: object) -> Function:
    return load(source(*arguments), device, fields)


def _rounding(scheme: Scheme) -> Callable[[Tensor], Tensor]:
    """Activations are rounded to their format and widened again: the weights' bytes bound these products."""
    spec = for_activations(scheme.activations)
    return (lambda x: casts.dequantize(casts.quantize(x, spec), x.dtype)) if scheme.dynamic else (lambda x: x)
