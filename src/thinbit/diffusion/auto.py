"""The scheme "auto": the autotuner's stages on recorded denoising steps, with the fused step attached to verify."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from thinbit.autotune.arguments import check_batches, open_sites
from thinbit.autotune.capture import Usage, dtype_of
from thinbit.autotune.job import Job, Size
from thinbit.autotune.options import Option
from thinbit.autotune.pipeline import Analysis, Candidates, Decision, analyze, solve_and_verify
from thinbit.autotune.search import is_faster
from thinbit.autotune.subject import Clock
from thinbit.autotune.verify import Verified
from thinbit.diffusion.attach import Switches, attention_refusal, has_fused_step
from thinbit.diffusion.attention import FP8
from thinbit.diffusion.images import STEPS, spread
from thinbit.diffusion.target import joined_sites
from thinbit.diffusion.trials import Denoiser, Outcome, Trial
from thinbit.errors import ThinbitError
from thinbit.formats.schemes import Scheme
from thinbit.kernels.quantize.dispatch import encode
from thinbit.measure.batches import Batch
from thinbit.measure.cache import Shape
from thinbit.measure.divergence import Relative
from thinbit.measure.modes import measuring
from thinbit.measure.timing import microseconds
from thinbit.nn.sites import Site
from thinbit.quantization.calibrate import Calibration

BUDGET = 0.05
SCHEMES = {"cpu": ("int8", "int8+int8"), "cuda": ("int8", "int8+int8", "fp8+fp8", "fp8+fp8:fast")}
"""Steps have thousands of rows, where only 8-bit GEMMs gain. int8 weights serve FLUX's modulation, with one row."""
QUANTIZED_ATTENTION = {"fp8": "FP8 attention", "8bit": "8-bit attention"}
"""The faster one first."""
FIT_STEPS, HELD_OUT_STEPS = 6, 16
PROMPT_ONLY = (".attn2.to_k", ".attn2.to_v")
FUSED_ACTIVATIONS = ("fp8", "int8")
"""What the fused step's kernels can quantize their outputs to: these formats, with a scale for each row."""
QUANTIZES_OWN_INPUT = (".to_out.0", ".to_add_out", ".linear")
"""Even in the fused step, what follows attention, and FLUX's modulation, needs a kernel to quantize its input."""


@dataclass(frozen=True)
class Steps:
    fit: list[Batch]
    held_out: list[Batch]
    timed: list[Batch]
    """Of one image, in their order."""

    @classmethod
    def of(cls, images: Sequence[Sequence[Batch]]) -> "Steps":
        """Whole images are held out, the last among them. Of a single image, every other step is."""
        if len(images) == 1:
            fit, held_out = list(images[0][::2]), list(images[0][1::2])
        else:
            fit = [step for image in images[-2::-2] for step in image]
            held_out = [step for image in images[::-2] for step in image]
        return cls(spread(fit, FIT_STEPS), spread(held_out, HELD_OUT_STEPS), spread(images[0], STEPS))


def search(
    transformer: nn.Module,
    sites: Sequence[Site],
    steps: Steps,
    switches: Switches,
    *,
    schemes: Sequence[Scheme],
    budget: float,
    clock: Clock,
) -> tuple[Analysis, Decision, Switches]:
    """Leaves the transformer as it found it: in float, and with its own forward."""
    fused = switches.fuse and has_fused_step(transformer)
    for site in sites:
        if fused and site.reason is None and site.name.endswith(PROMPT_ONLY):
            site.reason = "runs once for each image, not at every step"
    tunable, device = open_sites(transformer, sites)
    subject = Denoiser(transformer, device, Relative(), clock)
    job = Job(
        subject=subject,
        sites=sites,
        siblings=joined_sites(tunable) if fused or switches.compile else [],
        schemes=schemes,
        size=Size(transformer, tunable),
        workload=functools.partial(subject.run, steps.timed[0]),
        fit=steps.fit,
        held_out=steps.held_out,
        reached=set(tunable),
    )
    if (fused or switches.compile) and device.type == "cuda":
        job = replace(job, revise=_without_quantizing_inputs(device))
    with measuring(transformer, device):
        check_batches(subject, steps.fit + steps.held_out, ())
        analysis = analyze(job, estimate_errors=math.isfinite(budget))
        trials, candidates = _trials(subject, analysis, switches, budget)
    outcomes = subject.benchmark(trials, job.verifying, steps.timed)
    subject.calibration = Calibration()  # frees the quantized weights

    baseline = trials[0]
    winner, notes = _winner(outcomes, baseline, budget)
    chosen = Verified(winner.assignment, outcomes[winner].error)
    decision = Decision(chosen, candidates, outcomes[winner].seconds, outcomes[baseline].seconds, notes)
    return analysis, decision, winner.switches


