"""`quantize` one weight at a time, `--format` and `--for`."""

import json
import struct

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import batch_for, save_with_tokenizer, tiny

import thinbit as library


@pytest.mark.parametrize(
    ("kind", "scheme", "dtype"),
    [
        ("llama", "int4:g32", "float32"),
        ("gpt2", "nvfp4", "bfloat16"),
        ("bert", "int8", "float16"),
        ("mixtral", "fp8:tensor", "float32"),
        ("gpt_oss", "mxfp4", "bfloat16"),
        ("qwen3_moe", "float:2of4", "float32"),
    ],
)
def test_streaming_gives_what_quantizing_in_memory_does(thinbit, tmp_path, monkeypatch, kind, scheme, dtype):
    model, batch = tiny(kind), batch_for(kind)
    save_with_tokenizer(model, tmp_path / "float")
    (tmp_path / "float/model.safetensors").unlink()
    model.save_pretrained(tmp_path / "float", max_shard_size="100KB")
    model = type(model).from_pretrained(tmp_path / "float", dtype=getattr(torch, dtype))
    plan = library.quantize(model, scheme, skip="*.1")
    monkeypatch.setattr("thinbit.io.shards.SHARD_BYTES", 50_000)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    result = thinbit(
        "quantize", "float", "--scheme", scheme, "--skip", "*.1", "--dtype", dtype, "--out", "out", "--json"
    )
    assert result["streamed"] and len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    assert library.Plan.load("out/plan.json") == plan and result["bytes"] == library.nn.sites.model_bytes(model)
    assert torch.equal(library.load("out")(**batch)[0], model(**batch)[0])


