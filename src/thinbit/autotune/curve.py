"""What a report shows beside the plan: other plans, measured whole, and every option's estimated error."""

import decimal
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from thinbit.autotune.options import Kind
from thinbit.autotune.pipeline import Analysis, Decision, solve_and_verify
from thinbit.autotune.search import Assignment, Space
from thinbit.autotune.verify import Verified, measure_error, time_plans
from thinbit.kernels.gemm.cpu.entries import GROUPED, INT16
from thinbit.kernels.gemm.titles import title
from thinbit.measure.cache import Entry
from thinbit.nn.fuse import sibling_sites
from thinbit.progress import bar

ERROR_SHARES = (1.0, 0.3, 0.1, 0.03, 0.01)
"""The other budgets, as shares of the fastest plan's predicted error."""
SIZE_SHARES = (1.0, 0.96, 0.9, 0.8)
"""Of the most bytes that can be saved."""
SECONDS_EACH = 3.0
"""For timing each plan."""
Role = Literal["float", "uniform", "mixed", "chosen"]


@dataclass(frozen=True)
class Point:
    role: Role
    label: str
    error: float
    speed: float
    """Over float's, timed in turns with it."""
    bytes: int
    arguments: Mapping[str, object] = field(default_factory=dict)
    """What to tune with to get this plan, or one like it."""


@dataclass(frozen=True)
class Findings:
    points: list[Point]
    errors: dict[str, dict[str, float]]
    """{layer: {scheme: the estimated error at the output if only this layer had it}}."""
    shapes: list[Entry]
    power: int
    """Errors add up in this power of the metric."""
    unmeasured: int
    """Other plans, for which time ran out."""


@dataclass(frozen=True)
class Other:
    """A plan that was not chosen."""

    role: Role
    label: str
    arguments: Mapping[str, object]
    assignment: Assignment | None = None
    budget: float | None = None
    """Without an assignment, the plan is whichever the autotuner finds for this."""


def survey(analysis: Analysis, decision: Decision, share: float = 1.0) -> Findings:
    """The model must be float, and the analysis needs `every_option`. Plans get `share` of a given budget."""
    job, space, chosen = analysis.job, analysis.space, decision.chosen
    subject, tuned_seconds, float_seconds = job.subject, decision.seconds, decision.float_seconds
    assert tuned_seconds and float_seconds
    tuned = Point("chosen", "chosen", chosen.error, float_seconds / tuned_seconds, job.size.bytes_of(chosen.assignment))
    shown = [chosen.assignment]

    def measured(other: Other) -> Iterator[Point]:
        if other.assignment is None:
            plan = solve_and_verify(analysis, other.budget).plans.get("mixed")
            if plan is None or plan.assignment in shown:
                return
        elif other.assignment == chosen.assignment:
            yield replace(tuned, role=other.role, label=other.label)
            return
        else:
            plan = Verified(other.assignment, measure_error(job, other.assignment).value)
        shown.append(plan.assignment)
        rounds = time_plans(job, {"plan": plan.assignment}, SECONDS_EACH)
        speed = rounds.seconds("float") / rounds.seconds("plan")
        yield Point(other.role, other.label, plan.error, speed, job.size.bytes_of(plan.assignment), other.arguments)

    points = [Point("float", "float", 0.0, 1.0, job.size.float_bytes)]
    if chosen.assignment:
        points.append(tuned)
    others = list(_others(analysis, decision, share))
    with bar("Measuring other plans for the report", len(others)) as advance:
        longest = 0.0
        while others and subject.clock.left() > longest:
            start = time.monotonic()
            points += measured(others.pop(0))
            longest = max(longest, time.monotonic() - start)
            advance()
    errors: dict[str, dict[str, float]] = {site.name: {} for site in space.menus}
    for site, menu in space.menus.items():
        for kind, option in menu.options.items():
            error = option.error_at_output(decision.candidates.bias or 1.0, subject.metric.power)
            if error is not None:
                errors[site.name].setdefault(_name(kind), error)
    return Findings(points, errors, analysis.stopwatch.entries(), subject.metric.power, len(others))


def _others(analysis: Analysis, decision: Decision, share: float) -> Iterator[Other]:
    """Each scheme on every layer. Then the plans for other budgets, or the best of other sizes under a cap."""
    job, space = analysis.job, analysis.space
    siblings = sibling_sites(job.subject.model, list(space.menus))
    free = Space(space.menus, siblings, math.inf)
    for assignment in free.uniform():
        kind = next(iter(assignment.values())).kind
        yield Other("uniform", _name(kind), {"scheme": kind.scheme, "budget": math.inf}, assignment)
    if not job.size.must_shrink:
        most_error = free.error(free.best(math.inf) or {}) * (decision.candidates.bias or 1.0)
        errors = [(most_error * each) ** (1 / job.subject.metric.power) for each in ERROR_SHARES]
        for budget in (_rounded_up(error / share) for error in errors if error > 0):
            yield Other("mixed", "mixed", {"budget": budget}, budget=budget * share)
        return
    most = space.most_saved_bytes()
    mixed = [Space(space.menus, siblings, -most * each).most_accurate() for each in SIZE_SHARES]
    for index, plan in enumerate(mixed):
        if plan and plan not in (decision.chosen.assignment, *mixed[:index], *free.uniform()):
            if job.size.bits is None:
                yield Other("mixed", "mixed", {"max_size": job.size.bytes_of(plan)}, plan)
            else:
                yield Other("mixed", "mixed", {"bits": _rounded_up(job.size.bits_of(plan) or 0, 3)}, plan)


def _rounded_up(value: float, digits: int = 2) -> float:
    return float(decimal.Context(digits, decimal.ROUND_CEILING).create_decimal(value))


def _name(kind: Kind) -> str:
    """It names a kernel that rounds further, unless that keeps 16 bits."""
    if kind.rounding_kernel is None or kind.rounding_kernel in (INT16.name, GROUPED.name):
        return str(kind.scheme)
    return f"{kind.scheme}, {title(kind.rounding_kernel)}"
