"""Calibrated weights for a float model, which is only read."""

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
from thinbit.quantization.blocks import FROM_THE_START, Visit, Walk
from thinbit.quantization.gptq import RUN, round_weight
from thinbit.quantization.hessian import FLOOR, Factor, Moments
from thinbit.quantization.scaling import Fold, Folds, choose_fold
from thinbit.quantization.scaling_sites import Link, Probe
from thinbit.quantization.store import Store

TIED_FLOOR = 1.0
"""A lookup sees each value's own error, which feedback makes larger. This much damping serves both uses."""
FOLDED = "Folding rescales channels, so an adapter trained on the float model needs fold=False, or --no-fold."
NOT_FOLDED = "Blocks with a part that the first batch did not run have no scales folded."
Changeable = Mapping[nn.Module, Site | None]


@dataclass
class Calibration:
    """Weights are rounded from the float model's own inputs, so any mixture of them makes a model."""

    folds: Folds = field(default_factory=Folds)
    store: Store = field(default_factory=Store)
    tokens: dict[Site, int] = field(default_factory=dict)
    """How many each calibrated site saw."""
    gap: str | None = None
    """Why other sites were not calibrated. None if there was no data at all."""
    notes: list[str] = field(default_factory=list)

    def weight(self, site: Site, spec: Spec) -> Encoded:
        """Rounds without data what was not calibrated."""
        if (found := self.store.get(site, spec)) is None:
            weight = self.folds.weight(site) if self.folds.needed_by([site]) else site.weight
            found = encode_weight(weight if spec.format.element else weight.to(site.weight.dtype), spec, search=True)
            self.store.put(site, found, weight.device)
        return found

    def apply(self, choices: Mapping[Site, Choice]) -> None:
        apply(choices, self.weight, self.folds.float_changes(choices))

    def reached(self, sites: Iterable[Site]) -> bool:
        return any(site in self.tokens for site in sites)

    def describe(self, quantized: Iterable[Site]) -> list[str]:
        """Notes for the plan."""
        sites = list(quantized)
        seen, unseen = [site for site in sites if site in self.tokens], [s for s in sites if s not in self.tokens]
        experts, unseen = [site for site in unseen if site.stacks], [site for site in unseen if not site.stacks]
        notes = []
        if seen:
            folds = len(self.folds.needed_by(sites))
            folded = f", with {folds} set{'s' * (folds > 1)} of scales folded into the layers before" if folds else ""
            notes.append(f"Calibrated on {max(self.tokens[site] for site in seen):,} tokens{folded}.")
            notes += [FOLDED] if folds else []
        if few := [site for site in seen if self.tokens[site] < site.shape[1]]:
            notes.append(f"Saw fewer tokens than input channels, so more data would help: {_names(few)}.")
        if unseen and self.gap:
            notes.append(f"Rounded without data, since {self.gap}: {_names(unseen)}.")
        if experts and self.gap:
            notes.append(f"Rounded without data, as experts always are: {_names(experts)}.")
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
    """Rounds each site for each of its schemes.

    Scales may be folded into the `changeable` modules. They are chosen for a site's `likely` schemes, if it has any.
    """
    wanted = {site: schemes for site, schemes in wanted.items() if not site.stacks}
    result, walk = Calibration(), Walk(model, list(wanted), batches, device)
    homes = {site: site.weight.device for site in wanted}
    size = sum(site.size for site in wanted)
    with evaluating(model), uncompiled(), layer_by_layer(), bar("Calibrating", size) as advance:
        walk.run(partial(_finish, result, wanted, likely, changeable, homes), advance, in_time)
    result.gap = "time ran out" if walk.pending and not in_time() else "the batches gave them no input, or only zeros"
    if not walk.remembering:
        result.notes.append(FROM_THE_START)
    return result


def changeable_modules(model: nn.Module, sites: Sequence[Site], skipped: Iterable[nn.Module]) -> Changeable:
    """Float linear layers and norms whose parameters are theirs alone, with the site of each that has one."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    open_sites = {site.owner: site for site in sites if not (site.reason or site.quantized or site.stacks)}
    left = set(skipped)
    return {
        module: open_sites.get(module)
        for module in model.modules()
        if module not in left
        and (module in open_sites or not is_linear(module))
        and (own := list(module.parameters(recurse=False)))
        and all(uses[id(p)] == 1 and p.is_floating_point() and type(p.data) is torch.Tensor for p in own)
    }


def _finish(
    result: Calibration,
    wanted: Mapping[Site, Sequence[Scheme]],
    likely: Container[Scheme],
    changeable: Changeable,
    homes: Mapping[Site, torch.device],
    visit: Visit,
) -> None:
    for site, moments in visit.moments.items():
        if not moments.finite:
            raise ThinbitError(f"{site.label}: its input holds NaN or inf on the calibration data. Check the batches.")
    heard = {site: moments for site, moments in visit.moments.items() if not moments.silent}

    @cache
    def factor_of(moments: Moments, sparse: bool, tied: bool) -> Factor:
        return moments.factor(together=RUN if sparse else 1, floor=TIED_FLOOR if tied else FLOOR)

    def fold_for(link: Link) -> Fold | None:
        readers, source = [site for site in link.readers if site in heard], link.source_site
        # Rows that share a scale must keep their sizes.
        if not readers or any(s.weights.cover in ("tensor", "block") for s in (source and wanted.get(source)) or ()):
            return None
        schemes = [scheme for site in readers for scheme in wanted[site]]
        schemes = [scheme for scheme in schemes if scheme in likely] or schemes
        moments = heard[readers[0]]
        with torch.autocast(visit.device.type, enabled=False):
            return choose_fold(link, factor_of(moments, schemes[0].weights.sparse, False), moments.peaks, schemes)

    if changeable and not is_linear(visit.block):
        probe = Probe(visit)
        result.notes += [] if probe.complete else [NOT_FOLDED]
        folds = [fold for link in probe.links(changeable) if (fold := fold_for(link))]
        if folds and not probe.holds({fold.link: fold.scales for fold in folds}):
            folds = [fold for fold in folds if probe.holds({fold.link: fold.scales})]
        for fold in folds:
            result.folds.add(fold)
    with torch.autocast(visit.device.type, enabled=False):
        for site, moments in heard.items():
            result.tokens[site] = moments.tokens
            weight, columns = result.folds.weight(site).to(visit.device), result.folds.columns(site)
            for spec in dict.fromkeys(scheme.weights for scheme in wanted[site] if not scheme.weights.is_float):
                factor = factor_of(moments, spec.sparse, not all(map(is_linear, site.modules)))
                factor = factor if columns is None else factor.scaled(columns)
                result.store.put(site, round_weight(weight, spec, factor, site.weight.dtype), homes[site])


def _names(sites: Sequence[Site]) -> str:
    return sites[0].label if len(sites) == 1 else f"{sites[0].label} and {len(sites) - 1} more"
