"""What a report shows beside the plan: other plans, measured whole, and every option's estimated error."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torch import nn

from thinbit.autotune.options import Kind
from thinbit.autotune.pipeline import Analysis, Decision
from thinbit.autotune.search import Assignment, Space
from thinbit.autotune.verify import measure_error, time_plans
from thinbit.measure.cache import Entry
from thinbit.nn.fuse import sibling_sites
from thinbit.progress import bar

ERROR_SHARES = (1.0, 0.3, 0.1, 0.03, 0.01)
"""Of the fastest plan's predicted error."""
SIZE_SHARES = (1.0, 0.96, 0.9, 0.8)
"""Of the most bytes that can be saved."""
Role = Literal["float", "uniform", "mixed", "chosen"]


@dataclass(frozen=True)
class Point:
    role: Role
    label: str
    error: float
    speed: float
    """Over float's, timed in turns with it."""
    bytes: int


@dataclass(frozen=True)
class Findings:
    points: list[Point]
    errors: dict[str, dict[str, float]]
    """{layer: {scheme: the estimated error at the output if only this layer had it}}."""
    shapes: list[Entry]


def survey(analysis: Analysis, decision: Decision) -> Findings:
    """Runs before the decision is applied. The analysis needs `every_option`."""
    job, space, chosen = analysis.job, analysis.space, decision.chosen
    subject, tuned_seconds, float_seconds = job.subject, decision.seconds, decision.float_seconds
    assert tuned_seconds and float_seconds

    def point(role: Role, label: str, assignment: Assignment) -> Point:
        size = job.size.float_bytes - Space.saved_bytes(assignment)
        if assignment == chosen.assignment:
            return Point(role, label, chosen.error, float_seconds / tuned_seconds, size)
        error = measure_error(job, assignment).value
        seconds = time_plans(job, {"plan": assignment})
        return Point(role, label, error, seconds["float"] / seconds["plan"], size)

    points = [Point("float", "float", 0.0, 1.0, job.size.float_bytes)]
    if chosen.assignment:
        points.append(point("chosen", "chosen", chosen.assignment))
    others = list(_others(subject.model, space, chosen.assignment))
    with bar("Measuring other plans for the report", len(others)) as advance:
        for other in others:
            points.append(point(*other))
            advance()
    errors: dict[str, dict[str, float]] = {site.name: {} for site in space.menus}
    for site, menu in space.menus.items():
        for kind, option in menu.options.items():
            error = option.error_at_output(decision.candidates.bias or 1.0, subject.metric.power)
            if error is not None:
                errors[site.name][_name(kind)] = error
    return Findings(points, errors, analysis.stopwatch.entries())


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


def _name(kind: Kind) -> str:
    return f"{kind.scheme} on {kind.rounding_kernel}" if kind.rounding_kernel else str(kind.scheme)
