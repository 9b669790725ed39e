import copy
import pickle

import pytest
import torch
from support import MIXTURES, SCHEMES, batch_for, decoded_twin, relative, snapshot, tiny

import thinbit
from thinbit.nn.plan import Layer

EXPERTS = "model.layers.0.mlp.experts"


def routing(tokens, experts=6, chosen=2):
    shares, index = torch.rand(tokens, experts).topk(chosen)
    return torch.randn(tokens, 64), index, shares


def pair(kind, scheme):
    """A float layer of experts and its quantized twin."""
    plain = tiny(kind, num_hidden_layers=1, experts_implementation="eager").get_submodule(EXPERTS)
    for name, parameter in plain.requires_grad_(False).named_parameters():
        parameter.normal_(0, 0.1) if name.endswith("bias") else None
    layer = copy.deepcopy(plain)
    assert thinbit.quantize(layer, scheme)[""].scheme != "float"
    return plain, layer


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_has_its_usual_error(scheme):
    plain, layer = pair("mixtral", scheme)
    call = routing(9)
    assert 0 < relative(layer(*call), plain(*call)) < 2 * SCHEMES[scheme]


@pytest.mark.parametrize("kind", MIXTURES)
@pytest.mark.parametrize("tokens", [1, 3, 70])
def test_output_and_gradients_are_those_of_transformers_on_the_same_values(kind, tokens):
    plain, layer = pair(kind, "mxfp6")
    x, index, shares = routing(tokens)
    results = []
    for module in (layer, decoded_twin(plain, layer)):
        y = module(x.requires_grad_(), index, shares.requires_grad_())
        results.append((y, *torch.autograd.grad(y.square().sum(), (x, shares))))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_each_expert_has_its_own_scales():
    plain = tiny("mixtral").get_submodule(EXPERTS).requires_grad_(False)
    plain.down_proj[0] *= 1e4
    layer = copy.deepcopy(plain)
    thinbit.quantize(layer, "int8:tensor")
    assert relative(layer.down_proj[1], plain.down_proj[1]) < 0.02


def test_no_tokens_and_tokens_that_all_choose_the_same_experts():
    plain, layer = pair("qwen3_moe", "int8")
    assert layer(*routing(0)).shape == (0, 64)
    x, _, shares = routing(20)
    index = torch.tensor([[5, 0]] * 20)
    assert relative(layer(x, top_k_weights=shares, top_k_index=index), plain(x, index, shares)) < 0.03


@pytest.mark.parametrize("kind", MIXTURES)
def test_whole_model_shrinks_generates_and_survives_copies(kind):
    model, batch = tiny(kind), batch_for(kind)
    before, twin = thinbit.Plan.of(model)[EXPERTS].bytes, copy.deepcopy(model)
    plan = thinbit.quantize(model, "mxfp4")
    assert plan[EXPERTS].scheme == "mxfp4" and plan[EXPERTS].bytes == before * 4.25 / 32
    expected = model(**batch).logits
    assert relative(expected, decoded_twin(twin, model)(**batch).logits) < 1e-4
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(**batch).logits, expected)
    ids = batch["input_ids"][:1]
    wanted = twin.generate(ids, max_new_tokens=4, do_sample=False, eos_token_id=None, pad_token_id=0)
    assert thinbit.Generator(model).generate(ids, max_new_tokens=4).tolist() == wanted.tolist()
    assert model.bfloat16()(**batch).logits.dtype == torch.bfloat16


def test_one_graph_serves_every_token_count():
    torch._dynamo.reset()
    _, layer = pair("gpt_oss", "int4:g32")
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (3, 17, 200):
            x, *rest = routing(tokens)
            assert torch.equal(compiled(x.requires_grad_(), *rest), layer(x, *rest))


def test_a_failure_later_on_puts_the_experts_back(monkeypatch):
    model = tiny("gpt_oss")
    before, store = snapshot(model), thinbit.nn.quantize.store

    def failing(site, *arguments):
        if site.name == "lm_head":
            raise MemoryError
        return store(site, *arguments)

    monkeypatch.setattr("thinbit.nn.convert.KEEP_BYTES", 0)
    monkeypatch.setattr("thinbit.nn.quantize.store", failing)
    with pytest.raises(thinbit.ThinbitError, match="lm_head"):
        thinbit.quantize(model, "int8")
    assert snapshot(model) == before


def test_nan_skip_plans_and_calibration_are_told():
    model = tiny("mixtral").requires_grad_(False)
    model.get_submodule(EXPERTS).down_proj[3, 0, 0] = torch.nan
    with pytest.raises(thinbit.ThinbitError, match=f"{EXPERTS}: the weight holds 1 NaN"):
        thinbit.quantize(model, "int8")
    assert thinbit.quantize(model, "int8", skip=EXPERTS)[EXPERTS].reason == "skipped"
    plan = thinbit.quantize(tiny("mixtral"), thinbit.Plan((Layer(name=EXPERTS, scheme="fp8"),)))
    assert [layer.name for layer in plan if layer.scheme == "fp8"] == [EXPERTS]
    plan = thinbit.quantize(tiny("mixtral"), "int4:g32", calibration=[batch_for("mixtral", 8)])
    assert "without data" not in str(plan) and plan.calibrated and plan[EXPERTS].scheme == "int4:g32"


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_autoquant_times_and_prices_experts(scripted, kind):
    model, batches = tiny(kind, initializer_range=0.05), [batch_for(kind, 4) for _ in range(4)]
    twin = copy.deepcopy(model)
    plan = thinbit.autoquant(model, batches, budget=0.01, schemes=["int8"], skip=["*.self_attn", "lm_head"])
    assert plan[EXPERTS].scheme == "int8" and plan[EXPERTS].error > 0
    assert [entry for entry in scripted.timed if entry[2] == "float"] == [((48, 64), "experts", "float")]
    ours, theirs = (each(**batches[-1]).logits.log_softmax(-1).detach() for each in (model, twin))
    assert 0 < (theirs.exp() * (theirs - ours)).sum(-1).mean() < 0.01
