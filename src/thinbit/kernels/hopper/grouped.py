"""Launching the products of a stack of experts in the tiled layout. Neither waits for the GPU."""

import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinbit.formats.schemes import Scheme, for_activations
from thinbit.kernels.casts import run as casts
from thinbit.kernels.hopper.recipes import grouped_source, widening_source
from thinbit.kernels.hopper.units import COLUMNS, ROWS
from thinbit.kernels.kernel import Problem, Run
from thinbit.kernels.nvrtc.launch import aligned, load

ARGUMENTS = struct.Struct("5Q4i")


def bind(problem: Problem) -> Run:
    (outputs, inputs), rounded = problem.shape, _rounding(problem.scheme)
    function = load(grouped_source(Scheme(problem.scheme.weights), problem.dtype, inputs), problem.device, ARGUMENTS)

    def run(x: Tensor, parts: Sequence[Tensor], ids: Tensor | None) -> Tensor:
        assert ids is not None
        tensors = (aligned(parts[0]), parts[1], aligned(rounded(x)), ids, x.new_empty((len(x), outputs)))
        pointers = (tensor.data_ptr() for tensor in tensors)
        function(len(x) * -(-outputs // ROWS), *pointers, len(x), inputs, outputs, problem.experts)
        return tensors[-1]

    return run


def bind_widened(problem: Problem) -> Run:
    """With dozens of rows for each expert, all are decoded once for torch's grouped product."""
    (outputs, inputs), rounded = problem.shape, _rounding(problem.scheme)
    function = load(widening_source(Scheme(problem.scheme.weights), problem.dtype), problem.device)

    def run(x: Tensor, parts: Sequence[Tensor], ids: Tensor | None) -> Tensor:
        assert ids is not None
        units, (experts, down, across, _) = aligned(parts[0]), parts[0].shape
        scales, weight = pad(parts[1], (0, -outputs % ROWS)), x.new_empty((experts, down * ROWS, across * COLUMNS))
        function(
            experts * down * across, units.data_ptr(), scales.data_ptr(), weight.data_ptr(), scales.numel(), across
        )
        known = (ids >= 0) & (ids < experts)
        found, order = ids.where(known, experts).sort()
        ends = torch.searchsorted(found, torch.arange(experts, device=x.device), right=True, out_int32=True)
        y = torch.nn.functional.grouped_mm(pad(rounded(x)[order], (0, -inputs % COLUMNS)), weight.mT, offs=ends)
        return x.new_empty((len(x), outputs)).index_copy_(0, order, y[:, :outputs]).masked_fill_(~known[:, None], 0)

    return run


def _rounding(scheme: Scheme) -> Callable[[Tensor], Tensor]:
    """Activations are rounded to their format and widened again: the weights' bytes bound these products."""
    spec = for_activations(scheme.activations)
    return (lambda x: casts.dequantize(casts.quantize(x, spec), x.dtype)) if scheme.dynamic else (lambda x: x)
