import pytest
import torch
from sampling_cases import SETTINGS, assert_follows, transformers_probabilities

from thinbit.llm.sampling import NOT_FINITE, Sampling, sampler

CPU = torch.device("cpu")


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_tokens_follow_the_distribution_of_transformers(settings):
    logits = torch.randn(40) * 2
    tokens = sampler(Sampling(**settings), CPU)(logits.expand(20_000, -1))
    assert_follows(tokens, transformers_probabilities(logits, **settings))


def test_equal_logits_share_a_fate():
    logits = torch.tensor([1.0, 3.0, 1.0, 0.0, 1.0]).expand(2000, -1)
    for settings in ({"top_k": 2}, {"top_p": 0.75}):
        assert set(sampler(Sampling(temperature=1.0, **settings), CPU)(logits).tolist()) == {0, 1, 2, 4}


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "top_k": 2, "top_p": 0.5}])
def test_a_row_that_is_not_finite_is_marked(settings):
    logits = torch.tensor([[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf, 30, 1]])
    assert sampler(Sampling(**settings), CPU)(logits).tolist() == [NOT_FINITE, NOT_FINITE, 1]
