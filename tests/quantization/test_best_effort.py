import copy
import re

import pytest
import torch
from rounding_cases import correlated
from support import batch_for, relative, snapshot, tiny
from torch import nn

import thinbit
from thinbit import ThinbitError
from thinbit.formats.schemes import parse
from thinbit.measure.divergence import KL, Cosine, Relative
from thinbit.quantization.gptq import quantize_weight
from thinbit.quantization.hessian import Hessian
from thinbit.quantization.yaqa import plan_stages

CPU = torch.device("cpu")


def hessian_of(x):
    hessian = Hessian(x.shape[1], CPU)
    hessian.add(x)
    return hessian


def funnel():
    """Only a few directions of the first layer's output reach the model's."""
    return nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 8)).requires_grad_(False)


def kl(plain, model, batch):
    p, q = (each(**batch).logits.double().log_softmax(-1) for each in (plain, model))
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.parametrize("scheme", ["int4:g32", "nvfp4", "mxfp4", "fp8:block", "int8:tensor"])
def test_rows_compensate_for_each_other_in_every_format(scheme):
    weight, x, spec = torch.randn(150, 70), correlated(2000, 70), parse(scheme).weights
    gradients = [correlated(4000, 100), correlated(4000, 50)]
    factor, stages = hessian_of(x).cholesky(), plan_stages(list(map(hessian_of, gradients)), weight, None)

    def cost(stages):
        errors = (quantize_weight(weight, spec, factor, torch.float32, stages).decode() - weight) @ x.T
        return sum((g[:200] @ part).square().sum() for g, part in zip(gradients, errors.split(100), strict=True))

    assert cost(stages) < 0.5 * cost(None)


def test_feedback_is_the_least_squares_answer_to_the_earlier_rows_errors():
    gradients, scales, errors = correlated(100_000, 40).double(), torch.rand(40) + 0.5, torch.randn(40).double()
    exact = (gradients * scales).T @ (gradients * scales)
    exact += exact.diag().diag() * 2 * (40 / 100_000) ** 0.5  # the shrinkage
    (feedback,) = plan_stages([hessian_of(gradients)], torch.randn(40, 8), scales)[5]
    later = torch.tensor([row for row in range(40) if row not in feedback.earlier])
    best = torch.zeros(40).double()
    best[later] = torch.linalg.solve(
        exact[later][:, later], exact[later][:, feedback.earlier] @ errors[feedback.earlier]
    )
    assert relative(errors[feedback.earlier].float() @ feedback.matrix, best[feedback.rows].float()) < 0.05


def test_best_effort_rounds_against_the_models_output():
    plain, data, x = funnel(), list(torch.randn(8, 256, 64)), torch.randn(500, 64)
    errors = {}
    for effort in ("normal", "best"):
        model = copy.deepcopy(plain)
        plan = thinbit.quantize(model, "mxfp4", skip="1", calibration=data, effort=effort, fold=False)
        errors[effort] = relative(model(x), plain(x))
    assert errors["best"] < 0.7 * errors["normal"]
    assert "two-sided Hessians" in str(plan) and "no norm or bias may change" in str(plan)


@pytest.mark.parametrize("metric", [KL(), Relative(), Cosine()], ids=lambda metric: metric.name)
def test_a_metrics_gradient_is_autograds(metric):
    expected, mask = torch.randn(3, 5, 16), (torch.arange(5) < 4).expand(3, 5)
    actual = (expected + torch.randn(3, 5, 16)).requires_grad_()
    p, q = expected[:, :4], actual[:, :4]
    loss = {
        KL: nn.functional.kl_div(q.log_softmax(-1), p.softmax(-1), reduction="sum"),
        Relative: (q - p).square().sum(),
        Cosine: -torch.cosine_similarity(p.mean(1), q.mean(1)).sum(),
    }[type(metric)]
    outputs, slopes = metric.gradient(metric.select(expected), actual, mask)
    (ours,), (theirs,) = torch.autograd.grad(outputs, actual, slopes), torch.autograd.grad(loss, actual)
    torch.testing.assert_close(ours / ours.norm(), theirs / theirs.norm())


