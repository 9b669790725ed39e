import copy
from collections import OrderedDict

import pytest
import torch
from support import batch_for, relative, snapshot, tiny
from torch import nn

import thinbit


def products(model, batch):
    calls = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(isinstance(module, nn.Linear))):
        model(**batch)
    return sum(calls)


@pytest.mark.parametrize(("kind", "saved"), [("llama", 6), ("bert", 4), ("t5", 8)])
@pytest.mark.parametrize("scheme", ["float", "int8", "int4:g32", "mxfp4+mxfp8"])
def test_same_output_from_fewer_products(kind, saved, scheme):
    model, batch = tiny(kind), batch_for(kind)
    thinbit.quantize(model, scheme)
    expected, before, count = model(**batch)[0], products(model, batch), len(list(model.parameters()))
    assert thinbit.fuse(model).notes == ()
    assert products(model, batch) == before - saved and len(list(model.parameters())) < count
    assert relative(model(**batch)[0], expected) < (1e-5 if scheme == "float" else 0.01)


def test_gradients_survive_and_it_compiles():
    torch._dynamo.reset()
    plain, batch = tiny("llama", attention_bias=True), batch_for("llama")
    model = copy.deepcopy(plain)
    thinbit.fuse(model)
    torch.compile(model, fullgraph=True, backend="aot_eager")(**batch, use_cache=False).logits.square().sum().backward()
    plain(**batch).logits.square().sum().backward()
    apart, fused = plain.model.layers[0].self_attn, model.model.layers[0].self_attn
    expected = torch.cat([apart.q_proj.weight.grad, apart.k_proj.weight.grad, apart.v_proj.weight.grad])
    assert relative(fused.qkv_fused.weight.grad, expected) < 1e-5


def test_siblings_with_other_or_changed_inputs_get_their_own_result():
    plain = nn.ModuleDict({"q": nn.Linear(8, 8), "k": nn.Linear(8, 4, bias=False), "v": nn.Linear(8, 4)})
    model, x, other = copy.deepcopy(plain), torch.randn(2, 8), torch.randn(2, 8)
    thinbit.fuse(model)
    for name, given in (("q", x), ("k", other), ("v", other), ("q", other), ("q", x)):
        torch.testing.assert_close(model[name](given), plain[name](given))
    x += 1
    torch.testing.assert_close(model["k"](x), plain["k"](x))


def test_what_cannot_be_fused_is_named():
    model = tiny("llama")
    thinbit.quantize(model, "fp8:tensor", skip=["*.0.mlp.up_proj"])
    notes = "\n".join(thinbit.fuse(model).notes)
    assert "fuse before quantizing" in notes and "schemes differ" in notes
    assert "Nothing fused" in thinbit.fuse(nn.Linear(4, 4)).notes[0]


def test_fused_model_quantizes_saves_and_loads(tmp_path):
    model, batch = tiny("llama"), batch_for("llama")
    thinbit.fuse(model)
    plan = thinbit.quantize(model, "nvfp4", skip=["*.1.self_attn.k_proj"])
    assert [plan[f"model.layers.{index}.self_attn.qkv_fused"].scheme for index in (0, 1)] == ["nvfp4", "float"]
    thinbit.save(model, tmp_path / "out")
    for loaded in (thinbit.load(tmp_path / "out"), thinbit.load(tmp_path / "out", tiny("llama"))):
        assert torch.equal(loaded(**batch).logits, model(**batch).logits)
    with pytest.raises(thinbit.ThinbitError, match="fuse first"):
        thinbit.quantize(tiny("llama"), plan)


def test_chained_and_shared_layers_stay_apart():
    chain = nn.Sequential(OrderedDict((name, nn.Linear(8, 8)) for name in ("w1", "w2", "w3")))
    layers = {name: nn.Linear(8, 8) for name in "qkv"}
    model = nn.ModuleList([chain, nn.ModuleDict(layers), nn.ModuleDict(layers)])
    before = snapshot(model)
    assert "is tied to" in thinbit.fuse(model).notes[0] and snapshot(model) == before
