"""Calibration: for each block, AWQ or SmoothQuant scales and then GPTQ or YAQA. The float model is only read."""

import enum
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError
from thinbit.formats.encoded import Encoded
from thinbit.formats.encoding import encode_weight
from thinbit.formats.schemes import Scheme, Spec
from thinbit.formats.stacked import Stacked
from thinbit.measure.batches import Batch
from thinbit.measure.divergence import Metric
from thinbit.measure.modes import evaluating, layer_by_layer, uncompiled
from thinbit.nn.quantize import Changes, Choice, apply
from thinbit.nn.sites import Site, is_linear
from thinbit.progress import bar
from thinbit.quantization import fisher
from thinbit.quantization.blocks import BlockRunner, Visit, is_layer
from thinbit.quantization.experts import ExpertInputs
from thinbit.quantization.fisher import Fisher, NoGradient
from thinbit.quantization.gptq import RUN, quantize_weight
from thinbit.quantization.hessian import DAMPING, Cholesky, Hessian
from thinbit.quantization.scaling import Scaling, Scalings, choose_scaling
from thinbit.quantization.scaling_sites import Changeable, Probe, ScalingGroup
from thinbit.quantization.store import Store
from thinbit.quantization.yaqa import plan_stages

TIED_DAMPING = 1.0
"""For a weight that is also an embedding. A lookup sees each value's own error, which GPTQ makes larger."""
FOLDED_INTO = "folded into the layers before"
"""Stored plans are searched for these words."""
FOLDED = "Folding rescales channels, so an adapter trained on the float model needs fold=False, or --no-fold."
NOT_FOLDED = "Blocks with a part that the first batch did not run have no scales folded."
FROM_THE_START = "The model's blocks are not a plain chain, so calibration ran it from the start for each of them."
TWO_SIDED = "Rounded against the model's output, with two-sided Hessians."
ONE_SIDED = "Rounded against each layer's own output, not the model's, since {}"


class Skipped(enum.StrEnum):
    """Why calibration left some layers to round-to-nearest."""

    OUT_OF_TIME = "time ran out"
    NO_INPUT = "the batches gave them no input, or only zeros"


@dataclass(frozen=True)
class Distilled:
    """Values that were trained together, and so hold for one plan alone."""

    weights: dict[Site, Encoded]
    floats: dict[nn.Parameter, Tensor]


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
    rare_experts: dict[Site, int] = field(default_factory=dict)
    """How many of a layer's experts got fewer tokens than they have input channels."""
    cut_short: bool = False
    distilled: Distilled | None = None

    def weight(self, site: Site, spec: Spec, *, search: bool = True) -> Encoded:
        """What was not calibrated is rounded to nearest."""
        if self.distilled:
            return self.distilled.weights[site]
        if (found := self.store.get(site, spec)) is None:
            weight = self.folds.weight(site) if self.folds.needed_by([site]) else site.weight
            found = encode_weight(weight if spec.format.element else weight.to(site.weight.dtype), spec, search=search)
            self.store.put(site, found, weight.device)
        return found

    def apply(self, choices: Mapping[Site, Choice]) -> None:
        apply(choices, self.weight, self.float_changes(choices))

    def float_changes(self, quantized: Iterable[Site]) -> Changes:
        return self.distilled.floats.items() if self.distilled else self.folds.float_changes(quantized)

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
        if few := [site for site in seen if not site.stacks and self.tokens[site] < site.shape[1]]:
            notes.append(f"Saw fewer tokens than input channels, so more data would help: {_names(few)}.")
        if rare := sum(self.rare_experts.get(site, 0) for site in seen):
            share = f"{rare} of {sum(site.shape[0] for site in seen if site.stacks)} experts"
            notes.append(f"{share} got fewer tokens than input channels, and lean on a prior. More data would help.")
        unseen = [site for site in sites if self.skipped and site not in self.tokens]
        if layers := [site for site in unseen if not site.is_table]:
            notes.append(f"Quantized without data, since {self.skipped}: {_names(layers)}.")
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
    metric: Metric | None = None,
    gradients_in_time: Callable[[], bool] = lambda: True,
) -> Calibration:
    """Quantizes each site for each of its schemes.

    Scales may be folded into the `changeable` modules. They are chosen for a site's `likely` schemes, if it has any.
    With a `metric`, the Hessians are two-sided, which takes a backward pass through the whole model for each batch.
    """
    wanted = {site: schemes for site, schemes in wanted.items() if not site.is_table}
    result, gradients = Calibration(), Fisher()
    homes = {site: site.weight.device for site in wanted}
    size = sum(site.size for site in wanted)
    with evaluating(model), uncompiled(), layer_by_layer():
        if metric and wanted:
            try:
                gradients = fisher.measure(model, list(wanted), batches, metric, gradients_in_time)
                result.cut_short = not gradients_in_time()
                why = f"{Skipped.OUT_OF_TIME}." if result.cut_short else "no gradient reached a layer."
                result.notes.append(TWO_SIDED if gradients.outputs else ONE_SIDED.format(why))
            except NoGradient as error:
                result.notes.append(ONE_SIDED.format(f"the backward pass failed: {error}"))
        runner = BlockRunner(model, list(wanted), batches, device, gradients.importance)
        with bar("Calibrating", size) as advance:
            finish = partial(_calibrate_block, result, wanted, likely, changeable, homes, gradients)
            runner.run(finish, advance, in_time)
    result.skipped = Skipped.OUT_OF_TIME if runner.pending and not in_time() else Skipped.NO_INPUT
    result.cut_short |= result.skipped is Skipped.OUT_OF_TIME
    if not runner.is_caching:
        result.notes.append(FROM_THE_START)
    return result


