import copy
import io

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from support import relative
from torch import nn
from training_reference import RECIPES, products

import thinbit


def converted(inputs, outputs, recipe, bias=True, **options):
    layer = nn.Linear(inputs, outputs, bias)
    thinbit.train.convert(layer, recipe, min_features=0, **options)
    return layer


def step(layer, x, grad):
    layer.zero_grad()
    x = x.detach().requires_grad_()
    y = layer(x)
    y.backward(grad.to(y.dtype))
    return y.detach(), x.grad, layer.weight.grad


@pytest.mark.parametrize("recipe", RECIPES)
@given(tokens=st.integers(1, 70), inputs=st.integers(1, 100), outputs=st.integers(1, 70), strided=st.booleans())
def test_three_products_match_the_reference(recipe, tokens, inputs, outputs, strided):
    torch.manual_seed(tokens)
    layer = converted(inputs, outputs, recipe)
    x, grad = (torch.randn(width, tokens).t() * torch.logspace(-3, 1, tokens)[:, None] for width in (inputs, outputs))
    x, grad = (x, grad * 1e-7) if strided else (x.contiguous(), grad.contiguous())
    y, grad_x, grad_weight = products(recipe, x, layer.weight, grad)
    for found, expected in zip(step(layer, x, grad), (y + layer.bias.detach(), grad_x, grad_weight), strict=True):
        torch.testing.assert_close(found, expected.float(), rtol=1e-5, atol=1e-5 * float(expected.abs().max()))
    torch.testing.assert_close(layer.bias.grad, grad.sum(0))


@pytest.mark.parametrize(("recipe", "error"), [("fp8", 0.08), ("fp8:row", 0.05), ("mxfp8", 0.05), ("mxfp4", 0.25)])
def test_seven_tokens_give_gradients_close_to_floats(recipe, error):
    layer, x, grad = converted(64, 64, recipe), torch.randn(7, 64), torch.randn(7, 64)
    _, grad_x, grad_weight = step(layer, x, grad)
    assert 0.01 < relative(grad_x, grad @ layer.weight.detach()) < error
    assert 0.01 < relative(grad_weight, grad.t() @ x) < error


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_stays_so(recipe, value):
    layer, x, grad = converted(40, 50, recipe), torch.randn(9, 40), torch.randn(9, 50)
    broken = grad.clone()
    broken[3, 44] = value
    _, grad_x, grad_weight = step(layer, x, broken)
    assert not grad_x[3].isfinite().any() and not grad_weight[44].isfinite().any()
    assert all(each.isfinite().all() for each in step(layer, x, grad))
    x[2, 5] = value
    assert not layer(x)[2].isfinite().any()


@pytest.mark.parametrize("recipe", RECIPES)
def test_zeros_and_no_tokens(recipe):
    layer = converted(40, 50, recipe)
    y, grad_x, grad_weight = step(layer, torch.zeros(3, 40), torch.zeros(3, 50))
    assert torch.equal(y, layer.bias.expand(3, 50)) and not grad_x.any() and not grad_weight.any()
    y, grad_x, grad_weight = step(layer, torch.zeros(2, 0, 40), torch.zeros(2, 0, 50))
    assert y.shape == (2, 0, 50) and grad_x.shape == (2, 0, 40) and not grad_weight.any()


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_dtypes_are_those_of_a_plain_layer(dtype, autocast):
    layer, x = converted(40, 50, "fp8").to(dtype), torch.randn(3, 40, dtype=dtype)
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        y, grad_x, grad_weight = step(layer, x, torch.ones(3, 50))
        expected = nn.functional.linear(x, layer.weight, layer.bias).detach()
    assert (y.dtype, grad_x.dtype, grad_weight.dtype) == (expected.dtype, dtype, dtype)
    assert relative(y, expected) < 0.06


def test_a_loss_scaler_skips_the_step_that_overflows():
    layer, scaler = converted(32, 32, "fp8"), torch.amp.GradScaler("cpu", init_scale=2.0**17)
    optimizer, before, moved = torch.optim.SGD(layer.parameters(), 0.1), layer.weight.clone(), []
    for _ in range(4):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = layer(torch.ones(1, 32)).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(layer.weight, before))
    assert moved == [False, False, True, True]  # float16 ends below 2 ** 16


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4"])
def test_stochastic_rounding_has_no_bias_and_follows_the_seed(recipe):
    layer = converted(32, 32, recipe, bias=False, stochastic_rounding=True)
    layer.weight.data, x, grad = torch.eye(32), torch.eye(32), torch.randn(32, 32)
    runs = [step(layer, x, grad) for _ in range(200)]
    for index, expected in ((1, grad), (2, grad.t())):
        samples = torch.stack([run[index] for run in runs])
        assert relative(samples.mean(0), expected) < relative(samples[0], expected) / 10
    torch.manual_seed(5)
    first = step(layer, x, grad)
    torch.manual_seed(5)
    assert all(map(torch.equal, first, step(layer, x, grad)))


