import copy
import math
import re

import pytest
import torch
from support import batch_for, mlp, relative, snapshot, tiny
from torch import nn

import thinbit
from thinbit import ThinbitError
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.titles import in_words, title


def schemes(plan):
    return [layer.scheme for layer in plan]


def batches(count=6, rows=32, features=64):
    return list(torch.randn(count, rows, features))


def kl(plain, model, batch):
    with torch.no_grad():
        p, q = (each(**batch).logits.double().log_softmax(-1) for each in (plain, model))
    return float((p.exp() * (p - q)).sum(-1).mean())


class Branches(nn.Module):
    """The output hardly depends on `quiet`, and never on `unused`."""

    def __init__(self, between=lambda x: x):
        super().__init__()
        self.loud, self.quiet, self.unused = (nn.Linear(64, 64) for _ in range(3))
        self.between = between

    def forward(self, x):
        return self.between(self.loud(x) + 0.01 * self.quiet(x))


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()


@pytest.mark.parametrize(
    "between", [lambda x: x, torch.Tensor.detach, NoBackward.apply], ids=["gradients", "detached", "no backward"]
)
def test_budget_goes_where_it_costs_least(scripted, between):
    plain, x = Branches(between), torch.randn(256, 64)
    model = copy.deepcopy(plain)
    plan = thinbit.autoquant(model, batches(), budget=0.02)
    assert plan["loud"].scheme.startswith("int8") and plan["quiet"].scheme.startswith("int4")
    assert plan["unused"].reason == "the workload never calls it"
    error = relative(model(x), plain(x))
    assert error <= 0.02 and plan.result.error == pytest.approx(error, rel=0.15)
    assert plan["loud"].error == pytest.approx(error, rel=0.3) and plan["quiet"].error < error / 3


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "vit"])
@pytest.mark.parametrize("budget", [0.001, 0.02])
def test_kl_budget_holds_on_unseen_inputs(scripted, kind, budget):
    plain = tiny(kind)
    model = copy.deepcopy(plain)
    plan = thinbit.autoquant(model, [batch_for(kind, 16) for _ in range(4)], budget=budget)
    assert plan.result.metric == "KL" and plan.result.seconds < plan.result.float_seconds
    assert 0 < kl(plain, model, batch_for(kind, 64)) <= budget


def test_layers_that_can_be_fused_share_a_scheme(scripted):
    model = tiny("llama")
    plan = thinbit.autoquant(model, [batch_for("llama", 8) for _ in range(4)], budget=0.01)
    assert len(set(schemes(plan))) > 1 and thinbit.fuse(model).notes == plan.notes


def test_budget_holds_with_an_outlier_channel(scripted):
    plain, data = mlp(64, 64), torch.randn(7, 32, 64)
    data[..., 3] *= 1000
    plain[0].weight.data[:, 3] *= 1e-3
    model = copy.deepcopy(plain)
    scripted.relative["int8+int8"] = 0.01
    plan = thinbit.autoquant(model, data[:6].unbind())
    assert schemes(plan) != ["int8+int8"] and relative(model(data[6]), plain(data[6])) <= 0.02


def test_held_out_inputs_overrule_the_prediction(scripted):
    """Only the verifying batches have outliers, so steps 1 to 4 cannot know that int8 activations fail."""
    plain, data = mlp(64, 64, 64), torch.randn(6, 32, 64)
    plain[0].weight.data[:, 3] = 0
    data[1::2, :, 3] *= 1000
    model = copy.deepcopy(plain)
    plan = thinbit.autoquant(model, data.unbind(), schemes=["int8+int8"])
    assert plan["0"].scheme == "float" and relative(model(data[1]), plain(data[1])) <= 0.02


def test_keeps_float_and_says_so_when_no_layer_gains(scripted):
    scripted.relative = {"float": 1.0}
    model = mlp(64, 64, 64)
    plan = thinbit.autoquant(model, batches())
    assert schemes(plan) == ["float"] * 2 and type(model[0]) is nn.Linear
    assert "Kept float: no scheme is faster" in str(plan) and plan["0"].reason == "no scheme is faster than float"


