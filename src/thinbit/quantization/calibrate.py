"""Calibration: for each block, AWQ or SmoothQuant scales and then GPTQ. The float model is only read."""

import enum
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import nn

from thinbit.errors import ThinbitError
from thinbit.formats.encoded import Encoded
from thinbit.formats.encoding import encode_weight
from thinbit.formats.schemes import Scheme, Spec
from thinbit.measure.batches import Batch
from thinbit.measure.modes import evaluating, layer_by_layer, uncompiled
from thinbit.nn.quantize import Choice, apply
from thinbit.nn.sites import Site, is_linear
from thinbit.progress import bar
from thinbit.quantization.blocks import BlockRunner, Visit
from thinbit.quantization.gptq import RUN, quantize_weight
from thinbit.quantization.hessian import DAMPING, Cholesky, Hessian
from thinbit.quantization.scaling import Scaling, Scalings, choose_scaling
from thinbit.quantization.scaling_sites import Changeable, Probe, ScalingGroup
from thinbit.quantization.store import Store

TIED_DAMPING = 1.0
"""For a weight that is also an embedding. A lookup sees each value's own error, which GPTQ makes larger."""
FOLDED_INTO = "folded into the layers before"
"""Stored plans are searched for these words."""
FOLDED = "Folding rescales channels, so an adapter trained on the float model needs fold=False, or --no-fold."
NOT_FOLDED = "Blocks with a part that the first batch did not run have no scales folded."
FROM_THE_START = "The model's blocks are not a plain chain, so calibration ran it from the start for each of them."


class Skipped(enum.StrEnum):
    """Why calibration left some layers to round-to-nearest."""

    OUT_OF_TIME = "time ran out"
    NO_INPUT = "the batches gave them no input, or only zeros"


@dataclass
class Calibration:
    """Each weight is calibrated on the float model's own activations, so schemes can be mixed freely afterwards."""

    folds: Scalings = field(default_factory=Scalings)
    store: Store = field(default_factory=Store)
    tokens: dict[Site, int] = field(default_factory=dict)
    """How many each calibrated site saw."""
    skipped: Skipped | None = None
    """None if there was no data at all."""
    notes: list[str] = field(default_factory=list)
    reused: bool = False
    """An earlier run made it."""

    def weight(self, site: Site, spec: Spec, *, search: bool = True) -> Encoded:
        """What was not calibrated is rounded to nearest."""
        if (found := self.store.get(site, spec)) is None:
            weight = self.folds.weight(site) if self.folds.needed_by([site]) else site.weight
            found = encode_weight(weight if spec.format.element else weight.to(site.weight.dtype), spec, search=search)
            self.store.put(site, found, weight.device)
        return found

    def apply(self, choices: Mapping[Site, Choice]) -> None:
        apply(choices, self.weight, self.folds.float_changes(choices))

    def reached(self, sites: Iterable[Site]) -> bool:
        return any(site in self.tokens for site in sites)

    def describe(self, quantized: Iterable[Site]) -> list[str]:
        """Notes for the plan."""
        sites, notes = list(quantized), []
        if seen := [site for site in sites if site in self.tokens]:
            calibrated = f"Calibrated on {max(self.tokens[site] for site in seen):,} tokens"
            if count := len(self.folds.needed_by(sites)):
                sets = "1 set" if count == 1 else f"{count} sets"
                notes += [f"{calibrated}, with {sets} of scales {FOLDED_INTO}.", FOLDED]
            else:
                notes.append(f"{calibrated}.")
        if few := [site for site in seen if self.tokens[site] < site.shape[1]]:
            notes.append(f"Saw fewer tokens than input channels, so more data would help: {_names(few)}.")
        unseen = [site for site in sites if self.skipped and site not in self.tokens]
        if layers := [site for site in unseen if not site.stacks and not site.is_table]:
            notes.append(f"Quantized without data, since {self.skipped}: {_names(layers)}.")
        if experts := [site for site in unseen if site.stacks]:
            notes.append(f"Quantized without data, as experts always are: {_names(experts)}.")
        if tables := [site for site in unseen if site.is_table]:
            notes.append(f"Quantized without data, as embedding tables always are: {_names(tables)}.")
        return [*notes, *dict.fromkeys(self.notes)] if sites else []