def test_result_can_be_changed_in_place_and_frozen_weights_get_no_gradient():
    layer, x = converted(40, 50, "fp8").requires_grad_(False), torch.randn(3, 40, requires_grad=True)
    layer(x).relu_().sum().backward()
    assert layer.weight.grad is None and x.grad.any()


def test_conv1d_of_gpt2():
    layer, x, grad = hf.pytorch_utils.Conv1D(50, 40), torch.randn(9, 40), torch.randn(9, 50)
    thinbit.train.convert(layer, "fp8:row", min_features=0)
    y, grad_x, grad_weight = products("fp8:row", x, layer.weight.t(), grad)
    torch.testing.assert_close(step(layer, x, grad), (y.float(), grad_x.float(), grad_weight.t().float()))


def test_copies_and_pickles_stay_converted():
    layer, x, file = converted(40, 50, "mxfp4"), torch.randn(3, 40), io.BytesIO()
    torch.save(layer, file)
    for other in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert other.weight is not layer.weight and torch.equal(other(x), layer(x))


@pytest.mark.parametrize("power", [1, 2])
def test_a_second_derivative_is_an_error(power):
    x = torch.randn(3, 40, requires_grad=True)
    (grad,) = torch.autograd.grad(converted(40, 50, "mxfp8")(x).pow(power).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


def test_wrong_input_is_refused():
    with pytest.raises(thinbit.ThinbitError, match=r"\(\.\.\., 40\)"):
        converted(40, 50, "fp8")(torch.randn(2, 20))


@pytest.mark.parametrize("change", ["in place", "load", "assign", "data"])
def test_a_changed_weight_is_seen(change):
    layer, x, new = converted(40, 50, "fp8", bias=False), torch.randn(3, 40), torch.randn(50, 40)
    for _ in range(3):
        layer(x).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    layer(x)
    if change == "in place":
        layer.weight.detach().copy_(new)
    elif change == "load":
        layer.load_state_dict({"weight": new})
    elif change == "assign":
        layer.weight.data = new
    else:
        layer.weight.data.copy_(new)
    torch.testing.assert_close(layer(x), products("fp8", x, new, None).float())


def test_a_call_that_is_too_small_to_gain_stays_in_float_unless_min_features_is_given(monkeypatch):
    monkeypatch.setattr("thinbit.train.linear.has_fp8", lambda _: True)
    for module in ("linear", "conversion"):
        monkeypatch.setattr(f"thinbit.train.{module}.MIN_WORK", 10 * 512 * 512)
    layer, x = nn.Linear(512, 512, bias=False), torch.randn(10, 512)
    in_float, in_fp8 = layer(x[:9]), products("fp8", x, layer.weight, None).float()
    assert any("fewer than 10 tokens" in note for note in thinbit.train.convert(layer, "fp8").notes)
    assert torch.equal(layer(x[:9]), in_float)
    torch.testing.assert_close(layer(x), in_fp8)
    assert not any("fewer than" in note for note in thinbit.train.convert(layer, "fp8", min_features=512).notes)
    assert not torch.equal(layer(x[:9]), in_float)


@pytest.mark.parametrize("recipe", ["fp8", "fp8:row"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_calls_of_scaled_mm_give_the_same_products(monkeypatch, recipe, dtype):
    """A CPU has the operator too, so the GPU's way of calling it can be checked here."""
    if recipe == "fp8:row" and dtype == torch.bfloat16 and torch.__version__ < "2.13":
        pytest.skip("row scales on a CPU need a later torch")
    layer, x, grad = converted(40, 50, recipe), torch.randn(7, 40), torch.randn(7, 50)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        expected = step(layer, x, grad)
        monkeypatch.setattr("thinbit.kernels.gemm.training.why_emulated", lambda _: None)
        torch.testing.assert_close(step(layer, x, grad), expected, rtol=0.01, atol=0.005)


def test_a_card_that_refuses_row_scales_gets_the_same_products_and_a_note(monkeypatch):
    def by_tensor_only(a, b, scale_a, scale_b, *rest, **options):
        assert scale_a.numel() == scale_b.numel() == 1
        return torch._scaled_mm(a, b, scale_a, scale_b, *rest, **options)

    layer, x, grad = converted(40, 50, "fp8:row"), torch.randn(7, 40), torch.randn(7, 50)
    with torch.autocast("cpu", torch.bfloat16):
        expected = step(layer, x, grad)
        for module in ("kernels.gemm.training", "train.conversion"):
            monkeypatch.setattr(f"thinbit.{module}.why_emulated", lambda _: None)
            monkeypatch.setattr(f"thinbit.{module}.why_scaled_afterwards", lambda _: "too new")
        monkeypatch.setattr("thinbit.kernels.gemm.training.scaled_mm", by_tensor_only)
        torch.testing.assert_close(step(layer, x, grad), expected, rtol=0.01, atol=0.005)
    for recipe, noted in (("fp8:row", True), ("fp8", False)):
        notes = thinbit.train.convert(torch.nn.Linear(64, 64), recipe, min_features=16).notes
        assert any("too new" in note for note in notes) == noted