def test_keeps_float_when_the_whole_is_not_faster(scripted):
    scripted.whole_model = lambda used: 1.0 + 0.1 * sum(scheme != "float" for scheme in used)
    plan = thinbit.autoquant(mlp(64, 64, 64), batches())
    assert schemes(plan) == ["float"] * 2 and "not faster as a whole" in str(plan)


def test_uniform_plan_wins_when_layer_winners_lose_as_a_whole(scripted):
    scripted.whole_model = lambda used: 3.0 if len(set(used)) > 1 else 2.0 if "float" in used else 1.0
    plan = thinbit.autoquant(Branches(), batches(), schemes=["int8", "int4:g32"])
    assert schemes(plan) == ["int8", "int8", "float"] and plan.result.seconds == 1.0


@pytest.mark.parametrize(("budget", "expected"), [(math.inf, "int4:g128"), (0, "float")])
def test_extreme_budgets(scripted, budget, expected):
    assert schemes(thinbit.autoquant(mlp(64, 64, 64), batches(), budget=budget)) == [expected] * 2


def test_size_cap_comes_before_speed(scripted):
    scripted.relative = {"float": 1.0}
    model = mlp(64, 64, 64)
    plan = thinbit.autoquant(model, batches(), max_bytes=25_000)
    assert sum(parameter.nbytes for parameter in model.parameters()) == plan.result.bytes <= 25_000
    assert sorted(schemes(plan)) == ["float", "int8"] and "slower than float" in str(plan)


@pytest.mark.parametrize(("cap", "message"), [(1000, "less than the smallest plan"), (6000, "inside the budget")])
def test_impossible_cap_is_refused(scripted, cap, message):
    model = mlp(64, 64, 64)
    before = snapshot(model)
    with pytest.raises(ThinbitError, match=message):
        thinbit.autoquant(model, batches(), max_bytes=cap)
    assert snapshot(model) == before


def test_time_limit_stops_the_search(scripted):
    plan = thinbit.autoquant(mlp(64, 64), batches(), time_limit=0)
    assert scripted.timed == [] and schemes(plan) == ["float"] and "time limit" in str(plan)


def test_under_a_cap_a_short_time_goes_first_to_a_scheme_that_fits(scripted, monkeypatch):
    monkeypatch.setattr("thinbit.autotune.stopwatch.Stopwatch.time_layers.__defaults__", (0.0,))
    plan = thinbit.autoquant(mlp(256, 256), batches(features=256), bits=5, time_limit=1000)
    assert schemes(plan) == ["int4:g128"] and "time limit" in str(plan)


def test_own_metric(scripted):
    def largest_difference(reference, output):
        return (reference - output).abs().max()

    plain, x = Branches(), torch.randn(32, 64)
    model = copy.deepcopy(plain)
    plan = thinbit.autoquant(model, batches(), metric=largest_difference, budget=0.05)
    assert plan.result.metric == "largest_difference" and 0 < largest_difference(plain(x), model(x)) <= 0.05


def test_function_that_generates_is_recorded_and_replayed(scripted):
    plain, prompt = tiny("llama"), batch_for("llama", 1)
    model = copy.deepcopy(plain)
    plan = thinbit.autoquant(
        model, lambda m: m.generate(**prompt, min_new_tokens=60, max_new_tokens=60, do_sample=True), budget=0.002
    )
    assert {shape[1] for shape, *_ in scripted.timed} == {1, 12}
    assert 0 < plan.result.error <= 0.002 and kl(plain, model, batch_for("llama", 8)) < 0.004


def test_function_that_calls_only_a_part_is_judged_by_its_result(scripted):
    x = torch.randn(8, 64)
    plan = thinbit.autoquant(Branches(), lambda model: model.quiet(x))
    assert [scheme[:4] for scheme in schemes(plan)] == ["floa", "int8", "floa"] and "two or more batches" in str(plan)


def test_workload_sets_the_shapes_and_cannot_add_unjudged_layers(scripted):
    x = torch.randn(1, 64)
    plan = thinbit.autoquant(Branches(), batches(), workload=lambda model: model.unused(model(x)))
    assert {shape for shape, *_ in scripted.timed} == {(1, 1, 64)} and "error is unknown" in plan["unused"].reason


