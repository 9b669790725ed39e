import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint, milp

from thinbit.autotune.solve import Cost, solve

COSTS = st.builds(
    Cost, st.integers(1, 100), st.sampled_from([0, 1e-7, 3e-6, 1.1e-4, 2.3e-3, math.inf]), st.integers(1, 50)
)


@given(
    st.lists(st.lists(COSTS, min_size=1, max_size=3), max_size=5),
    st.sampled_from([0, 1e-5, 1e-3, 1.0]),
    st.sampled_from([40, 100, math.inf]),
)
def test_solution_is_as_fast_as_brute_force(groups, allowance, cap):
    def fits(costs):
        return sum(cost.error for cost in costs) <= allowance and sum(cost.nbytes for cost in costs) <= cap

    times = [sum(cost.time for cost in costs) for costs in itertools.product(*groups) if fits(costs)]
    picks = solve(groups, allowance, cap)
    assert (picks is None) == (not times)
    if picks is not None:
        chosen = [group[pick] for group, pick in zip(groups, picks, strict=True)]
        assert fits(chosen) and sum(cost.time for cost in chosen) <= min(times) * 1.015


def test_error_is_not_spent_on_a_gain_too_small_to_measure():
    assert solve([[Cost(100, 0, 1), Cost(50, 0.1, 1)], [Cost(1, 0, 1), Cost(0.9, 0.5, 1)]], 1.0, math.inf) == [1, 0]


@pytest.mark.parametrize(
    ("slower", "float_time", "noise", "expected"),
    [
        (Cost(105, 0.4, 1), 300, 0.08, 1),
        (Cost(105, 0.8, 1), 300, 0.08, 2),  # it saves too little error
        (Cost(110, 0.1, 1), 300, 0.08, 2),  # the difference can be measured
        (Cost(105, 0.4, 1), 300, 0.03, 2),
        (Cost(105, 0.4, 1), 112, 0.08, 2),  # it gives up much of the gain over float
    ],
)
def test_a_plan_within_the_noise_is_taken_if_it_saves_enough_error(slower, float_time, noise, expected):
    assert solve([[Cost(float_time, 0, 1), slower, Cost(100, 1, 1)]], 1.0, math.inf, noise) == [expected]


@pytest.mark.parametrize("cap", [math.inf, 0.8])
@pytest.mark.parametrize("seed", range(3))
def test_a_models_worth_of_groups_is_solved_as_well_as_by_branch_and_bound(seed, cap):
    random = np.random.default_rng(seed)
    sizes = np.repeat(random.integers(1, 9, 4), 15)[:, None] * [160, 80, 45, 41]
    times = sizes * [1, 1.05, 1.2, 1.15] + 20
    errors = random.lognormal(0, 1.5, (60, 1)) * [0, 0.01, 0.6, 1] * random.uniform(0.8, 1.2, (60, 4))
    allowance, cap = errors[:, 3].sum() * 0.1, sizes[:, 1].sum() * cap
    limits = LinearConstraint([errors.ravel(), sizes.ravel()], ub=[allowance, cap])
    one_each = LinearConstraint(np.kron(np.eye(60), np.ones(4)), 1, 1)
    best = milp(times.ravel(), constraints=[limits, one_each], integrality=1, options={"mip_rel_gap": 2e-3}).fun
    chosen = range(60), solve([list(map(Cost, *own)) for own in zip(times, errors, sizes, strict=True)], allowance, cap)
    assert errors[chosen].sum() <= allowance and sizes[chosen].sum() <= cap and times[chosen].sum() <= best * 1.012
