"""Stage 4: one choice per group, for the least time under an error allowance and a size cap."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array

TIME_SLACK = 0.01
"""Plans this close in time cannot be told apart by measurement, so the most accurate of them is taken."""


@dataclass(frozen=True)
class Cost:
    time: float
    error: float
    nbytes: int


def solve(groups: Sequence[Sequence[Cost]], allowance: float, max_bytes: float) -> list[int] | None:
    """The index of each group's choice, or None if nothing fits."""
    if not groups:
        return [] if max_bytes >= 0 else None
    costs = [cost for group in groups for cost in group]
    owner = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    time, error, size = (np.array([getattr(c, name) for c in costs], float) for name in ("time", "error", "nbytes"))
    usable = (error <= allowance) & np.isfinite(error)
    error = np.where(usable, error, 0.0)
    one_each = csr_array((np.ones(len(costs)), (owner, np.arange(len(costs)))))
    constraints = [LinearConstraint(one_each, 1, 1)]
    if 0 < allowance < math.inf:
        constraints.append(LinearConstraint(error[None] / allowance, ub=1))
    if max_bytes < math.inf:
        constraints.append(LinearConstraint(size[None], ub=max_bytes))

    def least(objective: NDArray[np.float64]) -> NDArray[np.bool_] | None:
        result = milp(
            objective * (len(costs) / (objective.sum() or 1.0)),  # the solver's tolerances are absolute
            constraints=constraints,
            integrality=np.ones(len(costs), int),
            bounds=Bounds(0, usable.astype(float)),
            options={"mip_rel_gap": 2e-3, "time_limit": 5, "presolve": False},  # presolve prints to stdout
        )
        chosen = None if result.x is None else np.asarray(result.x > 0.5)
        return chosen if chosen is not None and size[chosen].sum() <= max_bytes else None

    fastest = least(time)
    if fastest is None:
        return None
    if error[fastest].sum() > 0:
        constraints.append(LinearConstraint(time[None] / (time[fastest].sum() or 1.0), ub=1 + TIME_SLACK))
        more_accurate = least(error)
        if more_accurate is not None and error[more_accurate].sum() < error[fastest].sum():
            fastest = more_accurate
    starts = np.cumsum([0, *(len(group) for group in groups[:-1])])
    return [int(index) for index in np.flatnonzero(fastest) - starts]