def _trials(subject: Denoiser, analysis: Analysis, switches: Switches, budget: float) -> tuple[list[Trial], Candidates]:
    """Float comes first. Quantized attention uses up part of the budget, so the first that fits gets its own search."""
    others = [replace(switches, attention=name) for name in QUANTIZED_ATTENTION if switches.attention == "auto"]
    trials = []
    plans: dict[str, Verified] = {}
    bias: float | None = 1.0
    notes = []
    for variant in (switches, *(each for each in others if attention_refusal(subject.model, each) is None)):
        subject.switches, asked = variant, variant is switches
        floor = subject.error({}, analysis.job.verifying).upper
        if not asked and variant.attention == "fp8" and FP8 not in subject.attention_backends:
            continue  # its sequences are too short
        if asked or floor <= budget:
            trials.append(Trial({}, variant))
        if floor > budget:
            notes.append(_over_budget(variant, floor, budget, asked=asked))
            continue
        found = solve_and_verify(analysis, budget)
        trials += [Trial(plan.assignment, variant) for plan in found.plans.values()]
        plans |= found.plans
        if not asked:
            break
        bias = found.bias
    return trials, Candidates(plans, budget, bias, notes)


def _over_budget(switches: Switches, error: float, budget: float, *, asked: bool) -> str:
    """The note for a step whose error is too high even with float layers."""
    if switches.attention not in QUANTIZED_ATTENTION:
        return f"Rounding in the float step alone gives an error of up to {error:.3g}, over the budget."
    if asked:
        raise ThinbitError(
            f"attention: '{switches.attention}' alone gives an error of up to {error:.3g}, over the budget of "
            f"{budget:g}. Raise the budget, or leave attention at 'auto'."
        )
    return f"{QUANTIZED_ATTENTION[switches.attention]} was left out: alone it gives an error of up to {error:.3g}."


def _winner(outcomes: Mapping[Trial, Outcome], baseline: Trial, budget: float) -> tuple[Trial, list[str]]:
    inside = [trial for trial, outcome in outcomes.items() if trial is not baseline and outcome.error <= budget]
    if not inside:
        return baseline, ["Kept float: no faster plan was found inside the budget."]
    best = min(inside, key=lambda trial: outcomes[trial].seconds)
    if not is_faster(outcomes[best].seconds, outcomes[baseline].seconds):
        speed = outcomes[baseline].seconds / outcomes[best].seconds
        return baseline, [f"Kept float: the best plan inside the budget is not faster ({speed:.2f}x float's speed)."]
    losers = ({trial.switches.attention for trial in inside} - {best.switches.attention}) & QUANTIZED_ATTENTION.keys()
    return best, [
        f"{QUANTIZED_ATTENTION[name]} was left out: inside the budget, the step is faster without it."
        for name in losers
    ]


def _without_quantizing_inputs(device: torch.device) -> Callable[[Site, Usage, Option], Option]:
    """A layer's own time includes quantizing its input, which the fused step does in the kernel that makes it."""

    @functools.cache
    def quantizing_time(shape: Shape, format: str) -> float:
        x = torch.ones(shape.rows, shape.in_features, dtype=dtype_of(shape), device=device)
        return microseconds([functools.partial(encode, x, format)], device)

    def revise(site: Site, usage: Usage, option: Option) -> Option:
        activations = str(option.kind.scheme.activations)
        if activations not in FUSED_ACTIVATIONS or site.name.endswith(QUANTIZES_OWN_INPUT):
            return option
        saved = sum(count * quantizing_time(shape, activations) for shape, count in usage.items())
        return replace(option, microseconds=option.microseconds - min(saved, option.microseconds / 2))

    return revise
