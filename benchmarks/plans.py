"""Mixed plans beside plans that upgrade whole blocks in order, and how closely the budget is spent.

Usage: python benchmarks/plans.py MODEL TEXT [best] [SCHEME...]
Every plan uses the same calibrated weights. With `best`, it measures only the mixed plans, at that effort.
Prints JSON Lines.
"""

import itertools
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from judging import Judge, batches, load, windows

from thinbit.autotune.arguments import make_job
from thinbit.autotune.autoquant import decide
from thinbit.autotune.pipeline import Analysis, Candidates, Decision, analyze, distil_chosen
from thinbit.autotune.search import Assignment, Space, choices_of
from thinbit.autotune.verify import Verified, measure_error
from thinbit.recipes.effort import GIVEN_TEXT, Effort

SCHEMES = ["int4:g128", "int4:g32", "mxfp6", "int8"]
BITS, BEST_BITS = (5, 6), (5, 4.5)
BUDGETS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2)


def in_order(analysis: Analysis, bits: float) -> Iterator[tuple[str, Assignment]]:
    """For each pair of schemes on either side of `bits`, the first or last blocks get the larger while they fit."""
    bits_of = analysis.job.size.bits_of
    by_scheme = defaultdict(dict)
    for site, menu in analysis.space.menus.items():
        for option in sorted(menu.options.values(), key=lambda option: -option.error):  # the most accurate kernel stays
            by_scheme[option.kind.scheme][site] = option
    uniform = sorted(by_scheme.values(), key=bits_of)
    for low, high in itertools.combinations(uniform, 2):
        if not bits_of(low) <= bits < bits_of(high):
            continue
        blocks = [list(sites) for _, sites in itertools.groupby(low, lambda site: re.search(r"\d+", site.name)[0])]
        for end, order in (("first", blocks), ("last", blocks[::-1])):
            plan = dict(low)
            for block in order:
                if bits_of(larger := plan | {site: high[site] for site in block}) > bits:
                    break
                plan = larger
            yield f"{scheme_of(low)}, {end} blocks {scheme_of(high)}", plan


def scheme_of(plan: Assignment) -> str:
    return str(next(iter(plan.values())).kind.scheme)


def main(name: str, text: Path, effort: Effort, schemes: list[str]) -> None:
    judge, model, amount = Judge(name, text), load(name), GIVEN_TEXT[effort]
    count = amount.evaluation + amount.calibration
    rows = windows(judge.seen, count, amount.length)
    tuning = torch.isin(torch.arange(count), torch.arange(amount.evaluation) * count // amount.evaluation)
    job = make_job(
        model,
        batches(rows[tuning], 1),
        calibration=batches(rows[~tuning], 1024 // amount.length),
        effort=effort,
        workload=lambda model: model(rows[:1, :1]),
        schemes=schemes,
        skip="lm_head",
        bits=32,  # no cap, but sizes count as stored
    )
    analysis = analyze(job, every_option=True)

    def show(case: str, plan: Assignment, **figures: object) -> None:
        bits = round(job.size.bits_of(plan), 3)
        with job.subject.trial(choices_of(plan))():
            judge.show(case, **judge.kl(model), bits=bits, **figures)

    space, size = analysis.space, job.size

    def mixed(bits: float) -> Assignment:
        return Space(space.menus, space.siblings, bits * size.tunable_weights / 8 - size.tunable_bytes).most_accurate()

    if effort is Effort.best:
        for bits in BEST_BITS:
            show(f"{bits} bits: mixed", plan := mixed(bits))
            chosen = Verified(plan, measure_error(job, plan).value)
            decision = distil_chosen(analysis, Decision(chosen, Candidates({}, None, None, []), None, None, []))
            with job.subject.using(decision.calibration):
                show(f"{bits} bits: mixed, distilled", plan)
        return
    for bits in BITS:
        show(f"{bits} bits: mixed", mixed(bits))
        for case, plan in in_order(analysis, bits):
            show(f"{bits} bits: {case}", plan)
    for budget in BUDGETS:
        decision = decide(analysis, budget)
        plan = decision.chosen.assignment
        left = space.time(plan) / space.time(space.best(math.inf))
        speed = decision.float_seconds / decision.seconds
        show(f"budget {budget}", plan, verified=decision.chosen.error, speed=speed, time_over_fastest=left)


if __name__ == "__main__":
    model_name, text_file, *words = sys.argv[1:]
    named = [word for word in words if word != Effort.best]
    main(model_name, Path(text_file), Effort.best if Effort.best in words else Effort.normal, named or SCHEMES)
