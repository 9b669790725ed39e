"""The steps of autoquant in order. The model is only read until `apply`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from thinbit.autotune import explain, sensitivity
from thinbit.autotune.arguments import check_batches, check_numbers, not_held_out, open_sites, read_metric, read_schemes
from thinbit.autotune.capture import capture
from thinbit.autotune.options import time_options
from thinbit.autotune.search import MIN_GAIN, Assignment, Space
from thinbit.autotune.stopwatch import Stopwatch
from thinbit.autotune.subject import Clock, Subject
from thinbit.autotune.verify import FLOAT, Verified, Verifier, time_plans
from thinbit.errors import ThinbitError
from thinbit.formats.schemes import Scheme, parse
from thinbit.measure.batches import (
    Batch,
    Workload,
    batches_of,
    blaming,
    hold_out,
    same_random_numbers,
)
from thinbit.measure.device import name_of
from thinbit.measure.modes import evaluating, uncompiled
from thinbit.nn.fuse import sibling_sites
from thinbit.nn.plan import ATTRIBUTE, Plan, Result
from thinbit.nn.sites import Site, find_sites, listed, model_bytes, skipped_modules, unwrap
from thinbit.progress import bar
from thinbit.quantization.calibrate import calibrate, changeable_modules

CALIBRATION_SHARE = 0.6
"""Of the time limit."""


@dataclass(frozen=True)
class Decision:
    chosen: Verified
    budget: float | None
    seconds: float
    float_seconds: float
    bias: float | None
    """Measured error over predicted. None if nothing was predicted."""
    lost: bool
    """There were plans inside the budget, and float was as fast."""
    notes: tuple[str, ...]


class Tuning:
    def __init__(
        self,
        model: nn.Module,
        inputs: Iterable[Any] | Workload,
        *,
        metric: str | Callable[[Any, Any], float] | None = None,
        workload: Workload | None = None,
        max_bytes: int | None = None,
        bits: float | None = None,
        calibration: Iterable[Any] | Workload | None = None,
        fold: bool = True,
        time_limit: float | None = None,
        schemes: Iterable[str] | None = None,
        skip: Iterable[str] | str = (),
        refusal: Callable[[Site, Scheme], str | None] | None = None,
        priced: bool = True,
        every_option: bool = False,
    ) -> None:
        """Captures, times, calibrates and prices. `every_option` also does so for those that no plan could use.

        `refusal` says why a layer may not have a scheme in an export, where all experts must share one too.
        """
        check_numbers(max_bytes=max_bytes, bits=bits, time_limit=time_limit)
        if workload is not None and not callable(workload):
            raise ThinbitError(f"workload: expected a function of the model, got {type(workload).__name__}.")
        clock, model, skip = Clock(time_limit), unwrap(model), listed(skip)
        self.sites = find_sites(model, skip)
        tunable, self.device = open_sites(model, self.sites)
        if refusal is not None:
            capped, experts = max_bytes is not None or bits is not None, any(site.stacks for site in tunable)
            schemes = [str(scheme) for scheme in read_schemes(schemes, self.device, shrink=capped, symmetric=experts)]
            schemes = [name for name in schemes if any(not refusal(site, parse(name)) for site in tunable)] or schemes
            for site in tunable:
                if all(reasons := [refusal(site, parse(name)) for name in schemes]):
                    site.reason = next(iter(reasons), None)
            tunable = [site for site in tunable if site.reason is None]
        self.model, self.float_bytes, self.priced = model, model_bytes(model), priced
        self.weights, self.tunable_bytes = sum(site.size for site in tunable), sum(site.nbytes for site in tunable)
        by_bytes = math.inf if max_bytes is None else max_bytes - self.float_bytes
        by_bits = math.inf if bits is None else bits * self.weights / 8 - self.tunable_bytes
        spare_bytes, self._bits = min(by_bytes, by_bits), bits if by_bits < by_bytes else None
        candidates = read_schemes(schemes, self.device, shrink=spare_bytes < 0)

        with self._measuring():
            batches = batches_of(model, inputs, "inputs")
            self.own_workload = workload is not None
            self.work = partial(workload or (inputs if callable(inputs) else partial(_run_all, batches)), model)
            self.subject = Subject(model, self.device, read_metric(metric, model, batches[0]), clock)
            fit, self.held_out = hold_out(batches, model)
            self.judges = self.held_out or fit
            extra = None
            if calibration is not None:
                extra = not_held_out(batches_of(model, calibration, "calibration"), self.held_out)
            called = check_batches(self.subject, batches if len(batches) > 1 else fit + self.held_out, tunable)
            with bar("Capturing shapes"), blaming("inputs" if workload is None else "workload"):
                self.usage = capture(self.work, tunable)

            self.stopwatch = Stopwatch(self.device, clock)
            # No layout is smaller than the stored form, so a plan that is counted in memory meets both caps.
            as_stored = bits is not None and max_bytes is None
            self.menus = time_options(self.usage, candidates, self.stopwatch, as_stored=as_stored)
            for site, menu in self.menus.items():
                menu.options = {k: o for k, o in menu.options.items() if not (refusal and refusal(site, k.scheme))}
            # The error of a layer that only the workload calls could not be priced.
            self.judged = {site: menu for site, menu in self.menus.items() if any(site in called[b] for b in fit)}
            siblings = sibling_sites(model, tunable)
            if refusal is not None and (stacked := [site for site in self.judged if site.stacks]):
                siblings.append(stacked)
            possible = Space(self.judged, siblings, spare_bytes)
            if possible.most_saved_bytes(priced=False) + spare_bytes < 0:
                ran_out = self.stopwatch.ran_out
                raise ThinbitError(explain.why_too_large(possible, self.float_bytes, self._bits, ran_out, priced=False))
            self.offered = possible.options()
            wanted = {
                s: list(m.options.values()) if every_option else self.offered.get(s, []) for s, m in self.judged.items()
            }
            usable = self.judged
            if not priced:
                for option in (option for options in wanted.values() for option in options):
                    option.error = 0.0
                usable = possible.fastest_menus()
            if extra is not None:
                # A uniform plan gives a scheme to every layer, even to one that gains nothing from it.
                used = {option.kind.scheme for options in wanted.values() for option in options}
                each = {site: [k.scheme for k in menu.options if k.scheme in used] for site, menu in usable.items()}
                changeable = changeable_modules(model, self.sites, skipped_modules(model, skip)) if fold else {}
                self.subject.rounding = calibrate(
                    model,
                    {site: own for site, own in each.items() if own},
                    extra,
                    changeable,
                    in_time=lambda: clock.left(CALIBRATION_SHARE) > 0,
                    likely={option.kind.scheme for options in self.offered.values() for option in options},
                )
            self.unseen: set[Site] = sensitivity.price(self.subject, wanted, fit) if priced else set()
        self.space = Space({s: m for s, m in usable.items() if s not in self.unseen}, siblings, spare_bytes)
        self.cut_short = self.stopwatch.ran_out or clock.left(sensitivity.TIME_SHARE) <= 0

    def choose(self, budget: float | None, *, cap_first: bool = False) -> Decision:
        """Solves and verifies. With `cap_first`, a budget that no plan of the size can meet is given up."""
        capped = self.space.spare_bytes < 0
        notes = explain.search_notes(self.stopwatch, cut_short=self.cut_short, unverified=not self.held_out)
        verifier = self.verifier(budget)
        with self._measuring():
            plans = {} if budget is None else self._inside_budget(verifier)
            if capped and not plans and (budget is None or cap_first) and (closest := verifier.most_accurate()):
                missed = "" if budget is None else f"No plan of this size is inside the budget of {budget:g}. "
                notes.append(f"{missed}This is the most accurate plan that fits.")
                plans, budget = {"mixed": closest}, None
        if capped and not plans:
            ran_out = self.cut_short or self.subject.clock.left() <= 0
            raise ThinbitError(explain.why_too_large(self.space, self.float_bytes, self._bits, ran_out))
        seconds = self.race(plans)

        winner = min(plans, key=seconds.__getitem__, default="float")
        if budget is None and not capped:
            notes.append("Kept float: it fits, and nothing is more accurate.")
        elif not capped and seconds[winner] > seconds["float"] * (1 - MIN_GAIN):
            speed = seconds["float"] / seconds[winner]
            notes.append(explain.why_float(self.space, plans.get(winner), speed, self.device, cut_short=self.cut_short))
            winner = "float"
        if winner == "uniform" and "mixed" in plans:
            notes.append("One scheme for every layer was faster as a whole than each layer's own winner.")
        elif winner != "float" and seconds[winner] > seconds["float"]:
            notes.append(
                f"This plan is slower than float, which does not fit in {'bits' if self._bits else 'max_bytes'}."
            )
        chosen, bias = plans.get(winner, FLOAT), verifier.bias if self.priced else None
        lost = bool(plans) and not chosen.assignment
        return Decision(chosen, budget, seconds[winner], seconds["float"], bias, lost, tuple(notes))

    def apply(self, decision: Decision) -> Plan:
        chosen, metric, rounding = decision.chosen, self.subject.metric, self.subject.rounding
        reasons = {
            site: explain.why_layer_is_float(
                site, self.usage, self.menus, self.judged, self.offered.get(site), lost=decision.lost
            )
            for site in self.sites
        }
        reasons |= dict.fromkeys(self.unseen & self.offered.keys(), "no output that is compared depends on it")
        notes = (*rounding.describe(chosen.assignment), *decision.notes)
        rounding.apply({site: option.choice for site, option in chosen.assignment.items()})
        result = Result(
            device=name_of(self.device),
            metric=metric.name,
            budget=None if decision.budget in (None, math.inf) else float(decision.budget or 0),
            error=chosen.error if math.isfinite(chosen.error) else None,
            seconds=decision.seconds,
            float_seconds=decision.float_seconds,
            bytes=model_bytes(self.model),
            float_bytes=self.float_bytes,
            kernels_timed=self.stopwatch.timed,
        )
        rows = (
            explain.plan_row(s, self.menus.get(s), chosen, reasons[s], decision.bias, metric.power) for s in self.sites
        )
        plan = Plan(tuple(rows), result, notes, calibrated=rounding.reached(chosen.assignment))
        setattr(self.model, ATTRIBUTE, plan)
        return plan

    def bits_of(self, assignment: Assignment) -> float | None:
        """The mean size of a weight that may be quantized, as the cap counts it. The model must still be float."""
        return 8 * (self.tunable_bytes - Space.saved_bytes(assignment)) / self.weights if self.weights else None

    def verifier(self, budget: float | None) -> Verifier:
        limit = math.inf if budget is None else budget
        return Verifier(self.subject, self.space, limit, self.judges, own_workload=self.own_workload)

    def measure(self, assignment: Assignment) -> Verified:
        """Its error on the held-out batches."""
        with self._measuring():
            return Verified(assignment, self.verifier(None).error(assignment).value)

    def race(self, plans: dict[str, Verified]) -> dict[str, float]:
        with evaluating(self.model):
            return time_plans(self.subject, self.work, plans)

    def _inside_budget(self, verifier: Verifier) -> dict[str, Verified]:
        mixed = verifier.mixed()
        found = {"mixed": mixed, "uniform": verifier.uniform(mixed)}
        return {name: plan for name, plan in found.items() if plan and self.space.worthwhile(plan.assignment)}

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        with evaluating(self.model), same_random_numbers(self.device), uncompiled():
            yield


def _run_all(batches: Sequence[Batch], model: nn.Module) -> None:
    for batch in batches:
        batch.run(model)
