"""What a report shows beside the plan: other plans, measured whole, and every option's estimated error."""

import decimal
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from thinbit.autotune.options import Kind
from thinbit.autotune.pipeline import Analysis, Decision
from thinbit.autotune.search import Assignment, Space
from thinbit.autotune.verify import AIM, measure_error, time_plans
from thinbit.kernels.gemm.cpu.entries import GROUPED, INT16
from thinbit.kernels.gemm.titles import title
from thinbit.measure.cache import Entry
from thinbit.nn.fuse import sibling_sites
from thinbit.progress import bar

ERROR_SHARES = (1.0, 0.3, 0.1, 0.03, 0.01)
"""Of the fastest plan's predicted error."""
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


def survey(analysis: Analysis, decision: Decision, share: float = 1.0) -> Findings:
    """The model must be float, and the analysis needs `every_option`. Plans get `share` of a given budget."""
    job, space, chosen = analysis.job, analysis.space, decision.chosen
    subject, tuned_seconds, float_seconds = job.subject, decision.seconds, decision.float_seconds
    assert tuned_seconds and float_seconds

    def point(role: Role, label: str, assignment: Assignment) -> Point:
        size = job.size.float_bytes - Space.saved_bytes(assignment)
        if assignment == chosen.assignment:
            return Point(role, label, chosen.error, float_seconds / tuned_seconds, size)
        error, rounds = measure_error(job, assignment), time_plans(job, {"plan": assignment}, SECONDS_EACH)
        arguments: dict[str, object]
        if role == "uniform":
            arguments = {"scheme": next(iter(assignment.values())).kind.scheme, "budget": math.inf}
        elif not job.size.must_shrink:
            arguments = {"budget": _rounded_up(error.upper / share / AIM)}
        elif job.size.bits is None:
            arguments = {"max_size": size}
        else:
            arguments = {"bits": _rounded_up(job.size.bits_of(assignment) or 0, 3)}
        return Point(role, label, error.value, rounds.seconds("float") / rounds.seconds("plan"), size, arguments)

    points = [Point("float", "float", 0.0, 1.0, job.size.float_bytes)]
    if chosen.assignment:
        points.append(point("chosen", "chosen", chosen.assignment))
    others = list(_others(subject.model, space, chosen.assignment))
    with bar("Measuring other plans for the report", len(others)) as advance:
        longest = 0.0
        while others and subject.clock.left() > longest:
            start = time.monotonic()
            points.append(point(*others.pop(0)))
            longest = max(longest, time.monotonic() - start)
            advance()
    errors: dict[str, dict[str, float]] = {site.name: {} for site in space.menus}
    for site, menu in space.menus.items():
        for kind, option in menu.options.items():
            error = option.error_at_output(decision.candidates.bias or 1.0, subject.metric.power)
            if error is not None:
                errors[site.name].setdefault(_name(kind), error)
    return Findings(points, errors, analysis.stopwatch.entries(), subject.metric.power, len(others))


def _others(model: nn.Module, space: Space, chosen: Assignment) -> Iterator[tuple[Role, str, Assignment]]:
    """Each scheme on every layer. Then the fastest plans for other budgets, or the best of other sizes under a cap."""
    menus = space.menus
    siblings = sibling_sites(model, list(menus))
    free = Space(menus, siblings, math.inf)
    for assignment in free.uniform():
        yield "uniform", _name(next(iter(assignment.values())).kind), assignment
    if space.spare_bytes < 0:
        most = space.most_saved_bytes()
        mixed = [Space(menus, siblings, -most * share).most_accurate() for share in SIZE_SHARES]
    else:
        most_error = free.error(free.best(math.inf) or {})
        mixed = [free.best(most_error * share) for share in ERROR_SHARES]
    for index, plan in enumerate(mixed):
        if plan and plan not in (chosen, *mixed[:index], *free.uniform()):
            yield "mixed", "mixed", plan


def _rounded_up(value: float, digits: int = 2) -> float:
    return float(decimal.Context(digits, decimal.ROUND_CEILING).create_decimal(value))


def _name(kind: Kind) -> str:
    """It names a kernel that rounds further, unless that keeps 16 bits."""
    if kind.rounding_kernel is None or kind.rounding_kernel in (INT16.name, GROUPED.name):
        return str(kind.scheme)
    return f"{kind.scheme}, {title(kind.rounding_kernel)}"
