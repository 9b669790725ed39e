"""GGUF files, read back by the gguf package and by transformers. `test_llama_cpp.py` runs them."""

import copy
import json

import families
import gguf
import pytest
import torch
import transformers as hf
from gguf_cases import SIZE, TOKENIZERS, build, export, tokenizer_of
from support import decoded_twin, mlp, relative
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors

import thinbit
from thinbit import ThinbitError
from thinbit.formats.schemes import parse
from thinbit.io.gguf import SCHEMES, GgufExport, check_model, file_bytes, refusal
from thinbit.nn.reordered import reorder
from thinbit.nn.sites import find_sites

YARN = families.STRETCHED | {"rope_type": "yarn"}
DOWN = "blk.0.ffn_down.weight"


class Written:
    def __init__(self, model, folder, tokenizer=None):
        self.file, notes = export(model, tokenizer or tokenizer_of(), folder)
        self.notes, self.reader = " ".join(notes), gguf.GGUFReader(self.file)
        self.tensors = {tensor.name: tensor for tensor in self.reader.tensors}

    def __getitem__(self, key):
        return self.reader.fields[key].contents()

    def type(self, name):
        return self.tensors[name].tensor_type.name

    def values(self, name):
        return torch.tensor(gguf.dequantize(self.tensors[name].data, self.tensors[name].tensor_type))


@pytest.mark.parametrize(
    ("scheme", "kind", "steps"),
    [
        ("int4:g32:sym", "Q4_0", 0),
        ("int4:g128:sym", "Q4_0", 0),  # the last group is short
        ("int4:g64:sym:2of4", "Q4_0", 0),
        ("int5:g32:sym", "Q5_0", 0),
        ("mxfp4", "MXFP4", 0),
        # Their offsets or scales need more bits than float16 has.
        ("int4:g64", "Q4_1", 15 / 2048),
        ("int4:tensor", "Q4_1", 15 / 2048),
        ("int5:g32", "Q5_1", 31 / 2048),
        ("int8", "Q8_0", 127 / 2048),
        ("int8:block+int8", "Q8_0", 127 / 2048),
    ],
)
def test_the_file_has_the_models_own_values(scheme, kind, steps, tmp_path):
    model = build("qwen3", num_hidden_layers=1)
    thinbit.quantize(model, scheme, search=False)
    written, expected = Written(model, tmp_path), model.model.layers[0].mlp.down_proj.weight.clone()
    step = expected.abs().max() / parse(scheme).weights.element.largest * (1 if kind == "Q8_0" else 2)
    assert written.type(DOWN) == kind
    assert (written.values(DOWN) - expected).abs().max() <= steps * step
    assert ("activations" in written.notes) == ("+" in scheme)
    assert ("no smaller" in written.notes) == ("g32" not in scheme and scheme != "mxfp4")


@pytest.mark.parametrize("family", ["smollm2", "qwen3"])
def test_transformers_reads_a_calibrated_and_fused_model(family, tmp_path):
    model = build(family, head_dim=128 if family == "qwen3" else 64)  # its loader takes no other for Qwen3
    ids = torch.randint(SIZE, (2, 32))
    twin = copy.deepcopy(model)
    thinbit.fuse(model)
    thinbit.quantize(model, "int4:g32:sym", calibration=[{"input_ids": ids}])
    written = Written(model, tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=written.file.name, dtype=torch.float32)
    assert relative(loaded(ids).logits, decoded_twin(twin, model)(ids).logits) < 1e-5
    assert ("output.weight" in written.tensors) == (not model.config.tie_word_embeddings)


@pytest.mark.parametrize("scheme", ["float", "int4:g32:sym"])
def test_experts_are_split_into_gate_and_up(scheme, tmp_path):
    model = build("granite_moe").bfloat16()
    thinbit.quantize(model, scheme)
    written, experts = Written(model, tmp_path), model.model.layers[1].block_sparse_moe.experts
    gate_up = torch.cat([written.values(f"blk.1.ffn_{name}_exps.weight") for name in ("gate", "up")], 1)
    assert gate_up.bfloat16().equal(experts.gate_up_proj.clone())
    assert written.values("blk.1.ffn_down_exps.weight").bfloat16().equal(experts.down_proj.clone())
    assert written.type("blk.1.ffn_gate_inp.weight") == written.type("output_norm.weight") == "F32"


