import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import batch_for, python, save_with_tokenizer, tiny

import thinbit

Auto = transformers.AutoModelForCausalLM
Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("llama", "fp8+fp8"),
        ("llama", "int4:g32"),
        ("gpt2", "int8"),
        ("gemma", "nvfp4"),
        ("mixtral", "int4:g32"),
        ("qwen3_moe", "int8"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_loading_with_a_config_equals_quantizing_afterwards_and_every_way_back_agrees(tmp_path, kind, scheme):
    reference, batch = tiny(kind), batch_for(kind)
    reference.save_pretrained(tmp_path / "float")
    thinbit.quantize(reference, scheme, skip="*.1.mlp")
    expected = reference(**batch).logits
    model = Auto.from_pretrained(tmp_path / "float", quantization_config=thinbit.ThinbitConfig(scheme, skip="*.1.mlp"))
    assert thinbit.Plan.of(model) == thinbit.Plan.of(reference) and torch.equal(model(**batch).logits, expected)
    model.save_pretrained(tmp_path / "theirs", max_shard_size="100KB")
    thinbit.save(copy.deepcopy(model), tmp_path / "ours")
    reference.save_pretrained(tmp_path / "in place")
    assert torch.equal(thinbit.load(tmp_path / "in place")(**batch).logits, expected)
    for folder in ("theirs", "ours"):
        loaded, report = Auto.from_pretrained(tmp_path / folder, output_loading_info=True, device_map="cpu")
        assert not any(report.values()) and torch.equal(loaded(**batch).logits, expected)
        assert thinbit.nn.sites.model_bytes(loaded) == thinbit.nn.sites.model_bytes(reference)
        assert torch.equal(thinbit.load(tmp_path / folder)(**batch).logits, expected)
    loaded.save_pretrained(tmp_path / "again")
    again = Auto.from_pretrained(tmp_path / "again", dtype=torch.bfloat16)
    assert again(**batch).logits.dtype == torch.bfloat16


def test_each_float_weight_is_gone_before_the_next_arrives(tmp_path, monkeypatch):
    tiny("llama", tie_word_embeddings=False).save_pretrained(tmp_path)
    seen = []
    from thinbit.io.from_pretrained import Quantizing

    def watching(self, name, tensor, take=Quantizing._take):
        layers = [each for each in self.model.modules() if type(each) is torch.nn.Linear]
        seen.append((len(layers), all(layer.weight.is_meta for layer in layers)))
        take(self, name, tensor)

    monkeypatch.setattr(Quantizing, "_take", watching)
    Auto.from_pretrained(tmp_path, quantization_config=thinbit.ThinbitConfig("int8"))
    assert seen == [(count, True) for count in range(15, 0, -1)]


def test_importing_thinbit_is_enough_and_without_it_loading_fails(tmp_path):
    for kind, skip in (("llama", []), ("mixtral", ["*.self_attn", "lm_head"]), ("gpt_oss", ["*.self_attn", "lm_head"])):
        source = save_with_tokenizer(tiny(kind), tmp_path / "float" / kind)
        model = Auto.from_pretrained(source, quantization_config=thinbit.ThinbitConfig("int8", skip=skip))
        save_with_tokenizer(model, tmp_path / kind)
    text = transformers.pipeline("text-generation", model, tokenizer=transformers.AutoTokenizer.from_pretrained(source))
    expected = text("Hi", max_new_tokens=4, do_sample=False)[0]["generated_text"]
    opening = (
        "print(ascii(transformers.pipeline('text-generation', sys.argv[1])('Hi', max_new_tokens=4, do_sample=False)))"
    )
    assert ascii(expected) in python(f"import thinbit, transformers; {opening}", tmp_path / "gpt_oss")
    failing = f"""
import pytest, transformers
for folder in sys.argv[1:]:
    with pytest.raises(RuntimeError):
        transformers.AutoModelForCausalLM.from_pretrained(folder)
import thinbit
{opening}
"""
    assert ascii(expected) in python(failing, *(tmp_path / kind for kind in ("gpt_oss", "llama", "mixtral")))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (f"{Q}.scales", None),
        (f"{Q}.codes", torch.zeros(3, 3, dtype=torch.uint8)),
        (f"{Q}.zeros", torch.zeros(3)),
        ("model.norm.weight", None),
        ("model.norm.weight", torch.ones(3)),
        ("model.layers.0.mlp.experts.down.scales", None),
        ("model.layers.0.mlp.experts.down.weight", None),
    ],
)
def test_a_missing_extra_or_wrong_shaped_tensor_is_named(tmp_path, name, value):
    thinbit.quantize(model := tiny("qwen3_moe"), "int8")
    thinbit.save(model, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {name: value}
    save_file({key: each.clone() for key, each in tensors.items() if each is not None}, tmp_path / "model.safetensors")
    for load in (Auto.from_pretrained, thinbit.load):
        with pytest.raises(thinbit.ThinbitError, match=name):
            load(tmp_path)


def test_mistakes_while_quantizing_are_named(tmp_path):
    model = tiny("llama").requires_grad_(False)
    model.get_submodule(Q).weight[0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    config = thinbit.ThinbitConfig
    with pytest.raises(thinbit.ThinbitError, match="Did you mean 'int8'"):
        config("itn8")
    for options, words in (
        ({"quantization_config": config("int8")}, f"{Q}: the weight holds 1 NaN"),
        ({"quantization_config": config("int8", skip=["lm_haed"])}, "Did you mean 'lm_head'"),
        ({"quantization_config": config("int8", skip=Q), "intermediate_size": 32}, "mlp.down_proj.weight: has shape"),
        ({"quantization_config": config("int8", skip=Q), "num_hidden_layers": 3}, "layers.2.* lacks this tensor"),
        ({"quantization_config": config("int8"), "device_map": {"": "disk"}}, "disk_offload"),
    ):
        with pytest.raises(thinbit.ThinbitError, match=words):
            Auto.from_pretrained(tmp_path, **options)


def test_a_plan_is_a_scheme_and_trainer_trains_adapters(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path / "float")
    plan = thinbit.quantize(model, "int4:g32", skip="*.mlp")
    model = Auto.from_pretrained(tmp_path / "float", quantization_config=thinbit.ThinbitConfig(plan))
    assert [layer.scheme for layer in thinbit.Plan.of(model)] == [layer.scheme for layer in plan]
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    rows = [{"input_ids": ids, "labels": ids} for ids in batch_for("llama", 4)["input_ids"]]
    arguments = transformers.TrainingArguments(tmp_path / "run", max_steps=2, use_cpu=True, gradient_checkpointing=True)
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert all(each.any() for name, each in model.named_parameters() if "lora_B" in name)
