import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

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
