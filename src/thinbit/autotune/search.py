"""The plans that can be put together from the layers' options, and what each is predicted to cost."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

import torch

from thinbit.autotune.options import Menu, Option
from thinbit.autotune.solve import Cost, solve
from thinbit.formats.schemes import Scheme
from thinbit.measure.timing import MIN_GAIN, noise_of
from thinbit.nn.quantize import Choice
from thinbit.nn.sites import Site

Assignment = dict[Site, Option]
"""Sites that are not in it stay in float."""


def is_faster(seconds: float, float_seconds: float) -> bool:
    return seconds <= float_seconds * (1 - MIN_GAIN)


def margin(error: float, other_error: float, device: torch.device) -> float:
    """The share of time that a plan must save to be worth its error: the device's noise, from twice the other's."""
    doublings = math.log2(min(max(error / other_error, 1), 2)) if other_error > 0 else 1
    return max(MIN_GAIN, noise_of(device) * doublings)


def choices_of(assignment: Assignment) -> dict[Site, Choice]:
    return {site: option.choice for site, option in assignment.items()}


class Space:
    def __init__(self, menus: Mapping[Site, Menu], siblings: Sequence[Sequence[Site]], spare_bytes: float) -> None:
        """`spare_bytes` is the cap less the float model's size. Siblings can be fused, so they share a scheme."""
        self.menus, self.siblings, self.spare_bytes = menus, siblings, spare_bytes
        together = [list(group) for group in siblings if group and all(site in menus for site in group)]
        grouped = {site for group in together for site in group}
        self.groups = together + [[site] for site in menus if site not in grouped]
        self.candidates = [self._candidates(group) for group in self.groups]

    def options(self) -> dict[Site, list[Option]]:
        """The options that a plan could use: only these need an estimate of their error."""
        result: dict[Site, list[Option]] = {}
        for candidates in self.candidates:
            for candidate in candidates:
                for site, option in candidate.items():
                    result.setdefault(site, []).append(option)
        return result

    def with_errors(self, errors: Mapping[Option, float], without: Container[Site] = ()) -> "Space":
        menus = {
            site: menu.revised(lambda option: replace(option, error=errors.get(option)))
            for site, menu in self.menus.items()
            if site not in without
        }
        return Space(menus, self.siblings, self.spare_bytes)

    def best(self, allowance: float) -> Assignment | None:
        """The fastest assignment whose predicted errors add up to at most `allowance`, to within the noise."""
        return self._solve(self._cost, allowance, ties=False)

    def most_accurate(self) -> Assignment | None:
        """The least predicted error under the size cap. Time only decides between equals.

        A slower kernel for the same scheme is hardly more accurate, so it is taken only if its layout must be.
        """
        fastest: dict[tuple[Site, Scheme], Assignment] = {}
        for group, candidates in zip(self.groups, self.candidates, strict=True):
            for each in sorted(filter(_is_estimated, candidates), key=lambda each: self._cost(group, each).time):
                fastest.setdefault((group[0], each[group[0]].kind.scheme), each)

        def error_as_time(group: Sequence[Site], choice: Assignment) -> Cost:
            """The solver minimizes time, so the two change places."""
            cost = self._cost(group, choice)
            return Cost(cost.error, cost.time, cost.nbytes) if math.isfinite(cost.error) else Cost(0, math.inf, 0)

        def if_fastest(group: Sequence[Site], choice: Assignment) -> Cost:
            slower = choice and choice is not fastest[group[0], choice[group[0]].kind.scheme]
            return Cost(0, math.inf, 0) if slower else error_as_time(group, choice)

        found = self._solve(if_fastest, math.inf)
        return self._solve(error_as_time, math.inf) if found is None else found

    def _solve(
        self, cost: Callable[[Sequence[Site], Assignment], Cost], allowance: float, *, ties: bool = True
    ) -> Assignment | None:
        choices = [[{}, *filter(_is_estimated, candidates)] for candidates in self.candidates]
        choices = choices if ties else list(map(self._without_ties, self.groups, choices))
        costs = [[cost(group, choice) for choice in each] for group, each in zip(self.groups, choices, strict=True)]
        noise = 0 if ties else max((noise_of(site.weight.device) for site in self.menus), default=0)
        picks = solve(costs, allowance, self.spare_bytes + sum(site.nbytes for site in self.menus), noise)
        if picks is None:
            return None
        return {site: option for each, pick in zip(choices, picks, strict=True) for site, option in each[pick].items()}

    def _without_ties(self, group: Sequence[Site], choices: Sequence[Assignment]) -> list[Assignment]:
        """Error is not spent on a gain within the noise, unless the choice is smaller too and size is capped."""
        costs, noise = [self._cost(group, choice) for choice in choices], noise_of(group[0].weight.device)

        def beats(other: Cost, own: Cost) -> bool:
            small_enough = other.nbytes <= own.nbytes or self.spare_bytes >= 0
            return other.error < own.error and small_enough and own.time > other.time * (1 - noise)

        return [each for each, own in zip(choices, costs, strict=True) if not any(beats(other, own) for other in costs)]

    def uniform(self) -> list[Assignment]:
        """One assignment for each kind, on every layer that can run it, fastest first."""
        kinds = {option.kind: None for menu in self.menus.values() for option in menu.options.values()}
        plans = [{site: m.options[kind] for site, m in self.menus.items() if kind in m.options} for kind in kinds]
        return sorted((plan for plan in plans if self.saved_bytes(plan) + self.spare_bytes >= 0), key=self.time)

    def fastest_only(self) -> "Space":
        """Only the options of the fastest mixed and uniform assignments. Without a budget, no other can win."""
        plans = [self.best(math.inf) or {}, *self.uniform()[:1]]
        menus = {
            site: Menu(menu.float_microseconds, {plan[site].kind: plan[site] for plan in plans if site in plan})
            for site, menu in self.menus.items()
        }
        return Space(menus, self.siblings, self.spare_bytes)

    def worthwhile(self, assignment: Assignment) -> bool:
        """Whether it is needed for the cap, or promises a gain. Without a promise, a measured gain is only noise."""
        return bool(assignment) and (self.spare_bytes < 0 or self.time(assignment) < self.time({}) * (1 - MIN_GAIN))

    def most_saved_bytes(self, *, estimated: bool = True) -> int:
        usable = (filter(_is_estimated, each) if estimated else each for each in self.candidates)
        return sum(max(map(self.saved_bytes, [{}, *each])) for each in usable)

    def time(self, assignment: Assignment) -> float:
        return self._cost(list(self.menus), assignment).time

    @staticmethod
    def error(assignment: Assignment) -> float:
        """Options without an estimate count as free."""
        return math.fsum(option.error or 0.0 for option in assignment.values())

    @staticmethod
    def saved_bytes(assignment: Assignment) -> int:
        return sum(site.nbytes - option.nbytes for site, option in assignment.items())

    def _candidates(self, group: Sequence[Site]) -> list[Assignment]:
        kinds = [k for k in self.menus[group[0]].options if all(k in self.menus[s].options for s in group)]
        candidates = [{site: self.menus[site].options[kind] for site in group} for kind in kinds]
        limit = self._cost(group, {}).time * (1 - MIN_GAIN)
        return [
            candidate
            for candidate in candidates
            if self._cost(group, candidate).time < limit or (self.spare_bytes < 0 and self.saved_bytes(candidate) > 0)
        ]

    def _cost(self, group: Sequence[Site], assignment: Assignment) -> Cost:
        time = sum(assignment[s].microseconds if s in assignment else self.menus[s].float_microseconds for s in group)
        return Cost(time, self.error(assignment), sum(site.nbytes for site in group) - self.saved_bytes(assignment))


def _is_estimated(assignment: Assignment) -> bool:
    return all(option.error is not None for option in assignment.values())