@pytest.mark.parametrize("form", [lambda x: x, lambda x: [x], lambda x: [(x,)], lambda x: iter([{"input": x}])])
def test_one_batch_in_any_form_is_split_for_verification(scripted, form):
    plan = thinbit.autoquant(nn.Linear(64, 64), form(torch.randn(32, 64)))
    assert plan[""].scheme != "float" and "two or more" not in str(plan)


def test_tuned_at_64_rows_runs_at_any():
    plain = mlp(64, 128, 64)
    model = copy.deepcopy(plain)
    plan = thinbit.autoquant(model, batches(rows=64), max_bytes=20_000, schemes=["int8", "int8+int8"], time_limit=30)
    assert plan.result.kernels_timed > 0 and plan.result.seconds > 0 and plan["0"].microseconds > 0
    for rows in (1, 16, 17, 5000):
        x = torch.randn(rows, 64)
        assert relative(model(x), plain(x)) < 0.02


def test_nothing_but_the_layers_changes(scripted):
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.ReLU(inplace=True), nn.Linear(64, 8))
    model[3].eval()
    inputs = batches()
    copies, state = copy.deepcopy(inputs), torch.get_rng_state()
    with torch.inference_mode():
        thinbit.autoquant(model, inputs)
    assert torch.equal(torch.get_rng_state(), state) and torch.backends.mha.get_fastpath_enabled()
    assert [module.training for module in model] == [True, True, True, False, True] and model[
        1
    ].num_batches_tracked == 0
    assert all(p.grad is None for p in model.parameters()) and model[0].bias.requires_grad
    assert all(map(torch.equal, inputs, copies)) and not any(module._forward_hooks for module in model)


def test_ctrl_c_at_any_call_leaves_the_model_as_it_was(scripted):
    model, inputs, calls = Branches(), batches(2), []
    before = snapshot(model)
    for fail_at in range(1, 100):

        def interrupted(x, fail_at=fail_at):
            calls.append(None)
            if len(calls) == fail_at:
                raise KeyboardInterrupt
            return x

        calls.clear()
        model.between = interrupted
        try:
            thinbit.autoquant(model, inputs)
            break
        except KeyboardInterrupt:
            assert snapshot(model) == before
    assert fail_at > 10


def test_padded_encoder_is_tuned(scripted):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    plan = thinbit.autoquant(
        encoder, [{"src": x, "src_key_padding_mask": padding} for x in torch.randn(4, 2, 5, 32)], max_bytes=55_000
    )
    assert plan["layers.0.linear1"].scheme != "float" and plan.result.error <= 0.02


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": []}, "inputs: is empty"),
        ({"inputs": ["text"]}, "inputs[0]: is str"),
        ({"inputs": [torch.ones(2, 64), torch.ones(2, 3)]}, "inputs[1]: the float model fails"),
        ({"inputs": [torch.ones(2, 64), torch.full((2, 64), math.nan)]}, "inputs[1]: the float model's own output"),
        ({"inputs": lambda model: None}, "no floating-point tensor"),
        ({"budget": -1}, "budget"),
        ({"budget": math.nan}, "budget"),
        ({"max_bytes": "1GB"}, "max_bytes"),
        ({"metric": "mse"}, "metric"),
        ({"metric": lambda reference, output: "bad"}, "must return one number"),
        ({"schemes": ["int9"]}, "unknown format"),
        ({"skip": ["nothing"]}, "matches no layer"),
        ({"workload": lambda model: 1 / 0}, "workload: the float model fails"),
    ],
)
def test_bad_arguments_are_named(scripted, arguments, message):
    model = mlp(64, 64)
    before = snapshot(model)
    with pytest.raises(ThinbitError, match=re.escape(message)):
        thinbit.autoquant(model, **{"inputs": batches()} | arguments)
    assert snapshot(model) == before


def test_quantized_model_is_refused():
    model = mlp(64, 64)
    thinbit.quantize(model, "int8")
    with pytest.raises(ThinbitError, match="already int8"):
        thinbit.autoquant(model, batches())


