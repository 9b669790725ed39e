import copy

import ml_dtypes
import numpy as np
import pytest
import torch
from rounding_cases import correlated
from support import DTYPES, SCHEMES, relative
from torch import nn

import thinbit
from thinbit import ThinbitError
from thinbit.quantization import hessian as hessians


def twins(inputs, outputs, scheme, data, dtype=torch.float32):
    """A float layer, and it quantized without and with data."""
    plain = nn.Linear(inputs, outputs, dtype=dtype).requires_grad_(False)
    blind, calibrated = copy.deepcopy(plain), copy.deepcopy(plain)
    thinbit.quantize(blind, scheme)
    return plain, blind, calibrated, thinbit.quantize(calibrated, scheme, calibration=data)


@pytest.mark.parametrize(
    ("scheme", "nearest"),
    [
        ("int8", lambda v: np.clip(np.round(v), -127, 127)),
        ("fp8", lambda v: np.clip(v, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(float)),
    ],
)
def test_codes_are_those_of_the_optimal_brain_surgeons_update(monkeypatch, scheme, nearest):
    """The textbook form, in float64: after each column, the rest move along a row of the shrinking inverse."""
    monkeypatch.setattr(hessians, "BAND", 32)
    x = nn.functional.normalize(correlated(400, 80))
    plain, _, layer, _ = twins(80, 12, scheme, list(x.split(150)))
    scale = layer.encoded().parts["scales"].view(torch.float32).double().numpy()[:, 0]
    weight, hessian = plain.weight.double().numpy(), (x.double().T @ x.double()).numpy()
    energy = hessian.diagonal().copy()
    inverse = np.linalg.inv(
        hessian + np.diag(energy * hessians.SHRINKAGE * 0.2**0.5 + energy.mean() * hessians.DAMPING)
    )
    for column in np.argsort(-energy):
        error = weight[:, column] - nearest(weight[:, column] / scale) * scale
        weight -= np.outer(error / inverse[column, column], inverse[column])
        inverse -= np.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    same = np.isclose(layer.encoded().decode().numpy(), weight, rtol=1e-4, atol=1e-7)
    assert same.all(1).sum() >= 11  # a near tie sends the rest of its row another way


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if "+" not in name] + ["fp8:block", "nvfp4:2of4"])
@pytest.mark.parametrize("inputs", [128, 150])
def test_every_format_loses_less_on_unseen_inputs_in_the_same_tensors(scheme, inputs):
    plain, blind, calibrated, _ = twins(inputs, 40, scheme, [correlated(2000, inputs)])
    x = correlated(300, inputs, seed=1)
    errors = [relative(x @ layer.encoded().decode().T, x @ plain.weight.T) for layer in (blind, calibrated)]
    assert errors[1] < 0.65 * errors[0]
    layouts = [{key: (t.shape, t.dtype) for key, t in layer.state_dict().items()} for layer in (blind, calibrated)]
    assert layouts[0] == layouts[1]


def _with(x, index, value):
    x[index] = value
    return x


@pytest.mark.parametrize("scheme", ["int4:g32", "mxfp4", "int8+int8", "fp8:2of4"])
@pytest.mark.parametrize(
    "data",
    [
        lambda: _with(correlated(200, 66), (..., slice(0, None, 2)), 0),
        lambda: correlated(1, 66),
        lambda: correlated(1, 66).expand(100_000, -1),
        lambda: torch.ones(50, 66),
        lambda: _with(correlated(200, 66), slice(150), 0),
        lambda: _with(correlated(200, 66), 0, 1e6),
        lambda: correlated(200, 66) * 1e-15,
        lambda: correlated(200, 66) * 1e15,
    ],
    ids=["dead channels", "one token", "rank one", "constant", "mostly zeros", "a loud token", "tiny", "huge"],
)
def test_poor_data_still_gives_a_layer_for_other_inputs(scheme, data):
    plain, blind, calibrated, _ = twins(66, 24, scheme, [data()])
    x = torch.randn(200, 66)
    assert relative(calibrated(x), plain(x)) < 1.7 * relative(blind(x), plain(x))


def test_plan_says_when_data_was_short_or_silent():
    assert "fewer tokens than input channels" in str(twins(64, 8, "int4", [torch.randn(3, 64)])[3])
    _, blind, calibrated, plan = twins(64, 8, "int4", [torch.zeros(3, 64), torch.empty(0, 64)])
    assert "without data" in str(plan) and not plan.calibrated and torch.equal(blind.codes, calibrated.codes)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_input_that_is_not_finite_is_refused(value):
    with pytest.raises(ThinbitError, match="input holds NaN or inf"):
        twins(64, 8, "int4", [_with(torch.randn(9, 64), (2, 2), value)])


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("scheme", ["int4", "nvfp4", "mxfp6", "float:2of4"])
def test_zero_and_extreme_rows_in_each_dtype(dtype, scheme):
    layer, x = nn.Linear(64, 3, dtype=dtype).requires_grad_(False), correlated(100, 64).to(dtype)
    layer.weight[0], layer.weight[1] = 0, 65504
    with torch.autocast("cpu", torch.bfloat16):
        thinbit.quantize(layer, scheme, calibration=[x])
    weight = layer.encoded().decode(dtype)
    assert not weight[0].any() and weight.isfinite().all() and weight[1].max() > 5e4
