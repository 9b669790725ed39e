"""Scales that move difficulty between a layer's input and its weight, and are folded into the layer before.

This is the idea of AWQ (Lin et al., 2023) and SmoothQuant (Xiao et al., 2022). Rounding to even steps costs about
mean(w ** 2 * s ** 2) * sum(cost / s ** 2), which is least for s = (cost / w ** 2) ** (1 / 4).
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from thinbit.formats.schemes import Scheme, Spec
from thinbit.nn.sites import Site
from thinbit.quantization.hessian import Factor
from thinbit.quantization.scaling_sites import Link

SMALLEST, LARGEST = 1 / 8, 64
"""The lower bound keeps a channel that was quiet in calibration from overflowing when it is not."""


@dataclass(frozen=True, eq=False)
class Fold:
    link: Link
    scales: Tensor
    """The source's channels are divided by these, and the readers' columns multiplied. float32, on the host."""

    @property
    def sites(self) -> list[Site]:
        return [*self.link.readers, *filter(None, [self.link.source_site])]


class Folds:
    def __init__(self) -> None:
        self._into: dict[Site, Fold] = {}
        self._out_of: dict[Site, Fold] = {}

    def add(self, fold: Fold) -> None:
        self._into |= dict.fromkeys(fold.link.readers, fold)
        if fold.link.source_site is not None:
            self._out_of[fold.link.source_site] = fold

    def columns(self, site: Site) -> Tensor | None:
        """What the site's input is divided by."""
        fold = self._into.get(site)
        return None if fold is None else fold.scales[fold.link.channels].to(site.weight.device)

    def rows(self, site: Site) -> Tensor | None:
        """What the site's output is divided by."""
        fold = self._out_of.get(site)
        return None if fold is None else fold.scales.to(site.weight.device)

    def weight(self, site: Site) -> Tensor:
        """The float32 weight that is to be rounded."""
        weight, columns, rows = site.weight.float(), self.columns(site), self.rows(site)
        weight = weight if columns is None else weight * columns
        return weight if rows is None else weight / rows[:, None]

    def needed_by(self, quantized: Iterable[Site]) -> list[Fold]:
        found = (fold for site in quantized for fold in (self._into.get(site), self._out_of.get(site)))
        return list(dict.fromkeys(filter(None, found)))

    def float_changes(self, quantized: Iterable[Site]) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """The new values of the parameters that stay in float, when these sites take their calibrated weights."""
        quantized = list(quantized)
        replaced: Container[int] = {id(site.owner._parameters[site.attribute]) for site in quantized}
        factors: dict[nn.Parameter, list[Tensor]] = {}
        for fold in self.needed_by(quantized):
            for parameter, factor in fold.link.factors(fold.scales):
                if id(parameter) not in replaced:
                    factors.setdefault(parameter, []).append(factor)
        for parameter, each in factors.items():
            values = parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32))
            for factor in each:
                values = values * factor.to(values.device)
            yield parameter, values.to(parameter.dtype)


def choose_fold(link: Link, factor: Factor, peaks: Tensor, schemes: Sequence[Scheme]) -> Fold | None:
    """One that suits all the schemes that the readers may get. None if they gain nothing, or a value would overflow."""
    for_weights = max((_power(scheme.weights) for scheme in schemes), default=0.0)
    for_inputs = max((_power(scheme.activations) for scheme in schemes), default=0.0)
    if not for_weights and not for_inputs:
        return None
    columns = len(link.channels)
    # Feedback makes up for part of a weight's error, and for none of an input's.
    costs = (factor.energy if for_inputs else factor.in_place(factor.costs))[:columns].cpu()
    if all(map(_limited_by_peaks, schemes)):
        costs = costs + costs.median() * peaks.cpu()
    sizes = torch.stack([_column_sizes(site.weight) for site in link.readers]).sum(0).cpu()
    sizes += sizes.mean() * 1e-2
    by_channel = [values.new_zeros(link.width).index_add_(0, link.channels, values) for values in (costs, sizes)]
    used = link.channels.unique()
    logs = (by_channel[0] / by_channel[1])[used].log() * max(for_weights, for_inputs)
    scales = logs.new_ones(link.width).index_copy_(0, used, (logs - logs.median()).exp().clamp(SMALLEST, LARGEST))
    if link.source_site is None:  # a 16-bit gain is rounded, and the readers should undo what it really does
        gain = link.source.get_parameter("weight").detach().cpu()
        actual = gain.float() / (gain / scales).to(gain.dtype).float()
        scales = torch.where((actual / scales - 1).abs() < 0.01, actual, scales)
    for parameter, multiple in link.factors(scales):
        if not (parameter.detach() * multiple.to(parameter.device)).abs().amax() <= torch.finfo(parameter.dtype).max:
            return None
    return Fold(link, scales)


def _limited_by_peaks(scheme: Scheme) -> bool:
    """A peak sets the step of its whole token. Lowering it costs the weights, which narrower ones cannot afford."""
    return str(scheme) == "int8+int8"


def _power(spec: Spec) -> float:
    """A float's error follows each value's own size, so the wider its range, the less scaling can change."""
    element = spec.format.element
    return 0.0 if element is None else {0: 0.25, 2: 0.125}.get(element.exponent_bits, 0.0)


def _column_sizes(weight: Tensor) -> Tensor:
    """Rows have scales of their own, so each counts the same."""
    tiny = torch.finfo(torch.float32).tiny
    squares = (weight.float() / weight.abs().amax(1, keepdim=True).float().clamp(min=tiny)).square_()
    return squares.div_(squares.mean(1, keepdim=True).clamp(min=tiny)).sum(0)
