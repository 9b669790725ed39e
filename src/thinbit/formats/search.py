"""Trying other scales than the one that just spans a block, and keeping the one that loses least."""

from collections.abc import Mapping

import torch
from torch import Tensor

from thinbit.formats import scales
from thinbit.formats.elements import Element, snap
from thinbit.formats.encoded import in_groups, over_shared_rows, scales_by_row
from thinbit.formats.packing import pad_to
from thinbit.formats.schemes import Spec


def search_scales(
    matrix: Tensor, group: int, parts: Mapping[str, Tensor], middle: Tensor, spec: Spec, importance: Tensor | None
) -> dict[str, Tensor]:
    """Improves on the scales in `parts`, which stay where nothing loses less. `middle` is that of each one's range."""
    element, rows = spec.format.element, len(matrix)
    assert element is not None
    first, _ = scales.read(parts, spec, element)
    factors = first.new_tensor(_factors(spec, element, calibrated=importance is not None))
    weights = None if importance is None else pad_to(importance, group).view(-1, group)

    def vary(scale: Tensor, middle: Tensor, factor: Tensor) -> tuple[Tensor, Tensor | None]:
        scale = scales.storable(scale * factor, parts, spec)
        if spec.zero_point:
            return scale, (element.largest / 2 - middle / scale).round_().clamp_(0, element.largest)
        return scale, torch.full_like(scale, element.symmetric_zero_point) if element.unsigned else None

    shared = len(first) < rows
    units, middles = scales_by_row(first, spec, rows), scales_by_row(middle, spec, rows)
    found = []
    for chunk, values in in_groups(matrix, group):
        unit = units[chunk, :, None]
        scale, zero = vary(unit, middles[chunk, :, None], factors.view(-1, 1, 1, 1))
        # In multiples of the first scale, so that squares stay in range.
        losses = _losses(values / unit, scale / unit, zero, spec, element, weights)
        found.append(losses if shared else losses.argmin(2))
    best = torch.cat(found)
    if shared:
        best = over_shared_rows(best.flatten(1), spec, torch.sum).unflatten(1, (-1, len(factors))).argmin(2)
    return scales.write(*vary(first, middle, factors[best]), parts, spec)


def _factors(spec: Spec, element: Element, *, calibrated: bool) -> tuple[float, ...]:
    """A smaller scale clips the peak and rounds the rest finer. A larger one moves a float's uneven steps."""
    if spec.format.scale == "e8m0":
        return (1, 2, 0.5) if calibrated else (1, 2)
    if spec.format.scale == "e4m3":  # about one code apart, until the peak falls on 4 instead of 6
        return (1, 0.92, 1.09, 0.85, 1.18, 1.28, 1.39, 1.5, 1.62)
    if element.unsigned:
        return (1, 0.97, 1.03, 0.94, 1.06, 0.91, 0.88, 0.85, *((0.81, 0.77) if calibrated else ()))
    return (1, 1.19, 1.41, 1.68) if element.exponent_bits else (1, 0.995, 0.985, 0.96)


def _losses(
    values: Tensor, candidates: Tensor, zeros: Tensor | None, spec: Spec, element: Element, weights: Tensor | None
) -> Tensor:
    """Each group's weighted squared error under each candidate scale: [rows, groups, candidates]."""
    if weights is None and spec.format.scale != "e4m3":
        # Large weights tend to meet large inputs, so plain squared error clips too much. nvfp4 seldom clips.
        weights = values.square()
        weights += weights.mean(2, keepdim=True)
    losses = []
    for index, scale in enumerate(candidates):
        errors = snap(values / scale, element, None if zeros is None else zeros[index]).mul_(scale).sub_(values)
        errors.square_()
        losses.append((errors if weights is None else errors.mul_(weights)).sum(2))
    return torch.stack(losses, 2)
