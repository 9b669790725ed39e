import copy

import peft
import pytest
import torch
from support import batch_for, decoded_twin, on_reference_kernels, quantized_linear, relative, snapshot, tiny

import thinbit
from thinbit.nn.adapters import check_savable

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:thinbit. a change")


def adapted(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", **options))


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("kind", "scheme", "options"),
    [
        ("llama", "int8", {}),
        ("llama", "int8+int8", {}),
        ("llama", "int8:g32", {"use_dora": True}),
        ("gpt2", "int8", {}),
    ],
)
def test_every_adapter_trains_and_the_merged_model_is_close(kind, scheme, options, first):
    model, batch = tiny(kind), batch_for(kind)
    model = adapted(model, **options) if first else model
    plan = thinbit.quantize(model, scheme)
    model = model if first else adapted(model, **options)
    assert all(layer.reason == "part of a LoRA adapter" for layer in plan if ".lora_" in layer.name)
    start = model.eval()(**batch).logits.detach()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    optimizer, losses = torch.optim.Adam(trained.values(), 0.01), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model(**batch, labels=batch["input_ids"]).loss)
        losses[-1].backward()
        optimizer.step()
    assert len(trained) >= 16 and all(each.grad.any() for each in trained.values()) and losses[-1] < losses[0]
    unmerged = model(**batch).logits
    merged = model.merge_and_unload(safe_merge=first)
    assert relative(merged(**batch).logits, unmerged) < 0.06 < 0.3 < relative(start, unmerged)
    assert {layer.scheme for layer in thinbit.Plan.of(merged) if "mlp" in layer.name} == {scheme}


@pytest.mark.parametrize("scheme", ["int4:g32", "nvfp4", "mxfp6", "fp8:block", "int8:2of4", "float:2of4"])
def test_a_change_is_rounded_once_and_no_change_keeps_every_value(scheme):
    _, layer = quantized_linear(64, 32, scheme)
    before = layer.weight.clone()
    layer.weight.data += torch.zeros(32, 64)
    assert torch.equal(layer.weight, before)
    _, other = quantized_linear(64, 32, "float")
    wanted = other.weight.clone()
    layer.weight.data.copy_(wanted)
    thinbit.quantize(other, scheme)
    assert relative(layer.weight, wanted) <= relative(other.weight, wanted)


@pytest.mark.filterwarnings("error")
def test_a_change_that_rounding_loses_is_told_and_a_bad_one_changes_nothing():
    _, layer = quantized_linear(64, 32, "int4:g32")
    with pytest.warns(UserWarning, match="Keep the adapter unmerged"):
        layer.weight.data -= 1e-4 * torch.randn(32, 64)
    before = snapshot(layer)
    for values, words in ((torch.full((32, 64), torch.nan), "NaN"), (torch.ones(64, 32), "shape")):
        with pytest.raises(thinbit.ThinbitError, match=words):
            layer.weight.data = values
    assert snapshot(layer) == before


def test_tying_again_changes_nothing():
    model, batch = tiny("llama"), batch_for("llama")
    thinbit.quantize(model, "int8")
    other = copy.deepcopy(model)
    model.tie_weights()
    assert torch.equal(model(**batch).logits, other(**batch).logits)


@pytest.mark.filterwarnings("error:thinbit")
def test_a_quantized_layer_in_modules_to_save_trains_as_a_float_copy():
    thinbit.quantize(model := tiny("llama", tie_word_embeddings=False), "int8")
    values, ids = model.lm_head.weight.clone(), batch_for("llama")["input_ids"]
    adapted(model, modules_to_save=["lm_head"])(ids, labels=ids).loss.backward()
    weight = model.lm_head.modules_to_save["default"].weight
    assert torch.equal(weight, values) and weight.grad.any()


EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.filterwarnings(
    "ignore:Setting `save_embedding_layers`", "ignore:Model has `tie", "ignore:Unsupported layer"
)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_moe", EXPERTS),
        ("gpt_oss", EXPERTS),
        ("llama4", EXPERTS),
        ("mixtral", {"target_modules": "all-linear"}),
        ("jetmoe", {"target_modules": ["kv_proj"], "target_parameters": ["input_linear.weight"]}),
        ("llama", {"target_modules": "all-linear", "use_dora": True}),
        ("gemma", {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
        ("llama", {"target_modules": ["up_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", {"target_modules": ["up_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["up_proj"], "trainable_token_indices": [1, 5, 7]}),
        ("llama", {"target_modules": ["up_proj"], "target_parameters": ["q_proj.weight"]}),
        ("gpt2", {"target_modules": ["c_attn"]}),
    ],
)
def test_an_adapter_moves_between_a_float_and_a_fused_quantized_base(kind, options, tmp_path):
    quantized, batch = tiny(kind), batch_for(kind)
    plain = copy.deepcopy(quantized)
    thinbit.fuse(quantized)
    thinbit.quantize(quantized, "int8")
    bases = [decoded_twin(plain, quantized), on_reference_kernels(quantized)]
    for first, second in (bases, bases[::-1]):
        source = peft.get_peft_model(copy.deepcopy(first), peft.LoraConfig(r=4, **options)).eval()
        for parameter in (each for each in source.parameters() if each.requires_grad):
            parameter.data += 0.03 * torch.randn_like(parameter)
        source.save_pretrained(tmp_path)
        target = peft.PeftModel.from_pretrained(copy.deepcopy(second), tmp_path, is_trainable=True).eval()
        outputs = [each(**batch, labels=batch["input_ids"]) for each in (source, target)]
        assert (
            relative(outputs[1].logits, outputs[0].logits)
            < 1e-4
            < 0.01
            < relative(first(**batch).logits, outputs[0].logits)
        )
        gradients = []
        for each, output in zip((source, target), outputs, strict=True):
            output.loss.backward()
            gradients.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]))
        assert relative(*gradients) < 1e-3
    for base in bases:
        base.load_adapter(tmp_path)
    assert relative(*(base(**batch).logits for base in bases)) < 1e-4


@pytest.mark.filterwarnings("ignore:Unsupported layer")
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_under_an_adapter_are_quantized_and_merge(kind):
    model, batch = tiny(kind, num_experts_per_tok=6), batch_for(kind)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **EXPERTS)).eval()
    expected = model(**batch).logits
    assert {layer.scheme for layer in thinbit.quantize(model, "int8") if len(layer.shape) == 3} == {"int8"}
    with model.disable_adapter():
        assert relative(model(**batch).logits, expected) > 0.2
    assert relative(model(**batch).logits, expected) < 0.05
    assert relative(model.merge_and_unload()(**batch).logits, expected) < 0.05


def test_saving_a_model_with_adapters_is_refused_with_advice_that_works(tmp_path):
    thinbit.quantize(model := tiny("llama"), "int8")
    model, batch = adapted(model, init_lora_weights=False).eval(), batch_for("llama")
    expected = model(**batch).logits
    with pytest.raises(thinbit.ThinbitError, match=r"save_pretrained\(folder\).*model.unload\(\)"):
        check_savable(model)
    model.save_pretrained(tmp_path / "adapter")
    thinbit.save(model.unload(), tmp_path / "base")
    loaded = peft.PeftModel.from_pretrained(thinbit.load(tmp_path / "base"), tmp_path / "adapter")
    assert torch.equal(loaded(**batch).logits, expected)
    check_savable(loaded.merge_and_unload())


@pytest.mark.parametrize("tied", [True, False])
def test_resizing_a_quantized_vocabulary_says_to_resize_first(tied):
    thinbit.quantize(model := tiny("llama", tie_word_embeddings=tied), "int8")
    model.resize_token_embeddings(320, pad_to_multiple_of=64)
    before = snapshot(model)
    for options in ({"new_num_tokens": 330}, {"new_num_tokens": 300}, {"pad_to_multiple_of": 128}):
        with pytest.raises(thinbit.ThinbitError, match="Resize first"):
            model.resize_token_embeddings(**options)
    assert snapshot(model) == before
    thinbit.dequantize(model).resize_token_embeddings(330, mean_resizing=False)
    assert thinbit.quantize(model, "int8")["lm_head"].shape == (330, 64)