@pytest.mark.parametrize(("dtype", "kind"), [(torch.bfloat16, "BF16"), (torch.float16, "F16"), (torch.float32, "F32")])
def test_floats_take_the_narrowest_exact_type(dtype, kind, tmp_path):
    model = build("qwen3", num_hidden_layers=1).to(dtype).float()
    written = Written(model, tmp_path)
    assert written.type(DOWN) == kind
    assert written.values(DOWN).equal(model.model.layers[0].mlp.down_proj.weight)


def test_a_head_that_is_tied_in_the_config_only_is_written(tmp_path):
    model = build("smollm2")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    assert Written(model, tmp_path).values("output.weight").equal(model.lm_head.weight)


def test_an_untied_embedding_may_be_quantized(tmp_path):
    model = build("gemma3", tie_word_embeddings=False)
    thinbit.quantize(model, "int4:g32:sym", embeddings=True, search=False)
    written = Written(model, tmp_path)
    assert written.type("token_embd.weight") == "Q4_0"
    assert written.values("token_embd.weight").equal(model.model.embed_tokens.weight.clone())
    assert written.values("output.weight").equal(model.lm_head.weight.clone())


def test_reordered_columns_are_refused():
    model = build("qwen3", num_hidden_layers=1)
    thinbit.quantize(model, "int4:g32", search=False)
    reorder(model.lm_head, torch.randperm(128))
    with pytest.raises(ThinbitError, match=r"desc_act\) of lm_head"):
        GgufExport(model, tokenizer_of())


@pytest.mark.parametrize("factor", [1e-6, 1e7])
def test_scales_outside_float16_are_refused(factor):
    model = build("qwen3", num_hidden_layers=1)
    model.model.layers[0].mlp.up_proj.weight.data *= factor
    thinbit.quantize(model, "int4:g32:sym")
    with pytest.raises(ThinbitError, match=r"hold model.layers.0.mlp.up_proj \(.*float16"):
        GgufExport(model, tokenizer_of())


def test_dead_rows_and_layers_do_not_count_as_small_scales(tmp_path):
    model = build("qwen3", num_hidden_layers=1)
    layer = model.model.layers[0].mlp
    layer.down_proj.weight.data[:9] *= 1e-20
    layer.up_proj.weight.data.zero_()
    thinbit.quantize(model, "int4:g32:sym")
    written = Written(model, tmp_path)
    assert relative(written.values(DOWN), layer.down_proj.weight.clone()) < 1e-15
    assert not written.values("blk.0.ffn_up.weight").any()


@pytest.mark.parametrize(
    ("scheme", "sizes", "message"),
    [("fp8", {}, "no type for fp8"), ("nvfp4", {}, "no type for nvfp4"), ("int8", {"intermediate_size": 80}, "not 80")],
)
def test_what_no_block_holds_is_refused_by_layer(scheme, sizes, message):
    model = build("qwen3", num_hidden_layers=1, **sizes)
    down = next(site for site in find_sites(model) if "down_proj" in site.name)
    assert message in refusal(down, parse(scheme))
    thinbit.quantize(model, scheme, search=False)
    with pytest.raises(ThinbitError, match=rf"model\.layers\.0\..*{message}"):
        GgufExport(model, tokenizer_of())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_tuning_knows_the_sizes_in_the_file(scheme, tmp_path):
    model = build("granite_moe", num_hidden_layers=1)
    sites = [site for site in find_sites(model) if site.reason is None]
    assert not any(refusal(site, parse(scheme)) for site in sites)
    thinbit.quantize(model, scheme, search=False)
    sizes = [tensor.n_bytes for tensor in Written(model, tmp_path).tensors.values() if tensor.tensor_type.name != "F32"]
    assert sum(file_bytes(site, parse(scheme)) for site in sites) == sum(sizes)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("olmo2", {}, "this model is olmo2"),
        ("smollm2", {"hidden_act": "gelu_pytorch_tanh"}, "hidden_act"),
        ("smollm2", {"hidden_act": "relu"}, "ReLU"),
        ("qwen2", {"head_dim": 64}, "head_dim is 64"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"rope_parameters": families.FAMILIES["llama3"][1]["rope_parameters"]}, "rope_type is 'llama3'"),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 16.0}}, "beta_fast"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gemma3", {"use_bidirectional_attention": True}, "not causal"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(family, config, message):
    with pytest.raises(ThinbitError, match=message):
        check_model(build(family, **config), tokenizer_of())


def test_adapters_and_plain_modules_are_refused():
    adapted = families.with_lora(build("qwen3"))
    for model in (adapted, adapted.get_base_model(), mlp(32, 32)):
        with pytest.raises(ThinbitError, match="adapter"):
            GgufExport(model, tokenizer_of())


