"""The autotuner's stages in order: capture, time, sensitivity, solve, verify. They leave the model in float.

`analyze` runs the first three, whose results hold for any budget. `solve_and_verify` runs the last two.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from thinbit.autotune import explain, sensitivity
from thinbit.autotune.capture import capture
from thinbit.autotune.job import Job
from thinbit.autotune.options import Menu, Option, size_options, time_options
from thinbit.autotune.search import Space, choices_of
from thinbit.autotune.stopwatch import Stopwatch
from thinbit.autotune.verify import Verified, Verifier, measure_error
from thinbit.errors import ThinbitError
from thinbit.measure.batches import blaming
from thinbit.measure.device import name_of
from thinbit.measure.modes import measuring
from thinbit.nn.plan import Plan, Result, describe_site
from thinbit.nn.sites import Site, model_bytes
from thinbit.progress import bar
from thinbit.quantization.calibrate import Calibration, calibrate
from thinbit.quantization.distill import distill
from thinbit.quantization.effort import Effort
from thinbit.quantization.reuse import Kept

GRADIENT_SHARE, CALIBRATION_SHARE, DISTILLATION_SHARE = 0.35, 0.55, 0.94
"""Each stage ends at this share of the time limit."""
NOT_DISTILLED = "Distillation was dropped, since it did not verify better."


@dataclass(frozen=True)
class Analysis:
    job: Job
    stopwatch: Stopwatch
    menus: dict[Site, Menu]
    """Everything that was timed."""
    space: Space
    """The options that plans can use, with their times and errors."""
    estimated: bool
    """If not, every option's error counts as zero."""
    reasons: dict[Site, str | None]
    """Why a site stays in float whatever the budget, if it does."""
    cut_short: bool


@dataclass(frozen=True)
class Candidates:
    """Plans that passed verification, and are yet to be benchmarked end to end."""

    plans: dict[str, Verified]
    """The "mixed" one, the "uniform" one, both or neither."""
    budget: float | None
    """None if the size cap overruled it."""
    bias: float | None
    """Measured error over predicted. None if nothing was predicted."""
    notes: list[str]


@dataclass(frozen=True)
class Decision:
    chosen: Verified
    candidates: Candidates
    seconds: float | None
    """None if nothing was timed."""
    float_seconds: float | None
    notes: list[str]
    calibration: Calibration | None = None
    """The chosen plan's own, if it has one."""


def analyze(job: Job, *, estimate_errors: bool = True, every_option: bool = False) -> Analysis:
    """Without a budget there is no need to `estimate_errors`.

    `every_option` also calibrates and estimates the options that no plan could use, for a report.
    """
    subject = job.subject
    stopwatch = Stopwatch(subject.device, subject.clock, job.fused_step)
    with measuring(subject.model, subject.device):
        with bar("Capturing shapes"), blaming("workload" if job.own_workload else "inputs"):
            usage = capture(job.workload, [site for site in job.sites if site.reason is None])
        if job.fused_step:
            job.fused_step.apply_to(usage)

        if job.file_bytes:
            menus = size_options(usage, job.schemes, job.file_bytes)
        else:
            size = job.size
            menus = time_options(usage, job.schemes, stopwatch, as_stored=size.as_stored, must_shrink=size.must_shrink)
        menus = {site: menu.revised(partial(job.revise, site, usage[site])) for site, menu in menus.items()}
        reached = {site: menu for site, menu in menus.items() if site in job.reached}
        experts = [site for site in reached if site.stacks and job.experts_alike]
        space = Space(reached, [*job.siblings, experts], job.size.spare_bytes)
        if space.most_saved_bytes(estimated=False) + space.spare_bytes < 0:
            raise ThinbitError(explain.why_too_large(space, job.size, ran_out=stopwatch.ran_out, estimated=False))

        offered = space.options()
        wanted = {site: list(menu.options.values()) for site, menu in reached.items()} if every_option else offered
        if estimate_errors:
            _calibrate(job, space, wanted, offered)
            estimates = sensitivity.estimate(subject, {site: wanted.get(site, []) for site in reached}, job.fit)
            space = space.with_errors(estimates.errors, without=estimates.unseen)
        else:
            estimates = sensitivity.Estimates({option: 0.0 for own in wanted.values() for option in own}, set())
            space = space.with_errors(estimates.errors).fastest_only()
            _calibrate(job, space, wanted, offered)

    reasons = {
        site: explain.why_layer_is_float(site, job, usage, menus.get(site), offered.get(site), estimates)
        for site in job.sites
    }
    cut_short = stopwatch.ran_out or subject.clock.left(sensitivity.TIME_SHARE) <= 0
    return Analysis(job, stopwatch, menus, space, estimate_errors, reasons, cut_short)


