"""Stage 5: measuring whole plans. Predictions propose a plan; only measurement accepts one."""

import contextlib
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from thinbit.autotune.job import Job
from thinbit.autotune.optimized import settled
from thinbit.autotune.search import Assignment, Space, choices_of, margin
from thinbit.measure.batches import same_random_numbers
from thinbit.measure.divergence import Estimate
from thinbit.measure.modes import evaluating, measuring
from thinbit.measure.timing import Setup, benchmark, noise_of
from thinbit.progress import bar

ROUNDS = 8
LOOSENINGS = 3
"""Rounds that may follow the first plan that passes."""
UNIFORM_TRIES = 2
AIM = 0.97
"""Each correction of the allowance aims this far inside the budget, so that the next round is likely the last."""
SPENT = 0.92
"""A plan that passes with this share of the budget ends the search."""
SAME_ERROR = 1.05
"""A uniform plan is simpler, so it may have this much of a slower mixed one's predicted error."""
HUGE_BUDGET = 1e30
"""Its square still fits a float."""
TIME_SHARE = 0.8
"""Of the time limit."""
BENCHMARK_SECONDS = 5.0
"""For each plan that is timed against float."""
PREDICTION_ERROR = 0.03
"""The standard error of a saving that is added up from the layers' timings, as a share of the whole time."""


@dataclass(frozen=True)
class Verified:
    assignment: Assignment
    error: float


FLOAT = Verified({}, 0.0)


class Verifier:
    """Solves, measures the solution's error on the held-out batches, and corrects the solver's allowance."""

    def __init__(self, job: Job, space: Space, budget: float) -> None:
        self.job, self.space = job, space
        self.clock, self.power = job.subject.clock, job.subject.metric.power
        self.budget = budget if math.isinf(budget) else min(budget, HUGE_BUDGET)
        self.measured = False
        self._stand_in: Verified | None = None
        """A uniform plan inside the budget, which is as good as a mixed one that was therefore not measured."""
        self._uniform_errors: list[tuple[Assignment, Estimate]] = []
        self.bias = 1.0
        """Measured error over predicted error, as last seen."""

    def inside_budget(self) -> dict[str, Verified]:
        """There is no mixed plan if it promises no more speed than a more accurate uniform one."""
        mixed = self._mixed(self.space.best(self._first_allowance()))
        uniform = self._stand_in
        if uniform is None:
            others = itertools.takewhile(lambda each: not mixed or each != mixed.assignment, self._promising())
            uniform = self._first_inside(list(others)[:UNIFORM_TRIES])
        if mixed and uniform and self._is_as_good(uniform.assignment, mixed.assignment):
            mixed = None
        found = {"mixed": mixed, "uniform": uniform}
        return {name: plan for name, plan in found.items() if plan and self.space.worthwhile(plan.assignment)}

    def _first_allowance(self) -> float:
        """A uniform plan is verified in any case, and shows how far the predictions are off.

        It may take away only half, since a very small error is mostly the float model's own rounding.
        """
        allowance = self.budget**self.power
        if self.clock.left(TIME_SHARE) <= 0 or not (plan := self._first_inside(self._promising()[:UNIFORM_TRIES])):
            return allowance
        corrected = self._corrected(plan.assignment, self._uniform_error(plan.assignment))
        return min(allowance, max(corrected, allowance / 2))

    def _mixed(self, first: Assignment | None) -> Verified | None:
        """The fastest found inside the budget. None if the cap or the time leaves none, or it has a stand-in."""
        space = self.space
        assignment = first or self._least_error() or first
        best = None
        too_much = math.inf  # the least predicted error of a plan that failed
        failures = loosenings = 0
        for attempt in range(ROUNDS):
            if assignment is None or (attempt and self.clock.left(TIME_SHARE if best else 1) <= 0):
                break
            if best is None and assignment and (attempt or first):
                tied = [each for each in self._promising() if self._is_as_good(each, assignment)]
                if stand_in := self._first_inside(tied[:1]):
                    self._stand_in = stand_in
                    break
            error, self.measured = measure_error(self.job, assignment, limit=self.budget), True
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
                loosenings += 1
                enough = space.error(best.assignment)
                if too_much < math.inf and not enough < allowance < too_much:
                    allowance = (enough + too_much) / 2
            assignment = space.best(allowance)
            if best and (loosenings > LOOSENINGS or not self._is_worth(assignment or {}, best.assignment)):
                break
        return best

    def _is_worth(self, assignment: Assignment, other: Assignment) -> bool:
        """Whether it promises to be faster by the `margin` for its error."""
        needed = margin(self.space.error(assignment), self.space.error(other), self.job.subject.device)
        return self.space.time(assignment) < self.space.time(other) * (1 - needed)

    def most_accurate(self) -> Verified | None:
        """Of the assignments that fit the size cap, whatever their speed."""
        if (assignment := self.space.most_accurate()) is None:
            return None
        error = measure_error(self.job, assignment)
        predicted = self.space.error(assignment)
        if predicted > 0 and math.isfinite(error.value):
            self.bias = error.value**self.power / predicted
        return Verified(assignment, error.value)

    def _promising(self) -> list[Assignment]:
        """The uniform plans that may be inside the budget, fastest first. The most accurate leads those that tie."""
        plans = [
            assignment
            for assignment in self.space.uniform()
            if self.space.error(assignment) * self.bias <= 1.5 * self.budget**self.power
            and self.space.worthwhile(assignment)
        ]
        tied = sum(self._is_as_fast(each, plans[0]) for each in plans)
        return [*sorted(plans[:tied], key=self.space.error), *plans[tied:]]

    def _is_as_fast(self, assignment: Assignment, other: Assignment) -> bool:
        return self.space.time(assignment) * (1 - noise_of(self.job.subject.device)) <= self.space.time(other)

    def _is_as_good(self, assignment: Assignment, other: Assignment) -> bool:
        error, others = self.space.error(assignment), self.space.error(other)
        if self.space.time(assignment) <= self.space.time(other):
            return error <= others * SAME_ERROR
        return error < others and not self._is_worth(other, assignment)

    def _first_inside(self, assignments: Sequence[Assignment]) -> Verified | None:
        for assignment in assignments:
            if self.measured and self.clock.left(TIME_SHARE) <= 0:
                break
            error = self._uniform_error(assignment)
            if error.upper <= self.budget:
                return Verified(assignment, error.value)
        return None

    def _uniform_error(self, assignment: Assignment) -> Estimate:
        """Measured once for each uniform plan."""
        error = next((error for other, error in self._uniform_errors if other == assignment), None)
        if error is None:
            error, self.measured = measure_error(self.job, assignment, limit=self.budget), True
            self._uniform_errors.append((assignment, error))
        return error

    def _least_error(self) -> Assignment | None:
        """Something to measure when the allowance admits nothing: the prediction may be too cautious."""
        errors = sorted(option.error for options in self.space.options().values() for option in options if option.error)
        allowance = errors[0] if errors else math.inf
        while not (assignment := self.space.best(allowance)) and allowance < math.fsum(errors):
            allowance *= 2
        return assignment

    def _corrected(self, assignment: Assignment, error: Estimate) -> float:
        """The allowance that would have met the budget, if measured error grows in proportion to predicted."""
        predicted, power = self.space.error(assignment), self.power
        if not math.isfinite(error.upper):
            return predicted / 4
        if error.upper <= 0:
            return max(predicted * 16, self.budget**power)
        if predicted > 0:
            self.bias = error.value**power / predicted
        return predicted * min((AIM * self.budget / error.upper) ** power, 1e4)


