"""GPTQ (Frantar et al., 2022) for every format, and for 2:4 SparseGPT (Frantar and Alistarh, 2023).

Columns are quantized in turn, and the later ones are updated to compensate for the error. Scales are chosen
beforehand (static groups), so act-order needs no index in the stored weight.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from thinbit.formats.encoded import Encoded, read_by_row
from thinbit.formats.encoding import choose_scales, quantize
from thinbit.formats.packing import pad_to
from thinbit.formats.schemes import Spec
from thinbit.kernels.quantize.gptq import quantize_columns
from thinbit.kernels.quantize.run import GPTQ_TILE
from thinbit.quantization.hessian import Cholesky
from thinbit.quantization.yaqa import Stages, quantize_in_stages

CPU_TILE = 64
RUN = 4
"""2:4 chooses among this many neighbours, so act-order must keep them `together`."""


def quantize_weight(
    weight: Tensor, spec: Spec, factor: Cholesky, dtype: torch.dtype, stages: Stages | None = None
) -> Encoded:
    """`weight` is float32. `dtype` is what `float:2of4` stores. With `stages`, rows compensate for each other too."""
    width = weight.shape[1]
    columns = pad_to(weight, RUN if spec.sparse else 1).t()[factor.order].contiguous()
    kept = None
    if spec.sparse:
        values, kept = _prune(columns, factor, width)
        weight = factor.unpermute(values)[:width].t()
    if spec.format.element is None:
        largest = min(torch.finfo(dtype).max, torch.finfo(weight.dtype).max)
        return quantize(weight.clamp(-largest, largest).to(dtype), spec, lambda _: {})
    # The zeros of a pruned weight are exact under any scale, so the dense scale search serves.
    importance = factor.unpermute(factor.pivots)[:width]
    parts = choose_scales(weight, replace(spec, sparse=False), search=True, importance=importance)
    scale, zero = read_by_row(parts, spec, len(weight))

    def on_rows(targets: Tensor, rows: Tensor | slice) -> Tensor:
        own_zero, own_kept = None if zero is None else zero[rows], None if kept is None else kept[:, rows].contiguous()
        return _fake_quantize(targets, factor, spec, scale[rows], own_zero, own_kept)

    values = quantize_in_stages(columns, stages, on_rows) if stages else on_rows(columns, slice(None))
    return quantize(factor.unpermute(values)[:width].t(), spec, lambda _: parts)


def _fake_quantize(
    columns: Tensor, factor: Cholesky, spec: Spec, scale: Tensor, zero: Tensor | None, kept: Tensor | None
) -> Tensor:
    """The dequantized values that GPTQ chooses, as [columns, rows] in act-order. `scale` is [rows, groups]."""
    scale = scale.t().contiguous()
    zero = None if zero is None else zero.t().contiguous()
    groups = factor.order // (spec.group or len(columns))
    errors = torch.empty_like(columns)
    for tile, targets in _tiles(columns, errors, factor):
        tile_zero = None if zero is None else zero[groups[tile]]
        tile_kept = None if kept is None else kept[tile]
        lower, tile_scale = factor.lower[tile, tile], scale[groups[tile]]
        quantize_columns(targets, lower, columns[tile], errors[tile], spec.element, tile_scale, tile_zero, tile_kept)
    values = torch.sub(columns, errors, out=errors)
    return values if kept is None else values.mul_(kept)


def _prune(columns: Tensor, factor: Cholesky, width: int) -> tuple[Tensor, Tensor]:
    """SparseGPT. Returns the float weights after compensating for the pruned ones, and the mask of those kept."""
    errors, kept = torch.empty_like(columns), torch.zeros_like(columns, dtype=torch.bool)
    saliency = factor.pivots.sqrt().masked_fill(factor.order >= width, 0)[:, None]  # zero for padding
    for tile, targets in _tiles(columns, errors, factor):
        for start in range(tile.start, tile.stop, RUN):
            run, before = slice(start, start + RUN), slice(tile.start, start)
            updated = targets[start - tile.start :][:RUN].addmm(factor.lower[run, before], errors[before])
            kept[run].scatter_(0, (updated.abs() * saliency[run]).topk(RUN // 2, dim=0).indices, True)
            kept[run] &= saliency[run] > 0
            for index, column in enumerate(range(start, start + RUN)):
                target = updated[index].addmv(errors[start:column].t(), factor.lower[column, start:column])
                errors[column] = columns[column] - target * kept[column]
    return torch.sub(columns, errors, out=errors).mul_(kept), kept


def _tiles(columns: Tensor, errors: Tensor, factor: Cholesky) -> Iterator[tuple[slice, Tensor]]:
    """GPTQ's lazy batch update: a few columns, updated for all earlier tiles. The caller fills in their `errors`."""
    size = CPU_TILE if columns.is_cpu else GPTQ_TILE
    for start in range(0, len(columns), size):
        tile = slice(start, min(start + size, len(columns)))
        yield tile, columns[tile].addmm(factor.lower[tile, :start], errors[:start])