def test_a_window_that_llama_cpp_lacks_limits_the_context(tmp_path):
    written = Written(build("mistral", sliding_window=96), tmp_path)
    assert written["llama.context_length"] == 96
    assert "sliding_window" in written.notes


def test_a_vision_tower_is_named_as_left_out(tmp_path):
    model, _ = families.vision_language("gemma3")
    model.resize_token_embeddings(SIZE, mean_resizing=False)
    written = Written(model, tmp_path)
    assert "Left out: model.multi_modal_projector, model.vision_tower." in written.notes
    assert written.values(DOWN).equal(model.model.language_model.layers[0].mlp.down_proj.weight)


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_tokenizer_is_known_by_its_steps(kind, tmp_path):
    tokenizer = tokenizer_of(kind)
    written = Written(build("smollm2", num_hidden_layers=1), tmp_path, tokenizer)
    tokens, types = written["tokenizer.ggml.tokens"], written["tokenizer.ggml.token_type"]
    assert written["tokenizer.ggml.pre"] == ("default" if kind in ("llama2", "gemma") else kind)
    assert tokens[: len(tokenizer)] == tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    assert (len(tokens), types[-1]) == (SIZE, gguf.TokenType.UNUSED)
    assert types[tokens.index("<end>")] == gguf.TokenType.CONTROL
    assert types[tokens.index("<tool>")] == gguf.TokenType.USER_DEFINED
    assert written["tokenizer.ggml.add_bos_token"] == (kind in ("llama-bpe", "llama2", "gemma"))


def test_a_saved_model_brings_its_tokenizer_templates_and_generation_config(tmp_path):
    model, tokenizer = build("smollm2"), tokenizer_of()
    with pytest.raises(ThinbitError, match="Pass tokenizer="):
        check_model(model, None)
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    model.generation_config.update(eos_token_id=[7, tokenizer.eos_token_id], do_sample=True, temperature=0.5, top_k=9)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "source")
    file, _ = export(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "source"), None, tmp_path)
    fields = gguf.GGUFReader(file).fields
    expected = {
        "tokenizer.chat_template": "{{ messages }}",
        "tokenizer.chat_template.tool_use": "{{ tools }}",
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.ggml.eot_token_id": 7,
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 9,
    }
    assert {key: fields[key].contents() for key in expected} == expected


@pytest.mark.parametrize(
    ("kind", "step", "value", "message"),
    [
        ("gpt-2", "normalizer", normalizers.Lowercase(), "Lowercase"),
        ("gpt-2", "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "add_prefix_space"),
        ("gpt-2", "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False), "splits by"),
        ("gpt-2", "model", models.WordLevel({"a": 0}, "a"), "WordLevel"),
        ("gpt-2", "post_processor", processors.BertProcessing(("b", 2), ("a", 1)), "post-processor"),
        ("llama2", "pre_tokenizer", pre_tokenizers.Split(Regex(r"\d"), "isolated"), "Split"),
        ("llama2", "model", models.BPE({"a": 0}, []), "every byte"),
    ],
)
def test_an_unknown_tokenizer_is_refused(kind, step, value, message):
    tokenizer = tokenizer_of(kind)
    setattr(tokenizer.backend_tokenizer, step, value)
    with pytest.raises(ThinbitError, match=f"tokenizer: .*{message}"):
        check_model(build("smollm2", num_hidden_layers=1), tokenizer)


def test_another_models_tokenizer_is_refused():
    with pytest.raises(ThinbitError, match="the model only 256"):
        check_model(build("smollm2", vocab_size=256), tokenizer_of())


def test_where_tokens_can_differ_is_said(tmp_path):
    model = build("smollm2", num_hidden_layers=1)
    bpe = json.loads(tokenizer_of("llama2").backend_tokenizer.to_str())["model"]
    tokenizer = hf.LlamaTokenizer(vocab=bpe["vocab"], merges=list(map(tuple, bpe["merges"][1:])), eos_token="<end>")
    tokenizer.add_tokens([hf.AddedToken("<mask>", lstrip=True)])
    notes = Written(model, tmp_path, tokenizer).notes
    assert all(words in notes for words in ("puts a space", "spell a third", "lstrip"))
    assert "NFC" in Written(model, tmp_path, tokenizer_of("qwen2")).notes
    assert not Written(model, tmp_path, tokenizer_of("gemma")).notes
