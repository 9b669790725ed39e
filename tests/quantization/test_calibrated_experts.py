import copy

import pytest
import torch
from rounding_cases import correlated
from support import MIXTURES, batch_for, relative, snapshot, tiny

import thinbit

EXPERTS = "model.layers.0.mlp.experts"


def layer_of(kind="mixtral"):
    return tiny(kind, num_hidden_layers=1, experts_implementation="eager").get_submodule(EXPERTS).requires_grad_(False)


def routed(tokens, experts, seed=0):
    """Each expert's tokens lie near a subspace of their own."""
    chosen = torch.tensor(experts).repeat(tokens)[:tokens]
    x = torch.stack(
        [row.roll(7 * int(expert)) for row, expert in zip(correlated(tokens, 64, seed), chosen, strict=True)]
    )
    return x, chosen[:, None], torch.ones(tokens, 1)


def error(plain, call, scheme="int4:g32", **options):
    layer = copy.deepcopy(plain)
    thinbit.quantize(layer, scheme, **options)
    return relative(layer(*call), plain(*call))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_each_expert_is_calibrated_on_its_own_tokens(kind):
    plain, (x, chosen, shares) = layer_of(kind), routed(3000, range(6))
    unseen = routed(300, range(6), seed=1)
    own = error(plain, unseen, calibration=[(x, chosen, shares)])
    assert own < 0.7 * error(plain, unseen, calibration=[(x, (chosen + 1) % 6, shares)])
    assert own < 0.6 * error(plain, unseen)


@pytest.mark.parametrize("tokens", [0, 2])
def test_a_rare_expert_learns_from_the_layers_other_tokens_and_the_plan_says_so(tokens):
    plain, x = layer_of(), correlated(2000, 64)
    chosen = torch.arange(2000)[:, None] % 5
    chosen[:tokens] = 5
    data, call = (
        [(x, chosen, torch.ones(2000, 1))],
        (correlated(200, 64, 1), torch.full((200, 1), 5), torch.ones(200, 1)),
    )
    assert error(plain, call, calibration=data) < 0.8 * error(plain, call)
    assert "1 of 6 experts got fewer tokens" in str(thinbit.quantize(plain, "int4:g32", calibration=data))


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8:block", "int8:2of4"])
def test_other_formats_gain_too(scheme):
    plain, unseen = layer_of(), routed(300, range(6), seed=1)
    assert error(plain, unseen, scheme, calibration=[routed(1500, range(6))]) < 0.8 * error(plain, unseen, scheme)


@pytest.mark.parametrize("kind", [*MIXTURES, "llama4", "jetmoe"])
def test_every_layout_is_calibrated_inside_its_model(kind):
    plain, batch = tiny(kind, num_hidden_layers=1).requires_grad_(False), batch_for(kind, 32)
    for table in (module for module in plain.modules() if isinstance(module, torch.nn.Embedding)):
        table.weight.copy_(correlated(*table.weight.shape))
    skip = [layer.name for layer in thinbit.Plan.of(plain) if len(layer.shape) != 3]
    models = [copy.deepcopy(plain) for _ in range(2)]
    thinbit.quantize(models[0], "int4:g32", skip=skip)
    plan = thinbit.quantize(models[1], "int4:g32", skip=skip, calibration=[batch_for(kind, 48)])
    without, calibrated = (relative(model(**batch).logits, plain(**batch).logits) for model in models)
    assert plan.calibrated and "without data" not in str(plan) and calibrated < 0.85 * without


def test_padding_is_left_out():
    plain, ids = tiny("mixtral", num_hidden_layers=1), batch_for("mixtral", 8)["input_ids"]
    mask = (torch.arange(ids.shape[1]) < 5).expand_as(ids).long()
    skip = [layer.name for layer in thinbit.Plan.of(plain) if len(layer.shape) != 3]
    plan = thinbit.quantize(plain, "int8", skip=skip, calibration=[{"input_ids": ids, "attention_mask": mask}])
    assert plan.notes[0] == "Calibrated on 40 tokens."


def test_nan_in_their_input_is_refused():
    layer, (x, *routing) = layer_of(), routed(50, range(6))
    before, x[3, 3] = snapshot(layer), torch.nan
    with pytest.raises(thinbit.ThinbitError, match="its input holds NaN"):
        thinbit.quantize(layer, "int8", calibration=[(x, *routing)])
    assert snapshot(layer) == before
