import math

import pytest
import scipy.special
import scipy.stats
import torch

from thinbit.measure.divergence import KL, Relative, default_metric


def measured(metric, reference, output, mask=None):
    return metric.estimate([metric.samples(metric.select(reference), metric.select(output), mask)])


def test_kl_matches_scipy_and_leaves_out_padding():
    reference, output, mask = (
        torch.randn(3, 5, 11),
        torch.randn(3, 5, 11),
        torch.arange(5) < torch.tensor([[5], [2], [1]]),
    )
    reference[..., 0] = output[..., 0] = -math.inf
    tokens = scipy.stats.entropy(scipy.special.softmax(reference, -1), scipy.special.softmax(output, -1), axis=-1)
    output[~mask] = math.nan
    assert measured(KL(), reference, output, mask).value == pytest.approx(tokens[mask].mean(), rel=1e-5)
    assert measured(KL(), reference, output).value == math.inf


def test_upper_bound_is_two_standard_errors_over_samples():
    reference, output = torch.randn(20, 7), torch.randn(20, 7)
    each = scipy.stats.entropy(reference.softmax(-1), output.softmax(-1), axis=-1)
    assert measured(KL(), reference, output).upper == pytest.approx(each.mean() + 2 * scipy.stats.sem(each), rel=1e-5)


def test_relative_error_is_that_of_the_worst_output():
    large, small = torch.randn(50, 50), torch.randn(2, 3)
    reference, output = {"a": large, "b": (small, None)}, {"a": large * 1.01, "b": (small * 1.1, None)}
    assert measured(Relative(), reference, output).value == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("metric", [KL(), Relative()])
def test_probe_directions_predict_the_error_of_a_small_change(metric):
    output, change, generator = torch.randn(2, 3, 20), 0.02 * torch.randn(2, 3, 20), torch.Generator().manual_seed(0)
    probes = [metric.probe(output, None, generator) for _ in range(2000)]
    predicted = sum(float((directions[0] * change).sum()) ** 2 / weight for _, directions, weight in probes) / len(
        probes
    )
    assert predicted == pytest.approx(measured(metric, output, output + change).value ** metric.power, rel=0.1)


def test_a_single_logit_is_judged_by_relative_error():
    assert isinstance(default_metric({"logits": torch.ones(4, 1)}), Relative)
    assert isinstance(default_metric({"logits": torch.ones(4, 2)}), KL)
