"""AWQ (Lin et al., 2023) and SmoothQuant (Xiao et al., 2022) scaling, in closed form.

A layer's input channels are divided by scales s, which are folded into the layer before, and its weight's columns
are multiplied by them. Uniform quantization then costs about mean(w ** 2 * s ** 2) * sum(cost / s ** 2), where a
channel's cost comes from the Hessian. That is least for s = (cost / w ** 2) ** (1 / 4).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from thinbit.compat.modules import own_parameters
from thinbit.formats.elements import INT8
from thinbit.formats.schemes import Scheme, Spec
from thinbit.nn.sites import Site
from thinbit.quantization.hessian import Cholesky
from thinbit.quantization.scaling_sites import ScalingGroup

MIN_SCALE, MAX_SCALE = 1 / 8, 64
"""The lower bound keeps a channel that was small in calibration from overflowing on other inputs."""


@dataclass(frozen=True, eq=False)
class Scaling:
    group: ScalingGroup
    scales: Tensor
    """The producer's channels are divided by these, and the consumers' columns multiplied. float32, on the host."""


class Scalings:
    def __init__(self) -> None:
        self._of_input: dict[Site, Scaling] = {}
        self._of_output: dict[Site, Scaling] = {}

    def add(self, scaling: Scaling) -> None:
        self._of_input |= dict.fromkeys(scaling.group.consumers, scaling)
        if scaling.group.producer_site is not None:
            self._of_output[scaling.group.producer_site] = scaling

    def columns(self, site: Site) -> Tensor | None:
        """What the site's input is divided by."""
        scaling = self._of_input.get(site)
        return None if scaling is None else scaling.scales[scaling.group.channels].to(site.weight.device)

    def rows(self, site: Site) -> Tensor | None:
        """What the site's output is divided by."""
        scaling = self._of_output.get(site)
        return None if scaling is None else scaling.scales.to(site.weight.device)

    def weight(self, site: Site) -> Tensor:
        """The float32 weight after scaling, which is what gets quantized."""
        weight, columns, rows = site.weight.float(), self.columns(site), self.rows(site)
        weight = weight if columns is None else weight * columns
        return weight if rows is None else weight / rows[:, None]

    def needed_by(self, quantized: Iterable[Site]) -> list[Scaling]:
        found = (scaling for site in quantized for scaling in (self._of_input.get(site), self._of_output.get(site)))
        return list(dict.fromkeys(filter(None, found)))

    def float_changes(self, quantized: Iterable[Site]) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """The new values of the parameters that stay in float, when these sites take their calibrated weights."""
        quantized = list(quantized)
        replaced = {id(own_parameters(site.owner)[site.attribute]) for site in quantized}
        factors: dict[nn.Parameter, list[Tensor]] = {}
        for scaling in self.needed_by(quantized):
            for parameter, factor in scaling.group.factors(scaling.scales):
                if id(parameter) not in replaced:
                    factors.setdefault(parameter, []).append(factor)
        for parameter, each in factors.items():
            values = parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32))
            for factor in each:
                values = values * factor.to(values.device)
            yield parameter, values.to(parameter.dtype)


def choose_scaling(
    group: ScalingGroup, factor: Cholesky, outliers: Tensor, schemes: Sequence[Scheme]
) -> Scaling | None:
    """One that suits every scheme that the consumers may get. None if it gains nothing, or a value would overflow."""
    for_weights = max((_alpha(scheme.weights) for scheme in schemes), default=0.0)
    for_inputs = max((_alpha(scheme.activations) for scheme in schemes), default=0.0)
    if not for_weights and not for_inputs:
        return None
    columns = len(group.channels)
    # GPTQ compensates for part of a weight's error, and for none of an activation's.
    costs = (factor.diagonal if for_inputs else factor.unpermute(factor.pivots))[:columns].cpu()
    if all(map(_limited_by_outliers, schemes)):
        costs = costs + costs.median() * outliers.cpu()
    mean_squares = torch.stack([_column_mean_squares(site.weight) for site in group.consumers]).sum(0).cpu()
    mean_squares += mean_squares.mean() * 1e-2
    costs = costs.new_zeros(group.width).index_add_(0, group.channels, costs)
    mean_squares = mean_squares.new_zeros(group.width).index_add_(0, group.channels, mean_squares)
    used = group.channels.unique()
    logs = (costs / mean_squares)[used].log() * max(for_weights, for_inputs)
    scales = logs.new_ones(group.width).index_copy_(0, used, (logs - logs.median()).exp().clamp(MIN_SCALE, MAX_SCALE))
    if group.producer_site is None:  # a 16-bit norm weight is rounded, so use the scales that it really applies
        norm_weight = group.producer.get_parameter("weight").detach().cpu()
        actual = norm_weight.float() / (norm_weight / scales).to(norm_weight.dtype).float()
        scales = torch.where((actual / scales - 1).abs() < 0.01, actual, scales)
    for parameter, multiple in group.factors(scales):
        if not (parameter.detach() * multiple.to(parameter.device)).abs().amax() <= torch.finfo(parameter.dtype).max:
            return None
    return Scaling(group, scales)


def _limited_by_outliers(scheme: Scheme) -> bool:
    """One outlier sets the int8 step of its whole token. Smoothing it takes range that only 8-bit weights can spare."""
    return all(spec.is_rowwise(INT8) and spec.cover == "row" for spec in (scheme.weights, scheme.activations))


def _alpha(spec: Spec) -> float:
    """The exponent of the scales. A float's error is relative, so the more exponent bits, the less scaling helps."""
    element = spec.format.element
    return 0.0 if element is None else {0: 0.25, 2: 0.125}.get(element.exponent_bits, 0.0)


def _column_mean_squares(weight: Tensor) -> Tensor:
    """Each row is normalized first, since it has its own quantization scale."""
    tiny = torch.finfo(torch.float32).tiny
    squares = (weight.float() / weight.abs().amax(1, keepdim=True).float().clamp(min=tiny)).square_()
    return squares.div_(squares.mean(1, keepdim=True).clamp(min=tiny)).sum(0)