class TwoHeads(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.classes, self.boxes, self.finish = nn.Linear(64, 8), nn.Linear(64, 64), finish

    def forward(self, x):
        return self.finish(self.classes(x), self.boxes(x))


@pytest.mark.parametrize("finish", [lambda a, b: {"logits": a, "boxes": b}, lambda a, b: (a, (b * 100).long())])
def test_layer_that_feeds_only_an_output_nobody_compares_stays_in_float(scripted, finish):
    plan = thinbit.autoquant(TwoHeads(finish), batches(), max_bytes=18_000)
    assert plan["classes"].scheme != "float"
    assert (plan["boxes"].scheme, plan["boxes"].reason) == ("float", "no output that is compared depends on it")


def test_output_buffer_that_the_model_reuses_is_not_compared_with_itself(scripted):
    buffer = torch.empty(32, 64)
    plan = thinbit.autoquant(Branches(lambda y: buffer.copy_(y.detach())), batches(), budget=0.02)
    assert plan["loud"].scheme.startswith("int8") and plan.result.error > 1e-3


def test_compiled_part_is_seen(scripted):
    torch._dynamo.reset()
    model, inputs = nn.Sequential(mlp(64, 64, 64)), batches()
    model[0].compile(backend="eager")
    with torch.no_grad():
        model.eval()(inputs[0])
    assert "never calls" not in str(thinbit.autoquant(model, inputs, max_bytes=20_000, budget=1e300))
    assert all(layer.scheme != "float" for layer in thinbit.Plan.of(model))


def test_lack_of_time_is_not_blamed_on_the_schemes(scripted):
    assert "time ran out" in thinbit.autoquant(mlp(64, 64), batches(), time_limit=0).notes[-1]
    thinbit.autoquant(Branches(torch.Tensor.detach), batches())
    with pytest.raises(ThinbitError, match="time_limit: ran out"):  # with every timing in the cache
        thinbit.autoquant(Branches(torch.Tensor.detach), batches(), time_limit=0, max_bytes=30_000)


@pytest.mark.parametrize(("whole", "expected"), [(0.48, "int8"), (0.4, "int4:g32")])
def test_a_less_accurate_plan_must_be_faster_beyond_the_noise(scripted, whole, expected):
    """Layer by layer, int4 always promises a large gain."""
    scripted.whole_model = lambda schemes: whole if "int4:g32" in schemes else 0.5 if "int8" in schemes else 1.0
    torch.manual_seed(0)
    plan = thinbit.autoquant(mlp(64, 64, 64, 64), batches(), budget=0.06, schemes=["int8", "int4:g32"])
    assert min(layer.scheme for layer in plan if layer.kernels) == expected


@pytest.mark.parametrize(("ratios", "expected"), [([0.96, 0.8, 1.1], "int4:g32"), ([0.96, 0.95, 0.97], "int8")])
def test_the_layers_timings_decide_where_the_whole_models_scatter(scripted, monkeypatch, ratios, expected):
    """Both have the same median, of the mixed plan's time over the uniform plan's."""
    uniform = 3 * 64 * 64 * 0.5e-6 * len(batches())  # what the layers add up to
    samples = {"float": [2 * uniform] * 3, "uniform": [uniform] * 3, "mixed": [uniform * each for each in ratios]}
    monkeypatch.setattr("thinbit.autotune.verify.benchmark", lambda *_, **__: samples)
    plan = thinbit.autoquant(mlp(64, 64, 64, 64), batches(), budget=0.06, schemes=["int8", "int4:g32"])
    assert min(layer.scheme for layer in plan if layer.kernels) == expected


def test_every_kernel_has_a_title():
    assert all(title(name) != name for name in registry.KERNELS)
    route = ((1, "triton_gemv"), (8, "hopper_8bit_2"), (64, "hopper_8bit"), (None, "scaled_mm"))
    assert in_words(route) == "Triton GEMV up to 1 row; then H100 8-bit GEMM up to 64 rows; then PyTorch's FP8 GEMM"
