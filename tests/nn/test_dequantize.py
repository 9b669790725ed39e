import copy

import peft
import pipelines
import pytest
import torch
import transformers
from support import batch_for, decoded_twin, mlp, on_reference_kernels, relative, tiny

import thinbit
from thinbit.nn.patch import ORIGINAL


def outline(model):
    modules = [
        (name, type(each), list(each._buffers), len(each._forward_pre_hooks)) for name, each in model.named_modules()
    ]
    return modules, [(name, each.shape, each.dtype, each.requires_grad) for name, each in model.named_parameters()]


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("llama", "fp8:block+fp8:block"),
        ("gemma", "int4:g32"),
        ("gpt2", "int8"),
        ("falcon", "nvfp4"),
        ("qwen3_moe", "int8:2of4"),
        ("gpt_oss", "mxfp4"),
        ("llama4", "int8"),
        ("jetmoe", "int8"),
        ("t5", "int8:tensor"),
    ],
)
def test_the_original_modules_come_back_with_the_quantized_values(kind, scheme, tmp_path):
    original, batch = tiny(kind), batch_for(kind)
    model = copy.deepcopy(original)
    thinbit.fuse(model)
    thinbit.quantize(model, scheme, embeddings=True)
    expected = decoded_twin(copy.deepcopy(original), model)(**batch).logits
    assert thinbit.dequantize(model) is model
    assert outline(model) == outline(original) and "thinbit" not in str([vars(each).keys() for each in model.modules()])
    model.save_pretrained(tmp_path)
    for each in (model, type(model).from_pretrained(tmp_path)):
        torch.testing.assert_close(each(**batch).logits, expected)
    assert not torch.allclose(expected, original(**batch).logits, atol=1e-4)


@pytest.mark.parametrize("dequantize", [thinbit.dequantize, lambda model: model.dequantize()])
def test_a_model_from_from_pretrained_is_saved_as_a_float_one(tmp_path, dequantize):
    tiny("mixtral").save_pretrained(tmp_path / "float")
    auto, batch = transformers.AutoModelForCausalLM, batch_for("mixtral")
    model = auto.from_pretrained(tmp_path / "float", quantization_config=thinbit.ThinbitConfig("int8"))
    expected = on_reference_kernels(model)(**batch).logits
    dequantize(model).save_pretrained(tmp_path / "back")
    assert (tmp_path / "back/config.json").read_text() == (tmp_path / "float/config.json").read_text()
    assert relative(auto.from_pretrained(tmp_path / "back")(**batch).logits, expected) < 1e-4
    assert model.half().dtype == torch.float16


def test_a_sibling_without_a_bias_gets_none_from_the_fused_layer():
    model = tiny("llama", attention_bias=True)
    model.model.layers[0].self_attn.k_proj.bias = None
    before = outline(model)
    thinbit.fuse(model)
    assert outline(thinbit.dequantize(model)) == before


def test_a_hook_on_a_fused_layer_stays():
    thinbit.fuse(model := tiny("llama"))
    calls = []
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))
    thinbit.dequantize(model)(**batch_for("llama"))
    assert calls == [1]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_adapters_stay_on_and_then_merge_exactly(kind):
    thinbit.quantize(model := tiny(kind), "int4:g32")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, batch = peft.get_peft_model(on_reference_kernels(model), config).eval(), batch_for(kind)
    expected, trained = model(**batch).logits, model.get_nb_trainable_parameters()[0]
    thinbit.dequantize(model)
    assert model.get_nb_trainable_parameters()[0] == trained
    assert relative(model.merge_and_unload()(**batch).logits, expected) < 1e-4


@pytest.mark.parametrize("kind", ["gpt2", "gemma", "mixtral"])
def test_layers_that_did_not_record_their_class_get_it_back(kind):
    model = tiny(kind)
    before = [type(each) for each in model.modules()]
    thinbit.quantize(model, "int8")
    for module in model.modules():
        vars(module).pop(ORIGINAL, None)
    assert [type(each) for each in thinbit.dequantize(model).modules()] == before


def test_a_pipeline_loses_its_fused_step_too():
    pipeline = pipelines.flux()
    before = [type(each) for each in pipeline.transformer.modules()]
    thinbit.diffusion.optimize(pipeline, "int8")
    assert [type(each) for each in pipeline.transformer.modules()] != before
    assert [type(each) for each in thinbit.dequantize(pipeline).transformer.modules()] == before


def test_a_model_without_values_is_refused_and_unchanged():
    thinbit.quantize(model := mlp(32, 32, 32), "int8")
    model[2].to("meta")
    before = outline(model)
    with pytest.raises(thinbit.ThinbitError, match="2: is offloaded"):
        thinbit.dequantize(model)
    with pytest.raises(thinbit.ThinbitError, match="expected a torch"):
        thinbit.dequantize("folder")
    assert outline(model) == before