def changeable_modules(model: nn.Module, sites: Sequence[Site], skipped: Iterable[nn.Module]) -> Changeable:
    """The float linear layers and norms that share no parameter, each with its site if it has one."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    float_sites = {site.owner: site for site in sites if is_linear(site.owner) and not (site.reason or site.quantized)}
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
    gradients: Fisher,
    visit: Visit,
) -> None:
    for site, seen in (visit.hessians | visit.experts).items():
        if not seen.is_finite:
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

    if changeable and not is_layer(visit.block):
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
            stages = plan_stages(gradients.take_outputs(site), site.weight, result.folds.rows(site))
            for spec in _specs(wanted[site]):
                factor = cholesky(hessian, sparse=spec.sparse, tied=not all(map(is_layer, site.modules)))
                factor = factor if columns is None else factor.scaled(columns)
                result.store.put(site, quantize_weight(weight, spec, factor, site.weight.dtype, stages), homes[site])
        for site, inputs in visit.experts.items():
            if not inputs.is_zero:
                _calibrate_experts(result, inputs, _specs(wanted[site]), gradients.take_outputs(site), homes[site])


def _calibrate_experts(
    result: Calibration, inputs: ExpertInputs, specs: Sequence[Spec], outputs: Sequence[Hessian], home: torch.device
) -> None:
    site = inputs.site
    result.tokens[site] = inputs.tokens
    result.rare_experts[site] = sum(count < site.stacks[0].shape[2] for count in inputs.counts())
    for stack in site.stacks:
        stages = plan_stages(outputs, stack.weight, None) if stack is site.stacks[-1] else None
        matrices: dict[Spec, list[Encoded]] = {spec: [] for spec in specs}
        for weight, hessian in zip(stack.weight, inputs.hessians(stack), strict=True):
            factors = {sparse: hessian.cholesky(together=RUN if sparse else 1) for sparse in {s.sparse for s in specs}}
            values = weight.to(inputs.device, torch.float32)
            for spec, done in matrices.items():
                done.append(quantize_weight(values, spec, factors[spec.sparse], weight.dtype, stages))
        for done in matrices.values():
            result.store.put(stack, Stacked.of(len(done), done), home)


def _specs(schemes: Iterable[Scheme]) -> list[Spec]:
    return list(dict.fromkeys(scheme.weights for scheme in schemes if not scheme.weights.is_float))


def _names(sites: Sequence[Site]) -> str:
    return sites[0].label if len(sites) == 1 else f"{sites[0].label} and {len(sites) - 1} more"