def test_a_checkpoint_that_cannot_be_streamed_says_why(thinbit, tmp_path):
    save_with_tokenizer(model := tiny("llama"), tmp_path / "float")
    (tmp_path / "float/model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "float/pytorch_model.bin")
    assert "in memory, since its weights are not in safetensors" in thinbit(
        *["quantize", "float", "--scheme", "int8", "--out", "out"]
    )


def test_a_head_that_the_config_ties_but_the_files_do_not_keeps_its_own_values(thinbit, tmp_path):
    model = tiny("llama", tie_word_embeddings=False)
    model.config.tie_word_embeddings = True
    save_with_tokenizer(model, tmp_path / "float")
    thinbit(*["quantize", "float", "--scheme", "int8", "--dtype", "float32", "--out", "out"])
    loaded = library.load("out")
    assert torch.equal(loaded.model.embed_tokens.weight, model.model.embed_tokens.weight)
    torch.testing.assert_close(loaded.lm_head.weight.clone(), model.lm_head.weight.data, atol=0.01, rtol=0)
    thinbit(*["quantize", "float", "--scheme", "int8", "--format", "compressed-tensors", "--out", "out"])
    assert not json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"]


def test_streaming_keeps_chat_templates_and_generation_settings_of_the_config(thinbit, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_with_tokenizer(tiny("llama"), tmp_path / "float"))
    tokenizer.chat_template = {"default": "a", "tool_use": "b"}
    tokenizer.save_pretrained(tmp_path / "float")
    (tmp_path / "float/generation_config.json").unlink()
    config = json.loads((tmp_path / "float/config.json").read_text())
    (tmp_path / "float/config.json").write_text(json.dumps(config | {"do_sample": True, "temperature": 0.6}))
    thinbit("quantize", "float", "--scheme", "int8", "--out", "out")
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == tokenizer.chat_template
    assert library.load("out").generation_config.temperature == 0.6


@pytest.mark.parametrize("command", ["quantize --scheme int8 --out out", "generate --prompt Hi"])
@pytest.mark.parametrize(
    "claim",
    [
        {"num_hidden_layers": 10**9},
        {"vocab_size": 10**12},
        {"head_dim": 2**40},
        {"num_labels": 10**10},
        "header",
        "tensor",
    ],
)
def test_absurd_sizes_are_refused_before_memory_is_taken(refusal, tmp_path, monkeypatch, command, claim):
    save_with_tokenizer(tiny("llama"), tmp_path / "big")
    header = json.dumps({"a": {"dtype": "F32", "shape": [2**20, 2**20], "data_offsets": [0, 2**42]}}).encode()
    if isinstance(claim, dict):
        config = json.loads((tmp_path / "big/config.json").read_text())
        (tmp_path / "big/config.json").write_text(json.dumps(config | claim))
    else:
        length = 2**60 if claim == "header" else len(header)
        (tmp_path / "big/model.safetensors").write_bytes(struct.pack("<Q", length) + header)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    message = refusal(*command.split(), "big")
    assert "than the files hold" in message if isinstance(claim, dict) else "not a safetensors file" in message


@pytest.mark.parametrize("command", ["quantize --scheme int8 --out out", "generate --prompt Hi"])
def test_code_in_a_checkpoint_is_never_run(refusal, tmp_path, command):
    save_with_tokenizer(tiny("llama"), tmp_path / "custom")
    (tmp_path / "custom/mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}
    (tmp_path / "custom/config.json").write_text(json.dumps(config))
    assert "custom code" in refusal(*command.split(), "custom")


def test_a_failure_half_way_keeps_the_earlier_checkpoint(thinbit, refusal, tmp_path):
    model = tiny("mixtral").requires_grad_(False)
    save_with_tokenizer(model, tmp_path / "float")
    thinbit(*["quantize", "float", "--scheme", "int8", "--out", "out"])
    before = {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    model.model.layers[1].mlp.experts.down_proj[4, 0, 0] = torch.inf
    model.save_pretrained(tmp_path / "float")
    assert "layers.1.mlp.experts: the weight holds 1 inf" in refusal(
        *["quantize", "float", "--scheme", "fp8", "--out", "out"]
    )
    assert before == {file: file.read_bytes() for file in before}


@pytest.mark.parametrize("extra", ["", "--effort normal"])
def test_format_writes_compressed_tensors_which_the_other_commands_open(thinbit, refusal, tmp_path, extra):
    save_with_tokenizer(tiny("llama", num_hidden_layers=1), tmp_path / "float")
    line = f"quantize float --format compressed-tensors --out out {extra} --scheme".split()
    assert "cannot hold model.layers.0.mlp.down_proj" in refusal(*line, "int4:g64")
    assert "vLLM" not in thinbit(*line, "nvfp4")
    tensors = load_file(tmp_path / "out/model.safetensors")
    assert len({float(tensors[f"model.layers.0.self_attn.{n}_proj.weight_global_scale"]) for n in "qkv"}) == 1
    assert "vllm serve out" in thinbit(*line, "int4:g32")
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert config["format"] == "pack-quantized" and "lm_head" in config["ignore"]
    assert 0 < thinbit("eval", "out", "--tokens", "64", "--json")["kl"] < 0.5


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_tuning_for_vllm_offers_only_what_it_runs_and_keeps_fused_layers_alike(thinbit, scripted, tmp_path, kind):
    scripted.relative |= {"mxfp6": 0.01, "int4:g64": 0.1, "int4:g32:sym": 0.3}
    save_with_tokenizer(tiny(kind, tie_word_embeddings=True), tmp_path / "float")
    line = "tune float --for vllm --out out --budget inf --effort fast --skip *.0.self_attn.k_proj --json"
    result = thinbit(*line.split(), *(f"--scheme={name}" for name in ("mxfp6", "int4:g64", "int4:g32:sym")))
    layers = {layer["name"].removeprefix("model.layers."): layer for layer in result["plan"]["layers"]}
    assert [layers[f"0.self_attn.{name}_proj"]["scheme"] for name in "qkvo"] == ["float"] * 3 + ["int4:g64"]
    assert layers["0.mlp.down_proj" if kind == "llama" else "0.mlp.experts"]["scheme"] == "int4:g32:sym"
    assert "vLLM fuses" in layers["0.self_attn.q_proj"]["reason"] and "tied" in layers["lm_head"]["reason"]
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["config_groups"]
    assert library.Plan.of(library.load("out"))["model.layers.1.self_attn.v_proj"].scheme == "int4:g64"