def solve_and_verify(analysis: Analysis, budget: float | None, *, cap_first: bool = False) -> Candidates:
    """With `cap_first`, a budget that no plan of the capped size can meet is given up."""
    job, space = analysis.job, analysis.space
    verifier = Verifier(job, space, math.inf if budget is None else budget)
    plans = {} if budget is None else verifier.inside_budget()
    notes = []
    if job.size.must_shrink and not plans:
        closest = verifier.most_accurate() if budget is None or cap_first else None
        if closest is None:
            ran_out = analysis.cut_short or job.subject.clock.left() <= 0
            raise ThinbitError(explain.why_too_large(space, job.size, ran_out=ran_out))
        missed = "" if budget is None else f"No plan of this size is inside the budget of {budget:g}. "
        notes.append(f"{missed}This is the most accurate plan that fits.")
        plans, budget = {"mixed": closest}, None
    return Candidates(plans, budget, verifier.bias if analysis.estimated else None, notes)


def distil_chosen(analysis: Analysis, decision: Decision) -> Decision:
    """At the best effort, lowers the chosen plan's error further, and verifies it again."""
    job, chosen, budget = analysis.job, decision.chosen, decision.candidates.budget
    subject = job.subject
    if job.effort is not Effort.best or job.calibration is None or not chosen.assignment:
        return decision
    choices, seconds = choices_of(chosen.assignment), partial(subject.clock.left, DISTILLATION_SHARE)
    result = distill(
        subject.model, subject.calibration, choices, job.calibration, subject.metric, job.foldable, seconds
    )
    if result.distilled is None:
        return replace(decision, calibration=result)
    with subject.using(result):
        error = measure_error(job, chosen.assignment)
    if error.value < chosen.error and (budget is None or error.upper <= budget):
        return replace(decision, chosen=Verified(chosen.assignment, error.value), calibration=result)
    return replace(decision, notes=[*decision.notes, NOT_DISTILLED])


def write_plan(analysis: Analysis, decision: Decision) -> Plan:
    """Describes the model once the decision is applied."""
    job, chosen, candidates = analysis.job, decision.chosen, decision.candidates
    subject = job.subject
    lost = bool(candidates.plans) and not chosen.assignment
    not_chosen = "the whole model was not faster" if lost else "its gain is not worth its error"
    rows = []
    for site in job.sites:
        menu = analysis.menus.get(site)
        row = replace(describe_site(site), float_microseconds=menu.float_microseconds if menu else None)
        if option := chosen.assignment.get(site):
            error = option.error_at_output(candidates.bias, subject.metric.power)
            rows.append(replace(row, microseconds=option.microseconds, error=error))
        else:
            rows.append(replace(row, microseconds=row.float_microseconds, reason=analysis.reasons[site] or not_chosen))
    if job.file_bytes:
        rows = [replace(row, microseconds=None, float_microseconds=None) for row in rows]
    result = Result(
        device=name_of(subject.device),
        metric=subject.metric.name,
        budget=_finite(candidates.budget),
        error=_finite(chosen.error),
        seconds=decision.seconds,
        float_seconds=decision.float_seconds,
        bytes=model_bytes(subject.model),
        float_bytes=job.size.float_bytes,
        kernels_timed=analysis.stopwatch.timed,
    )
    notes = analysis.stopwatch.notes()
    if not job.held_out:
        notes.append("The input that chose the plan also verified it. Give two or more batches to hold one out.")
    if analysis.cut_short:
        notes.append("The time limit cut the search short. Raise it to get further. Timings so far are cached.")
    return Plan(tuple(rows), result, (*notes, *candidates.notes, *decision.notes))


def _calibrate(
    job: Job, space: Space, wanted: Mapping[Site, Sequence[Option]], offered: Mapping[Site, Sequence[Option]]
) -> None:
    if job.calibration is None:
        return
    # A uniform plan gives a scheme to every layer, even to one that gains nothing from it.
    used = {option.kind.scheme for options in wanted.values() for option in options}
    schemes = {site: [k.scheme for k in menu.options if k.scheme in used] for site, menu in space.menus.items()}
    subject, schemes = job.subject, {site: own for site, own in schemes.items() if own}
    likely = {option.kind.scheme for options in offered.values() for option in options}
    best = job.effort is Effort.best
    settings = (sorted(map(str, likely)), len(job.foldable), subject.metric.name if best else None)
    kept = Kept(subject.model, schemes, job.calibration, settings) if job.keeps_calibration else None
    if kept and (earlier := kept.read(job.sites)):
        subject.calibration = earlier
        return
    subject.calibration = calibrate(
        subject.model,
        schemes,
        job.calibration,
        job.foldable,
        in_time=lambda: subject.clock.left(CALIBRATION_SHARE) > 0,
        likely=likely,
        metric=subject.metric if best else None,
        gradients_in_time=lambda: subject.clock.left(GRADIENT_SHARE) > 0,
    )
    if kept:
        kept.write(subject.calibration)


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
