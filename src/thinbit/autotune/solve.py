"""Stage 4: one choice per group, for the least time under an error allowance and a size cap.

That is a multiple-choice knapsack. Its linear relaxation puts a price on each limit, and a beam search then tries the
combinations that cost least at those prices, among which the best one lies.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linprog
from scipy.sparse import csr_array

TIME_SLACK = 0.01
"""Plans this close in time cannot be told apart by measurement, so the most accurate of them is taken."""
NOISY_SLACKS = (0.04, 0.06, 0.08)
"""Further shares of time that may be given up for accuracy, where timing is as noisy as that."""
BEAM = 1024
MARGINS = (0.0, 0.01, 0.04, 0.16)
"""If both limits bind and the beam finds nothing inside them, it aims this far below the first."""
Array = NDArray[np.float64]


@dataclass(frozen=True)
class Cost:
    time: float
    error: float
    nbytes: int


def solve(groups: Sequence[Sequence[Cost]], allowance: float, max_bytes: float, noise: float = 0.0) -> list[int] | None:
    """The index of each group's choice, or None if nothing fits.

    The last of the allowance buys little time, and noise decides how it is spent. So a plan within `noise` of the
    fastest takes its place if it saves enough error: half of it for the whole of `noise`, and less for less.
    """
    if not groups:
        return [] if max_bytes >= 0 else None
    usable = [
        [i for i, cost in enumerate(group) if cost.error <= allowance and cost.error < math.inf] for group in groups
    ]
    if not all(usable):
        return None
    tables = [
        np.array([(group[i].time, group[i].error, group[i].nbytes) for i in own], float)
        for group, own in zip(groups, usable, strict=True)
    ]
    if (found := _least(tables, np.array([allowance, max_bytes]))) is None:
        return None
    picks, (time, error, _) = found
    by_error = [table[:, [1, 0, 2]] for table in tables]
    gain = sum(table[:, 0].max() for table in tables) - time
    slacks = [TIME_SLACK, *(slack for slack in NOISY_SLACKS if slack <= noise and 4 * slack * time <= gain)]
    price, least = math.log2(1 + noise), math.inf
    for slack in slacks if error > 0 else ():
        found = _least(by_error, np.array([time * (1 + slack), max_bytes]))
        if found is None or found[1][0] >= error:
            least = min(least, time * error**price)
        elif (cost := found[1][1] * found[1][0] ** price) < least:
            picks, least = found[0], cost
    return [own[pick] for own, pick in zip(usable, picks, strict=True)]


def _least(tables: Sequence[Array], limits: Array) -> tuple[list[int], Array] | None:
    """A row of each table, and their sum. Its first column is least, and its other two are within the limits."""
    for margin in MARGINS:
        if (prices := _prices(tables, limits * (1 - margin, 1))) is None:
            return None
        if found := _search(tables, limits, prices):
            return found
    return None


def _prices(tables: Sequence[Array], limits: Array) -> Array | None:
    """The dual values of the relaxation, for all three columns. None if even that is infeasible."""
    rows = np.concatenate(tables)
    units = np.where(rows.any(0), rows.mean(0), 1)  # the solver's tolerances are absolute
    bounded = np.flatnonzero(limits < rows[:, 1:].sum(0)) + 1
    owner = np.repeat(np.arange(len(tables)), list(map(len, tables)))
    one_each: Any = csr_array((np.ones(len(rows)), (owner, np.arange(len(rows)))))
    scaled, bounds = rows / units, limits[bounded - 1] / units[bounded]
    result = linprog(scaled[:, 0], scaled[:, bounded].T, bounds, one_each, np.ones(len(tables)))
    if not result.success:
        return None
    prices = np.array([1.0, 0.0, 0.0])
    prices[bounded] = -result.ineqlin.marginals
    return np.asarray(prices / units)


def _search(tables: Sequence[Array], limits: Array, prices: Array) -> tuple[list[int], Array] | None:
    least = np.array([table[:, 1:].min(0) for table in tables])
    later = np.concatenate([least[:0:-1].cumsum(0)[::-1], np.zeros((1, 2))])
    sums, steps = np.zeros((1, 3)), []
    for table, needed in zip(tables, later, strict=True):
        sums = (sums[:, None] + table).reshape(-1, 3)
        kept = np.flatnonzero((sums[:, 1:] + needed <= limits).all(1))
        if not len(kept):
            return None
        kept = kept[np.lexsort((*sums[kept].T, sums[kept] @ prices))]
        distinct = np.r_[True, np.diff(sums[kept], axis=0).any(1)]  # equal layers give many equal sums
        steps.append(kept[distinct][:BEAM])
        sums = sums[steps[-1]]
    picks, best = [], int(sums[:, 0].argmin())
    index = best
    for table, step in zip(tables[::-1], steps[::-1], strict=True):
        index, pick = divmod(int(step[index]), len(table))
        picks.append(pick)
    return picks[::-1], sums[best]
