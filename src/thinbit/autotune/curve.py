"""What a report shows beside the plan: other plans, measured whole, and every option's price."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from thinbit.autotune.options import Kind
from thinbit.autotune.search import Assignment, Space
from thinbit.autotune.tuning import Decision, Tuning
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


def survey(tuning: Tuning, decision: Decision) -> Findings:
    """Runs before the decision is applied. The tuning must have priced every option."""
    chosen, size = decision.chosen, lambda assignment: tuning.float_bytes - Space.saved_bytes(assignment)
    points = [Point("float", "float", 0.0, 1.0, tuning.float_bytes)]
    if chosen.assignment:
        speed = decision.float_seconds / decision.seconds
        points.append(Point("chosen", "chosen", chosen.error, speed, size(chosen.assignment)))
    others = list(_others(tuning, chosen.assignment))
    with bar("Measuring other plans for the report", len(others)) as advance:
        for role, label, assignment in others:
            if assignment == chosen.assignment:
                points.append(Point(role, label, chosen.error, points[1].speed, points[1].bytes))
            else:
                measured = tuning.measure(assignment)
                seconds = tuning.race({"plan": measured})
                points.append(Point(role, label, measured.error, seconds["float"] / seconds["plan"], size(assignment)))
            advance()
    scale, power = decision.bias or 1.0, tuning.subject.metric.power
    errors = {
        site.name: {
            _name(kind): (o.error * scale) ** (1 / power) for kind, o in menu.options.items() if o.error is not None
        }
        for site, menu in tuning.space.menus.items()
    }
    return Findings(points, errors, tuning.stopwatch.entries())


def _others(tuning: Tuning, chosen: Assignment) -> Iterator[tuple[Role, str, Assignment]]:
    """Each scheme on every layer. Then the fastest plans for other budgets, or the best of other sizes under a cap."""
    menus, siblings = tuning.space.menus, sibling_sites(tuning.model, list(tuning.space.menus))
    free = Space(menus, siblings, math.inf)
    for assignment in free.uniform():
        yield "uniform", _name(next(iter(assignment.values())).kind), assignment
    if tuning.space.spare_bytes < 0:
        most = tuning.space.most_saved_bytes()
        mixed = [Space(menus, siblings, -most * share).most_accurate() for share in SIZE_SHARES]
    else:
        most_error = free.error(free.best(math.inf) or {})
        mixed = [free.best(most_error * share) for share in ERROR_SHARES]
    for index, plan in enumerate(mixed):
        if plan and plan not in (chosen, *mixed[:index], *free.uniform()):
            yield "mixed", "mixed", plan


def _name(kind: Kind) -> str:
    return f"{kind.scheme} on {kind.rounding_kernel}" if kind.rounding_kernel else str(kind.scheme)
