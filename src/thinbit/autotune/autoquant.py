"""`thinbit.autoquant`: the autotuner for any module, with plans benchmarked on its workload."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import nn

from thinbit.autotune import explain
from thinbit.autotune.arguments import check_numbers, make_job
from thinbit.autotune.pipeline import (
    Analysis,
    Candidates,
    Decision,
    analyze,
    distil_chosen,
    solve_and_verify,
    write_plan,
)
from thinbit.autotune.search import choices_of, is_faster, margin
from thinbit.autotune.verify import FLOAT, time_plans
from thinbit.errors import ThinbitError
from thinbit.measure import divergence
from thinbit.measure.batches import Workload
from thinbit.nn.plan import ATTRIBUTE, Plan


class _Default(float):
    """Tells a budget that was left out from the same number written down."""


BUDGET = _Default(divergence.BUDGET)


def autoquant(
    model: nn.Module,
    inputs: Iterable[Any] | Workload,
    *,
    budget: float | None = BUDGET,
    metric: str | Callable[[Any, Any], float] | None = None,
    workload: Workload | None = None,
    max_bytes: int | None = None,
    bits: float | None = None,
    calibration: Iterable[Any] | Workload | None = None,
    effort: str | None = None,
    fold: bool = True,
    time_limit: float | None = None,
    schemes: Iterable[str] | None = None,
    skip: Iterable[str] | str = (),
) -> Plan:
    """Finds the fastest scheme for each layer that keeps the model's error inside `budget`, and applies it in place.

    Args:
        inputs: Real batches, each a tensor, a tuple of arguments or a dict of keyword arguments. Half of them
            choose the plan and the other half verify it. Or a function that runs the model: its calls are recorded.
        budget: The most error allowed at the model's output. `math.inf` lifts it. None asks for the most accurate
            plan that fits `max_bytes` or `bits`. The default is 0.02, 0.002 for "cosine", or None with `bits`.
        metric: "kl", "relative", "cosine", or `function(float_output, output) -> error`. The default is mean KL in
            nats per token if the output has `logits`, 1 - cosine for a SentenceTransformer, and relative error
            otherwise. "cosine" takes the mean over the tokens of hidden states.
        workload: A function that runs the model the way it should be fast, if that differs from `inputs`.
        max_bytes: A cap on the size of the model's parameters and buffers. Meeting it comes before speed.
        bits: A cap on the mean bits for each weight of the layers that may be quantized, as stored, with scales.
        calibration: Other real batches, for calibration as in `quantize`. Lower error then buys speed.
        effort: As for `quantize`. "best" distils the plan once it is chosen.
        fold: As for `quantize`.
        time_limit: Seconds after which the search tries no more candidates. Verification still runs.
        schemes: The schemes to choose from. The default is those with fast kernels on the model's device.
        skip: Whole dotted names or globs of modules to leave in float.

    A model that `thinbit.optimize` has taken is measured as it then runs: compiled, and as CUDA graphs.
    If no plan is faster than float, the model stays in float and the plan says so. A call that fails leaves the
    model unchanged.
    """
    if budget is BUDGET and bits is not None:
        budget = None
    if budget is not None:
        check_numbers(budget=budget)
    elif max_bytes is None and bits is None:
        raise ThinbitError("budget: None asks for the most accurate plan of a size. Give bits or max_bytes with it.")
    job = make_job(
        model,
        inputs,
        metric=metric,
        workload=workload,
        max_bytes=max_bytes,
        bits=bits,
        calibration=calibration,
        effort=effort,
        fold=fold,
        time_limit=time_limit,
        schemes=schemes,
        skip=skip,
    )
    if budget is BUDGET:
        budget = job.subject.metric.default_budget
    analysis = analyze(job, estimate_errors=budget != math.inf)
    return apply_decision(analysis, decide(analysis, budget))


def decide(analysis: Analysis, budget: float | None, *, cap_first: bool = False) -> Decision:
    """Solves, verifies, and benchmarks the plans that pass against float. See `solve_and_verify`."""
    return distil_chosen(analysis, _choose(analysis, solve_and_verify(analysis, budget, cap_first=cap_first), budget))


def _choose(analysis: Analysis, candidates: Candidates, budget: float | None) -> Decision:
    job = analysis.job
    plans = candidates.plans
    if job.file_bytes:
        smallest = min(plans.values(), key=lambda plan: analysis.space.time(plan.assignment), default=FLOAT)
        return Decision(smallest, candidates, None, None, [] if plans else [explain.NO_SMALLER_PLAN])
    rounds = time_plans(job, {name: plan.assignment for name, plan in plans.items()})
    seconds = {name: rounds.seconds(name) for name in rounds.samples}

    fastest = min(plans, key=seconds.__getitem__, default="float")

    def is_beaten(name: str) -> bool:
        predicted = analysis.space.time(plans[name].assignment) - analysis.space.time(plans[fastest].assignment)
        needed = margin(plans[fastest].error, plans[name].error, job.subject.device)
        return rounds.saving(fastest, name, predicted / 1e6) >= needed

    tied = [name for name in plans if not is_beaten(name)]
    tied = [name for name in tied if job.size.must_shrink or is_faster(seconds[name], seconds["float"])]
    winner = min(tied, key=lambda name: (plans[name].error, seconds[name]), default=fastest)
    notes = []
    if budget is None and not job.size.must_shrink:
        notes.append("Kept float: it fits, and nothing is more accurate.")
    elif not job.size.must_shrink and not is_faster(seconds[winner], seconds["float"]):
        if plans:
            notes.append(explain.why_float_won(seconds["float"] / seconds[winner], job))
        else:
            notes.append(explain.why_no_plan(analysis.space, cut_short=analysis.cut_short))
        winner = "float"
    if winner not in (fastest, "float"):
        notes.append(f"The {fastest} plan was faster only within the noise, so this more accurate one was taken.")
    elif winner == "uniform" and "mixed" in plans:
        notes.append("One scheme for every layer was faster as a whole than each layer's own winner.")
    if seconds[winner] > seconds["float"]:
        cap = "bits" if job.size.bits else "max_bytes"
        notes.append(f"This plan is slower than float, which does not fit in {cap}.")
    return Decision(plans.get(winner, FLOAT), candidates, seconds[winner], seconds["float"], notes)


def apply_decision(analysis: Analysis, decision: Decision) -> Plan:
    """The only step that changes the model."""
    with applied(analysis, decision, lasting=True) as plan:
        return plan


@contextmanager
def applied(analysis: Analysis, decision: Decision, *, lasting: bool) -> Iterator[Plan]:
    """Unless it is `lasting`, the model's weights are float again after the block."""
    subject, assignment = analysis.job.subject, decision.chosen.assignment
    calibration, choices = decision.calibration or subject.calibration, choices_of(assignment)
    if lasting:
        calibration.apply(choices)
    with subject.using(calibration):
        quantized = nullcontext() if lasting else subject.trial(choices)()
    with quantized:
        plan = write_plan(analysis, decision)
        plan = replace(
            plan, notes=(*calibration.describe(assignment), *plan.notes), calibrated=calibration.reached(assignment)
        )
        setattr(subject.model, ATTRIBUTE, plan)
        yield plan