@pytest.mark.parametrize(
    ("kind", "scheme", "dtype"),
    [
        ("llama", "int4:g32", torch.float32),
        ("gpt2", "int4:g64:sym", torch.bfloat16),
        ("mixtral", "int4:g32", torch.float32),
    ],
)
def test_distillation_lowers_the_kl_and_is_saved(kind, scheme, dtype, tmp_path):
    everyone = {"num_experts_per_tok": 6} if kind == "mixtral" else {}  # so that no token changes its experts
    plain = tiny(kind, num_hidden_layers=1, initializer_range=0.1, **everyone).to(dtype)
    batch = batch_for(kind, 32)
    data = [batch] * 8  # a random model has too little structure for a few steps to carry over to other tokens
    normal, best = copy.deepcopy(plain), copy.deepcopy(plain)
    thinbit.quantize(normal, scheme, calibration=data)
    plan = thinbit.quantize(best, scheme, calibration=data, effort="best")
    before, after = map(
        float, re.search(r"Distillation took the KL .* from (\S+) to (\S+)\.", "\n".join(plan.notes)).groups()
    )
    with torch.no_grad():
        assert kl(plain, best, batch) < kl(plain, normal, batch) and after < before
        assert kl(plain, best, batch) == pytest.approx(after, rel=0.1)  # what was trained is what is stored
    assert all(p.requires_grad and p.grad is None for p in best.parameters() if p.is_floating_point())
    thinbit.save(best, tmp_path / "out")
    assert torch.equal(thinbit.load(tmp_path / "out")(**batch).logits, best(**batch).logits)


@pytest.mark.parametrize("options", [{"fold": False}, {"skip": "*norm"}])
def test_norms_keep_their_bits_where_they_may_not_change(options):
    plain = tiny("llama", num_hidden_layers=1, initializer_range=0.1)
    model, data = copy.deepcopy(plain), [batch_for("llama", 16)] * 6
    assert "Distillation took" in str(thinbit.quantize(model, "int4:g32", calibration=data, effort="best", **options))
    assert all(torch.equal(model.get_parameter(name), p) for name, p in plain.named_parameters() if "norm" in name)


def test_a_distillation_that_does_harm_is_dropped(monkeypatch):
    plain, data, x = funnel(), list(torch.randn(4, 256, 64)), torch.randn(500, 64)
    monkeypatch.setattr("thinbit.quantization.distill.SCALE_RATE", 10.0)
    model = copy.deepcopy(plain)
    assert "Distillation was dropped" in str(thinbit.quantize(model, "int4:g32", calibration=data, effort="best"))
    assert relative(model(x), plain(x)) < 0.15


def test_a_model_without_a_backward_pass_gets_gptq_and_the_plan_says_so():
    class Floored(nn.Sequential):
        def forward(self, x):
            return super().forward(x) // 0.001

    plan = thinbit.quantize(Floored(*funnel()), "int4:g32", calibration=list(torch.randn(3, 99, 64)), effort="best")
    assert plan.calibrated and str(plan).count("the backward pass failed") == 2


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_failure_while_distilling_leaves_the_model_as_it_was(failure, monkeypatch):
    def fail(*_):
        raise failure

    model = tiny("llama", num_hidden_layers=1)
    before = snapshot(model)
    monkeypatch.setattr(KL, "gradient", fail)
    with pytest.raises(ThinbitError if failure is MemoryError else failure):
        thinbit.quantize(model, "int4:g32", calibration=[batch_for("llama", 4)], effort="best")
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effort": "most"}, "expected 'fast', 'normal' or 'best'"),
        ({"effort": "best"}, "Pass calibration="),
        ({"effort": "fast", "calibration": [torch.ones(4, 64)]}, "does not calibrate"),
    ],
)
def test_a_wrong_effort_is_refused(options, message):
    with pytest.raises(ThinbitError, match=message):
        thinbit.quantize(funnel(), "int8", **options)
    with pytest.raises(ThinbitError, match=message):
        thinbit.autoquant(funnel(), [torch.randn(4, 64)], **options)


def test_autoquant_distils_its_plan_and_reports_the_error_of_what_it_applied(scripted):
    plain = tiny("llama", num_hidden_layers=1, initializer_range=0.1).requires_grad_(False)
    inputs = [batch_for("llama", 32) for _ in range(2)]
    data = [{"input_ids": inputs[1]["input_ids"].flip(0)}] * 8  # the verifying tokens, so that the gain is certain
    errors = {}
    for effort in ("normal", "best"):
        model = copy.deepcopy(plain)
        plan = thinbit.autoquant(model, inputs, calibration=data, bits=4.8, schemes=["int4:g32", "int8"], effort=effort)
        errors[effort] = kl(plain, model, inputs[1])
        assert plan.result.error == pytest.approx(errors[effort], rel=0.01)
    assert "Distillation took" in str(plan) and errors["best"] < errors["normal"]