def calibrate(
    model: nn.Module,
    wanted: Mapping[Site, Sequence[Scheme]],
    batches: Sequence[Batch],
    changeable: Changeable,
    device: torch.device | None = None,
    in_time: Callable[[], bool] = lambda: True,
    likely: Container[Scheme] = (),
) -> Calibration:
    """Quantizes each site for each of its schemes.

    Scales may be folded into the `changeable` modules. They are chosen for a site's `likely` schemes, if it has any.
    """
    wanted = {site: schemes for site, schemes in wanted.items() if not site.stacks and not site.is_table}
    result, runner = Calibration(), BlockRunner(model, list(wanted), batches, device)
    homes = {site: site.weight.device for site in wanted}
    size = sum(site.size for site in wanted)
    with evaluating(model), uncompiled(), layer_by_layer(), bar("Calibrating", size) as advance:
        runner.run(partial(_calibrate_block, result, wanted, likely, changeable, homes), advance, in_time)
    result.skipped = Skipped.OUT_OF_TIME if runner.pending and not in_time() else Skipped.NO_INPUT
    if not runner.is_caching:
        result.notes.append(FROM_THE_START)
    return result


def changeable_modules(model: nn.Module, sites: Sequence[Site], skipped: Iterable[nn.Module]) -> Changeable:
    """The float linear layers and norms that share no parameter, each with its site if it has one."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    float_sites = {
        site.owner: site for site in sites if not (site.reason or site.quantized or site.stacks or site.is_table)
    }
    left_alone, changeable = set(skipped), {}
    for module in model.modules():
        if module in left_alone or (is_linear(module) and module not in float_sites):
            continue
        own = list(module.parameters(recurse=False))
        if own and all(uses[id(p)] == 1 and p.is_floating_point() and type(p.data) is torch.Tensor for p in own):
            changeable[module] = float_sites.get(module)
    return changeable


def _calibrate_block(
    result: Calibration,
    wanted: Mapping[Site, Sequence[Scheme]],
    likely: Container[Scheme],
    changeable: Changeable,
    homes: Mapping[Site, torch.device],
    visit: Visit,
) -> None:
    for site, hessian in visit.hessians.items():
        if not hessian.is_finite:
            raise ThinbitError(f"{site.label}: its input holds NaN or inf on the calibration data. Check the batches.")
    hessians = {site: hessian for site, hessian in visit.hessians.items() if not hessian.is_zero}

    @cache
    def cholesky(hessian: Hessian, *, sparse: bool, tied: bool) -> Cholesky:
        return hessian.cholesky(together=RUN if sparse else 1, damping=TIED_DAMPING if tied else DAMPING)

    def scaling_for(group: ScalingGroup) -> Scaling | None:
        consumers = [site for site in group.consumers if site in hessians]
        producer_schemes = wanted.get(group.producer_site, ()) if group.producer_site else ()
        # Rescaling rows that share one quantization scale would cost the smaller ones their precision.
        if not consumers or any(scheme.weights.cover in ("tensor", "block") for scheme in producer_schemes):
            return None
        schemes = [scheme for site in consumers for scheme in wanted[site]]
        schemes = [scheme for scheme in schemes if scheme in likely] or schemes
        hessian = hessians[consumers[0]]
        with torch.autocast(visit.device.type, enabled=False):
            factor = cholesky(hessian, sparse=schemes[0].weights.sparse, tied=False)
            return choose_scaling(group, factor, hessian.outliers, schemes)

    if changeable and not is_linear(visit.block):
        probe = Probe(visit)
        if not probe.complete:
            result.notes.append(NOT_FOLDED)
        scalings = list(filter(None, map(scaling_for, probe.find_groups(changeable))))
        if scalings and not probe.is_equivalent({each.group: each.scales for each in scalings}):
            scalings = [each for each in scalings if probe.is_equivalent({each.group: each.scales})]
        for scaling in scalings:
            result.folds.add(scaling)
    with torch.autocast(visit.device.type, enabled=False):
        for site, hessian in hessians.items():
            result.tokens[site] = hessian.tokens
            weight, columns = result.folds.weight(site).to(visit.device), result.folds.columns(site)
            for spec in dict.fromkeys(scheme.weights for scheme in wanted[site] if not scheme.weights.is_float):
                factor = cholesky(hessian, sparse=spec.sparse, tied=not all(map(is_linear, site.modules)))
                factor = factor if columns is None else factor.scaled(columns)
                result.store.put(site, quantize_weight(weight, spec, factor, site.weight.dtype), homes[site])


def _names(sites: Sequence[Site]) -> str:
    return sites[0].label if len(sites) == 1 else f"{sites[0].label} and {len(sites) - 1} more"
