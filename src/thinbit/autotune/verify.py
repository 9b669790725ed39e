"""Step 5: measuring whole plans. Predictions propose a plan; only measurement accepts one."""

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from thinbit.autotune.search import Assignment, Space
from thinbit.autotune.subject import Subject
from thinbit.measure.batches import Batch, same_random_numbers
from thinbit.measure.divergence import Estimate
from thinbit.measure.timing import race
from thinbit.progress import bar

ROUNDS = 8
LOOSENINGS = 3
"""Rounds that may follow the first plan that passes."""
UNIFORM_TRIES = 2
AIM = 0.97
"""Each correction of the allowance aims this far inside the budget, so that the next round is likely the last."""
SPENT = 0.92
"""A plan that passes with this share of the budget ends the search."""
HUGE_BUDGET = 1e30
"""Its square still fits a float."""
TIME_SHARE = 0.9
RACE_SECONDS = 10.0
"""For each plan that races against float."""


@dataclass(frozen=True)
class Verified:
    assignment: Assignment
    error: float


FLOAT = Verified({}, 0.0)


@dataclass
class Verifier:
    subject: Subject
    space: Space
    budget: float
    held_out: Sequence[Batch]
    own_workload: bool
    """The workload's row counts, and so its kernels, differ from those of the batches."""
    bias: float = 1.0
    """Measured error over predicted error, as last seen."""

    def __post_init__(self) -> None:
        self.budget = self.budget if math.isinf(self.budget) else min(self.budget, HUGE_BUDGET)

    def mixed(self) -> Verified | None:
        """The fastest assignment found inside the budget. None if the size cap leaves none, or time ran out."""
        space, best = self.space, None
        first = space.best(self.budget**self.subject.metric.power)
        assignment = first or self._least_error() or first
        too_much, failures, loosenings = math.inf, 0, 0
        for attempt in range(ROUNDS):
            if assignment is None or (attempt and self.subject.clock.left(TIME_SHARE if best else 1) <= 0):
                break
            error = self.error(assignment)
            allowance = self._corrected(assignment, error)
            if error.upper <= self.budget:
                best = Verified(assignment, error.value)
                if not assignment or error.upper >= SPENT * self.budget or math.isinf(self.budget):
                    break
            else:  # each failure cuts deeper, since the prediction is evidently missing something
                too_much = min(too_much, space.error(assignment))
                allowance *= 0.9 ** (2**failures - 1)
                failures += 1
            if best is not None:
                enough, loosenings = space.error(best.assignment), loosenings + 1
                if too_much < math.inf and not enough < allowance < too_much:
                    allowance = (enough + too_much) / 2
            assignment = space.best(allowance)
            if best and (loosenings > LOOSENINGS or space.time(assignment or {}) >= space.time(best.assignment)):
                break
        return best

    def most_accurate(self) -> Verified | None:
        """Of the assignments that fit the size cap, whatever their speed."""
        if (assignment := self.space.most_accurate()) is None:
            return None
        error, predicted = self.error(assignment), self.space.error(assignment)
        if predicted > 0 and math.isfinite(error.value):
            self.bias = error.value**self.subject.metric.power / predicted
        return Verified(assignment, error.value)

    def uniform(self, mixed: Verified | None) -> Verified | None:
        """The fastest single scheme that is inside the budget, unless that is the mixed plan itself."""
        power = self.subject.metric.power
        hopeful = [
            assignment
            for assignment in self.space.uniform()
            if self.space.error(assignment) * self.bias <= 1.5 * self.budget**power
            and self.space.worthwhile(assignment)
        ]
        for assignment in hopeful[:UNIFORM_TRIES]:
            if (mixed and assignment == mixed.assignment) or self.subject.clock.left(TIME_SHARE) <= 0:
                break
            error = self.error(assignment)
            if error.upper <= self.budget:
                return Verified(assignment, error.value)
        return None

    def _least_error(self) -> Assignment | None:
        """Something to measure when the allowance admits nothing: the prediction may be too cautious."""
        errors = sorted(option.error for options in self.space.options().values() for option in options if option.error)
        allowance = errors[0] if errors else math.inf
        while not (assignment := self.space.best(allowance)) and allowance < math.fsum(errors):
            allowance *= 2
        return assignment

    def _corrected(self, assignment: Assignment, error: Estimate) -> float:
        """The allowance that would have met the budget, if measured error grows in proportion to predicted."""
        predicted, power = self.space.error(assignment), self.subject.metric.power
        if not math.isfinite(error.upper):
            return predicted / 4
        if error.upper <= 0:
            return max(predicted * 16, self.budget**power)
        if predicted > 0:
            self.bias = error.value**power / predicted
        return predicted * min((AIM * self.budget / error.upper) ** power, 1e4)

    def error(self, assignment: Assignment) -> Estimate:
        if not assignment:
            return Estimate(0.0, 0.0)
        routed = {site: option.choice for site, option in assignment.items()}
        worst = {site: option.worst_choice for site, option in assignment.items()}
        variants = [routed, worst] if self.own_workload and worst != routed else [routed]
        with bar("Verifying error"):
            errors = [self.subject.error(choices, self.held_out) for choices in variants]
        return Estimate(max(error.value for error in errors), max(error.upper for error in errors))


def time_plans(subject: Subject, run: Callable[[], object], plans: dict[str, Verified]) -> dict[str, float]:
    """Seconds for one run of the workload: float's median, and each plan's median ratio to float, round by round."""
    setups: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {"float": contextlib.nullcontext}
    for name, plan in plans.items():
        setups[name] = subject.trial({site: option.choice for site, option in plan.assignment.items()})
    with bar("Timing the whole model"), same_random_numbers(subject.device):
        samples = race(run, setups, subject.device, allowed=min(RACE_SECONDS * len(plans), subject.clock.left()))
    base = statistics.median(samples["float"])
    return {
        name: base * statistics.median(time / other for time, other in zip(times, samples["float"], strict=True))
        for name, times in samples.items()
    }
