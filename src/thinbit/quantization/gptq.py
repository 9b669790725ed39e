"""Error-feedback rounding for every format: columns are rounded in turn, and the later ones make up for the error.

The method is GPTQ's (Frantar et al., 2022), and for 2:4 SparseGPT's (Frantar and Alistarh, 2023).
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from thinbit.formats import scales
from thinbit.formats.encoded import Encoded, scales_by_row
from thinbit.formats.encoding import choose_scales, encode_with
from thinbit.formats.packing import pad_to
from thinbit.formats.schemes import Spec
from thinbit.kernels.quantize.gptq import TILE, round_columns
from thinbit.quantization.hessian import Factor

RUN = 4
"""2:4 chooses among this many neighbours, so its factor must keep them `together`."""


def round_weight(weight: Tensor, spec: Spec, factor: Factor, dtype: torch.dtype) -> Encoded:
    """`weight` is float32. `dtype` is what a format without codes stores."""
    width = weight.shape[1]
    columns = pad_to(weight, RUN if spec.sparse else 1).t()[factor.order].contiguous()
    kept, parts, values = None, {}, columns
    if spec.sparse:
        values, kept = _prune(columns, factor, width)
        weight = factor.in_place(values)[:width].t()
    if spec.format.element is not None:
        # The zeros of a pruned weight lose nothing under any scale, so the dense search serves.
        importance = factor.in_place(factor.costs)[:width]
        parts = choose_scales(weight, replace(spec, sparse=False), search=True, importance=importance)
        values = _round(columns, factor, spec, parts, kept)
    rounded = factor.in_place(values)[:width].t()
    if spec.format.element is None:
        largest = min(torch.finfo(dtype).max, torch.finfo(rounded.dtype).max)
        rounded = rounded.clamp(-largest, largest).to(dtype)
    return encode_with(rounded, spec, lambda _: parts)


def _round(columns: Tensor, factor: Factor, spec: Spec, parts: Mapping[str, Tensor], kept: Tensor | None) -> Tensor:
    element, rows = spec.format.element, columns.shape[1]
    assert element is not None
    scale, zero = scales.read(parts, spec, element)
    scale = scales_by_row(scale, spec, rows).t().contiguous()
    zero = None if zero is None else scales_by_row(zero, spec, rows).t().contiguous()
    groups = factor.order // (spec.group or len(columns))
    errors = torch.empty_like(columns)
    for tile, targets in _tiles(columns, errors, factor):
        grid = scale[groups[tile]], None if zero is None else zero[groups[tile]], None if kept is None else kept[tile]
        round_columns(targets, factor.carry[tile, tile], columns[tile], errors[tile], element, *grid)
    values = torch.sub(columns, errors, out=errors)
    return values if kept is None else values.mul_(kept)


def _prune(columns: Tensor, factor: Factor, width: int) -> tuple[Tensor, Tensor]:
    """The float weights once the others have made up for those that go, and where they stay."""
    errors, kept = torch.empty_like(columns), torch.zeros_like(columns, dtype=torch.bool)
    roots = factor.costs.sqrt().masked_fill(factor.order >= width, 0)[:, None]
    for tile, targets in _tiles(columns, errors, factor):
        for start in range(tile.start, tile.stop, RUN):
            run, before = slice(start, start + RUN), slice(tile.start, start)
            wanted = targets[start - tile.start :][:RUN].addmm(factor.carry[run, before], errors[before])
            kept[run].scatter_(0, (wanted.abs() * roots[run]).topk(RUN // 2, dim=0).indices, True)
            kept[run] &= roots[run] > 0
            for index, column in enumerate(range(start, start + RUN)):
                target = wanted[index].addmv(errors[start:column].t(), factor.carry[column, start:column])
                errors[column] = columns[column] - target * kept[column]
    return torch.sub(columns, errors, out=errors).mul_(kept), kept


def _tiles(columns: Tensor, errors: Tensor, factor: Factor) -> Iterator[tuple[slice, Tensor]]:
    """A few columns at a time, with what all earlier tiles carry into them. The caller fills in their `errors`."""
    for start in range(0, len(columns), TILE):
        tile = slice(start, min(start + TILE, len(columns)))
        yield tile, columns[tile].addmm(factor.carry[tile, :start], errors[:start])
