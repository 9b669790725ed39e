"""Rounding against a two-sided Hessian, as in YAQA (Tseng et al., 2025).

GPTQ lets later columns compensate for a column's error. With the Hessian's output side, later rows also compensate
for a row's. Rows are taken in a few stages, and those of one stage go through GPTQ together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from thinbit.quantization.hessian import Hessian

STAGES = 8
NEIGHBOURS = 64
"""Rows of one stage cannot help each other. An attention head's are the most alike, so each run of this many rows
is spread over all stages."""
SHRINKAGE = 2.0
"""As for the input side, but more: gradients are heavy-tailed, so the same tokens tell less."""


@dataclass(frozen=True)
class Feedback:
    """For one block of the output side: `rows` are quantized from their values plus `errors[earlier] @ matrix`."""

    rows: Tensor
    earlier: Tensor
    matrix: Tensor


Stages = list[list[Feedback]]


def plan_stages(blocks: Sequence[Hessian], weight: Tensor, scales: Tensor | None) -> Stages:
    """`weight` is the float one, whose rows will be divided by `scales`. Of experts, it has a leading dimension."""
    if not blocks:
        return []
    squares = torch.linalg.vector_norm(weight, dim=-1, dtype=torch.float32).square_()
    squares = squares.view(-1, weight.shape[-2]).mean(0)
    stages: Stages = [[] for _ in range(STAGES)]
    first = 0
    for block in blocks:
        own = slice(first, first + block.width)
        factor = block.cholesky(shrinkage=SHRINKAGE, ordering=lambda diagonal: _spread(diagonal * squares[own]))  # noqa: B023
        factor = factor if scales is None else factor.scaled(1 / scales[own])
        rows, bounds = factor.order + first, [block.width * stage // STAGES for stage in range(STAGES + 1)]
        for stage, (start, stop) in zip(stages, pairwise(bounds), strict=True):
            if start < stop:  # the block LDL factor, from the scalar one
                inside, before = factor.lower[start:stop, start:stop], factor.lower[start:stop, :start]
                matrix = torch.linalg.solve_triangular(inside, before, upper=False, unitriangular=True)
                stage.append(Feedback(rows[start:stop], rows[:start], matrix.t()))
        first += block.width
    return [stage for stage in stages if stage]


def quantize_in_stages(columns: Tensor, stages: Stages, quantize: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`quantize(targets, rows)` returns the dequantized values of some rows. All matrices are [columns, rows]."""
    values = torch.empty_like(columns)
    errors = torch.empty_like(columns.t(), memory_format=torch.contiguous_format)
    for stage in stages:
        rows = torch.cat([each.rows for each in stage])
        exact = columns[:, rows]
        targets = torch.cat([errors[each.earlier].t() @ each.matrix for each in stage], 1).add_(exact)
        values[:, rows] = quantized = quantize(targets, rows)
        errors[rows] = exact.sub_(quantized).t()
    return values


def _spread(costs: Tensor) -> Tensor:
    """Every run's costliest row, then every run's second, and so on: act-order, within each run of neighbours."""
    by_cost = costs.argsort(descending=True, stable=True)
    by_run = by_cost[(by_cost // NEIGHBOURS).argsort(stable=True)]
    ranks = torch.arange(len(costs), device=costs.device) % NEIGHBOURS
    return by_run[ranks.argsort(stable=True)]
