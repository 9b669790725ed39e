"""Mixed plans beside plans that upgrade whole blocks in order, and how closely the budget is spent.

Usage: python benchmarks/plans.py MODEL TEXT [SCHEME...]
Every plan uses the same calibrated weights. Prints JSON Lines.
"""

import itertools
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from judging import CALIBRATION_LENGTH, CALIBRATION_WINDOWS, Judge, batches, load, windows

from thinbit.autotune.arguments import make_job
from thinbit.autotune.autoquant import decide
from thinbit.autotune.pipeline import Analysis, analyze
from thinbit.autotune.search import Assignment, Space, choices_of

TUNING_WINDOWS = 32
BITS = (5, 6)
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


def main(name: str, text: Path, schemes: list[str]) -> None:
    judge, model = Judge(name, text), load(name)
    rows = windows(judge.seen, TUNING_WINDOWS + CALIBRATION_WINDOWS, CALIBRATION_LENGTH)
    job = make_job(
        model,
        batches(rows[::3], 1),
        calibration=batches(torch.cat([rows[1::3], rows[2::3]]), 4),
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
    for bits in BITS:
        spare_bytes = bits * size.tunable_weights / 8 - size.tunable_bytes
        show(f"{bits} bits: mixed", Space(space.menus, space.siblings, spare_bytes).most_accurate())
        for case, plan in in_order(analysis, bits):
            show(f"{bits} bits: {case}", plan)
    for budget in BUDGETS:
        decision = decide(analysis, budget)
        plan = decision.chosen.assignment
        left = space.time(plan) / space.time(space.best(math.inf))
        speed = decision.float_seconds / decision.seconds
        show(f"budget {budget}", plan, verified=decision.chosen.error, speed=speed, time_over_fastest=left)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:] or ["int4:g128", "int4:g32", "mxfp6", "int8"])
