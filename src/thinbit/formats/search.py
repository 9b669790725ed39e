"""Scale search: trying several scales around the min-max one, and keeping the one with the least squared error."""

import torch
from torch import Tensor

from thinbit.formats import scales
from thinbit.formats.elements import round_to_grid
from thinbit.formats.encoded import in_groups, over_shared_rows, scales_by_row
from thinbit.formats.packing import pad_to
from thinbit.formats.schemes import Spec


def search_scales(
    matrix: Tensor, group: int, parts: scales.Parts, midpoint: Tensor, spec: Spec, importance: Tensor | None
) -> dict[str, Tensor]:
    """`parts` holds the min-max scales, which win any tie. `midpoint` is the middle of each scale's range."""
    element, rows = spec.element, len(matrix)
    minmax, _ = scales.read(parts, spec)
    factors = minmax.new_tensor(_factors(spec, calibrated=importance is not None))
    weights = None if importance is None else pad_to(importance, group).view(-1, group)

    def candidate(scale: Tensor, midpoint: Tensor, factor: Tensor) -> tuple[Tensor, Tensor | None]:
        scale = scales.storable(scale * factor, parts, spec)
        if spec.zero_point:
            return scale, (element.largest / 2 - midpoint / scale).round_().clamp_(0, element.largest)
        return scale, torch.full_like(scale, element.symmetric_zero_point) if element.unsigned else None

    rows_share_scales = len(minmax) < rows
    units, midpoints = scales_by_row(minmax, spec, rows), scales_by_row(midpoint, spec, rows)
    found = []
    for chunk, values in in_groups(matrix, group):
        unit = units[chunk, :, None]
        scale, zero = candidate(unit, midpoints[chunk, :, None], factors.view(-1, 1, 1, 1))
        # In units of the min-max scale, so that squares neither overflow nor underflow.
        losses = _losses(values / unit, scale / unit, zero, spec, weights)
        found.append(losses if rows_share_scales else losses.argmin(2))
    best = torch.cat(found)
    if rows_share_scales:
        best = over_shared_rows(best.flatten(1), spec, torch.sum).unflatten(1, (-1, len(factors))).argmin(2)
    return scales.write(*candidate(minmax, midpoint, factors[best]), parts, spec)


def _factors(spec: Spec, *, calibrated: bool) -> tuple[float, ...]:
    """A smaller scale clips the amax and gives the rest finer steps. A larger one shifts a float's uneven grid."""
    if spec.format.is_mx:
        return (1, 2, 0.5) if calibrated else (1, 2)
    if spec.format.has_tensor_scale:  # about one E4M3 step apart, until the amax maps to 4 instead of 6
        return (1, 0.92, 1.09, 0.85, 1.18, 1.28, 1.39, 1.5, 1.62)
    if spec.element.unsigned:
        factors = (1, 0.97, 1.03, 0.94, 1.06, 0.91, 0.88, 0.85)
        return (*factors, 0.81, 0.77) if calibrated else factors
    return (1, 0.995, 0.985, 0.96) if spec.element.is_integer else (1, 1.19, 1.41, 1.68)


def _losses(values: Tensor, candidates: Tensor, zeros: Tensor | None, spec: Spec, weights: Tensor | None) -> Tensor:
    """Each group's weighted squared error under each candidate scale: [rows, groups, candidates]."""
    if weights is None and not spec.format.has_tensor_scale:
        # Large weights tend to meet large inputs, so plain squared error clips too much. nvfp4 seldom clips.
        weights = values.square()
        weights += weights.mean(2, keepdim=True)
    losses = []
    for index, scale in enumerate(candidates):
        rounded = round_to_grid(values / scale, spec.element, None if zeros is None else zeros[index])
        errors = rounded.mul_(scale).sub_(values).square_()
        losses.append((errors if weights is None else errors.mul_(weights)).sum(2))
    return torch.stack(losses, 2)
