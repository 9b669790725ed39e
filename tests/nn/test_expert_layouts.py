"""Experts that lack transformers' common interface, and embedding tables."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import batch_for, decoded_twin, on_reference_kernels, relative, save_with_tokenizer, tiny

import thinbit
from thinbit.cli.main import run
from thinbit.nn.plan import Layer


@pytest.mark.parametrize("kind", ["llama4", "jetmoe"])
def test_experts_compute_what_transformers_does_with_their_values(kind):
    original, batch = tiny(kind), batch_for(kind)
    model = copy.deepcopy(original)
    plan = thinbit.quantize(model, "int4:g32")
    assert {layer.scheme for layer in plan if len(layer.shape) == 3} == {"int4:g32"}
    twin, gradients = decoded_twin(original, on_reference_kernels(model)), []
    for each in (pickle.loads(pickle.dumps(model)), twin):
        each(**batch, labels=batch["input_ids"]).loss.backward()
        gradients.append(each.model.layers[0].input_layernorm.weight.grad)
    assert relative(model(**batch).logits, twin(**batch).logits) < 1e-4 and relative(*gradients) < 1e-4


@pytest.mark.parametrize("kind", ["llama4", "jetmoe"])
def test_every_way_to_quantize_and_open_them_agrees(kind, tmp_path):
    model, batch, auto = tiny(kind), batch_for(kind), transformers.AutoModelForCausalLM
    source = save_with_tokenizer(model, tmp_path / "float")
    thinbit.quantize(model, "int8")
    thinbit.save(model, tmp_path / "saved")
    assert run(["quantize", source, "--scheme", "int8", "--device", "cpu", "--out", str(tmp_path / "streamed")]) == 0
    others = [
        thinbit.load(tmp_path / "saved"),
        thinbit.load(tmp_path / "streamed"),
        auto.from_pretrained(tmp_path / "saved"),
    ]
    others.append(auto.from_pretrained(source, quantization_config=thinbit.ThinbitConfig("int8")))
    others[-1].save_pretrained(tmp_path / "again")
    for other in (*others, auto.from_pretrained(tmp_path / "again")):
        assert torch.equal(other(**batch).logits, model(**batch).logits)


def test_shared_experts_compute_what_transformers_does():
    inkling = pytest.importorskip("transformers.models.inkling.modeling_inkling")
    config = SimpleNamespace(n_shared_experts=3, moe_intermediate_size=32, hidden_size=64, hidden_act="silu")
    original = inkling.InklingSharedExperts(config)
    for weight in original.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    layer, inputs = copy.deepcopy(original), (torch.randn(2, 5, 64), torch.rand(2, 5, 3))
    assert thinbit.quantize(layer, "int8")[""].scheme == "int8"
    assert relative(layer(*inputs), decoded_twin(original, layer)(*inputs)) < 0.01


@pytest.mark.parametrize("scheme", ["int8+int8", "int4:g32", "nvfp4"])
def test_embedding_tables_are_quantized_when_asked(scheme, tmp_path):
    original, batch, name = tiny("bert"), batch_for("bert"), "embeddings.word_embeddings"
    assert thinbit.quantize(copy.deepcopy(original), scheme)[name].scheme == "float"
    model, planned = copy.deepcopy(original), copy.deepcopy(original)
    plan = thinbit.quantize(model, scheme, embeddings=True, calibration=[batch], skip="*.position_embeddings")
    assert plan[name].scheme == scheme and plan["embeddings.position_embeddings"].scheme == "float"
    thinbit.quantize(planned, thinbit.Plan((Layer(name=name, scheme=scheme),)))
    thinbit.save(model, tmp_path)
    expected = torch.nn.functional.embedding(batch["input_ids"], original.get_submodule(name).weight)
    for each in (model, planned, thinbit.load(tmp_path)):
        assert 0 < relative(each.get_submodule(name)(batch["input_ids"]), expected) < 0.12
    assert torch.equal(thinbit.load(tmp_path)(**batch)[0], model(**batch)[0])


def test_dense_experts_compile_as_one_graph():
    thinbit.quantize(experts := tiny("llama4").model.layers[0].feed_forward.experts, "int8")
    x = torch.randn(8, 64) * torch.tensor([1, 0] * 4)[:, None]
    assert torch.equal(torch.compile(experts, fullgraph=True, backend="aot_eager")(x), experts(x))
