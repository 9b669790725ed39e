import copy
import math
import re

import pytest
import torch
from rounding_cases import correlated
from safetensors.torch import load_file
from support import batch_for, relative, snapshot, tiny
from torch import nn

import thinbit
from thinbit import ThinbitError
from thinbit.quantization import calibrate


class Sum(nn.Module):
    """Each layer counts for `ratio` times the one before."""

    def __init__(self, count, ratio, outputs=128):
        super().__init__()
        self.layers, self.ratio = nn.ModuleList(nn.Linear(128, outputs, bias=False) for _ in range(count)), ratio

    def forward(self, x):
        return sum(layer(x) * self.ratio**index for index, layer in enumerate(self.layers))


def batches(seed=1):
    return list(correlated(768, 128, seed).split(128))


def bits_in(tensors):
    return 8 * sum(tensor.nbytes for tensor in tensors) / (4 * 128 * 128)


def stored(model, folder):
    thinbit.save(model, folder)
    tensors = load_file(folder / "model.safetensors")
    return [tensor for name, tensor in tensors.items() if name.endswith(("codes", "scales", "zeros"))]


def test_bits_go_to_the_layers_that_matter_most(scripted, tmp_path):
    model = Sum(4, 3)
    plan = thinbit.autoquant(model, batches(), bits=6.3)
    assert [layer.scheme[:4] for layer in plan] == ["int4", "int4", "int8", "int8"]
    assert 6 < bits_in(stored(model, tmp_path / "out")) <= 6.3
    assert plan.result.budget is None and "most accurate plan that fits" in str(plan)


def test_bits_count_the_checkpoint_and_with_max_bytes_the_memory(scripted, tmp_path):
    alone, both, padded = Sum(4, 1, 120), Sum(4, 1, 120), 128 / 120  # the kernels' layout has 128 outputs
    plan = thinbit.autoquant(alone, batches(), bits=4.7, schemes=["int8", "int4:g32", "int4:g128"])
    assert {(layer.scheme, layer.kernels[0][1]) for layer in plan} == {("int4:g32", "simd_int16")}
    assert bits_in(stored(alone, tmp_path / "out")) * padded == pytest.approx(4 + (16 + 4) / 32)
    thinbit.autoquant(both, batches(), bits=4.7, max_bytes=10**6)
    assert bits_in(both.parameters()) * padded <= 4.7 < bits_in(alone.parameters()) * padded


def test_a_cap_between_four_bits_and_eight_gets_int5_on_a_cpu(scripted):
    assert "int5:g128" in {layer.scheme for layer in thinbit.autoquant(Sum(2, 1), batches(), bits=5.4)}


def test_float_is_the_most_accurate_plan_where_it_fits(scripted):
    plan = thinbit.autoquant(Sum(2, 1), batches(), bits=32)
    assert {layer.scheme for layer in plan} == {"float"} and "nothing is more accurate" in str(plan)


def test_calibration_buys_speed_in_the_same_budget(scripted):
    plain, x = Sum(6, 1.2), correlated(500, 128, seed=9)
    blind, calibrated = copy.deepcopy(plain), copy.deepcopy(plain)
    slow = thinbit.autoquant(blind, batches(), budget=0.03)
    fast = thinbit.autoquant(calibrated, batches(), budget=0.03, calibration=batches(2))
    assert fast.calibrated and not slow.calibrated and fast.result.seconds < 0.8 * slow.result.seconds
    assert relative(calibrated(x), plain(x)) <= 0.03


def test_with_the_budget_lifted_only_the_winning_scheme_is_calibrated(scripted, monkeypatch):
    rounded, quantize_weight = [], calibrate.quantize_weight
    monkeypatch.setattr(
        calibrate, "quantize_weight", lambda *args: rounded.append(str(args[1])) or quantize_weight(*args)
    )
    plan = thinbit.autoquant(Sum(6, 1.2), batches(), budget=float("inf"), calibration=batches(2))
    assert plan.calibrated and rounded == [layer.scheme for layer in plan]


@pytest.mark.parametrize("budget", [0.015, 0.04])
def test_budget_is_spent(scripted, budget):
    plain, x = Sum(24, 1.1), correlated(500, 128, seed=9)
    model = copy.deepcopy(plain)
    thinbit.autoquant(model, batches(), budget=budget)
    assert 0.75 * budget <= relative(model(x), plain(x)) <= budget


def test_error_that_the_plan_reports_is_that_of_the_folded_model(scripted):
    plain, inputs = tiny("llama"), [batch_for("llama", 16)] * 2
    model, calibration = copy.deepcopy(plain), [batch_for("llama", 32)]
    plan = thinbit.autoquant(model, inputs, budget=0.05, metric="relative", calibration=calibration)
    assert "folded" in str(plan)
    assert plan.result.error == pytest.approx(relative(model(**inputs[0]).logits, plain(**inputs[0]).logits), rel=0.05)


def test_model_that_stays_in_float_keeps_no_fold(scripted):
    model, scripted.whole_model = tiny("llama"), lambda schemes: 1.0
    before = copy.deepcopy(model.state_dict())
    plan = thinbit.autoquant(model, [batch_for("llama", 8) for _ in range(2)], calibration=[batch_for("llama", 32)])
    assert all(torch.equal(model.get_parameter(name), before[name]) for name in before) and not plan.calibrated


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 2}, "bits: 2 allows 8,192 bytes"),
        ({"bits": math.nan}, "bits: must be a number"),
        ({"bits": 5, "budget": 1e-4}, "bits: no plan of at most"),
        ({"budget": None}, "Give bits or max_bytes"),
        ({"calibration": batches()[1:2]}, "only batches that must verify"),
    ],
)
def test_what_cannot_be_met_is_refused(scripted, options, message):
    model = Sum(2, 1)
    before = snapshot(model)
    with pytest.raises(ThinbitError, match=re.escape(message)):
        thinbit.autoquant(model, batches(), **options)
    assert snapshot(model) == before


def test_the_most_accurate_plan_does_not_buy_a_trace_of_accuracy_with_a_slow_kernel(scripted):
    scripted.slowdown = 10
    plan = thinbit.autoquant(Sum(4, 3), batches(), bits=6.3)
    assert [layer.kernels[0][1] for layer in plan if "int4" in layer.scheme] == ["simd_int16"] * 2