def measure_error(job: Job, assignment: Assignment, limit: float = math.inf) -> Estimate:
    """On the held-out batches. Where the workload may take other kernels, the least accurate ones are measured too,
    unless the error is over `limit` already.
    """
    if not assignment:
        return Estimate(0.0, 0.0)
    routed = choices_of(assignment)
    worst = {site: option.worst_choice for site, option in assignment.items()}
    with bar("Verifying error"), measuring(job.subject.model, job.subject.device):
        errors = [job.subject.error(routed, job.verifying)]
        if job.own_workload and worst != routed and errors[0].upper <= limit:
            errors.append(job.subject.error(worst, job.verifying))
    return Estimate(max(error.value for error in errors), max(error.upper for error in errors))


@dataclass(frozen=True)
class Rounds:
    """The seconds that one run of the workload took, in each round, for "float" and for each plan."""

    samples: Mapping[str, Sequence[float]]

    def seconds(self, name: str) -> float:
        """Float's median, times the plan's median ratio to it."""
        return statistics.median(self.samples["float"]) * statistics.median(self._ratios(name, "float"))

    def saving(self, name: str, other: str, predicted_seconds: float) -> float:
        """The share of `other`'s time that it saves. The more the rounds scatter, the more the prediction counts."""
        ratios = self._ratios(name, other)
        middle = statistics.median(ratios)
        variance = statistics.variance(ratios) / len(ratios) if len(ratios) > 1 else PREDICTION_ERROR**2
        weight = variance / (variance + PREDICTION_ERROR**2)
        return weight * predicted_seconds / self.seconds(other) + (1 - weight) * (1 - middle)

    def _ratios(self, name: str, other: str) -> list[float]:
        return [own / theirs for own, theirs in zip(self.samples[name], self.samples[other], strict=True)]


def time_plans(job: Job, plans: Mapping[str, Assignment], seconds_each: float = BENCHMARK_SECONDS) -> Rounds:
    subject = job.subject
    with evaluating(subject.model):
        setups: dict[str, Setup] = {"float": contextlib.nullcontext}
        setups |= {name: subject.trial(choices_of(assignment)) for name, assignment in plans.items()}
        if job.optimized:
            with bar("Compiling the model"), same_random_numbers(subject.device):
                setups = {name: settled(subject.model, job.workload, setup) for name, setup in setups.items()}
        allowed, limit = seconds_each * len(plans), subject.clock.left()
        with bar("Timing the whole model"), same_random_numbers(subject.device):
            return Rounds(benchmark(job.workload, setups, subject.device, allowed=allowed, limit=limit))
