"""Exports as vLLM reads them. `scheme_in_vllm` restates how it matches its own layers' names against a config."""

import copy
import json
import re

import families
import pytest
import torch
import transformers
from model_folders import conditional_generation
from safetensors.torch import load_file
from support import relative, save_with_tokenizer, tiny

import thinbit
from thinbit.nn.plan import Layer
from thinbit.recipes.quantize import QuantizeJob, quantize
from thinbit.recipes.tune import TuneJob, tune

FORMAT = "compressed-tensors"
IDS = torch.arange(3, 15)[None]
ROUND = {"intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 64}
DEEPSEEK = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
DEEPSEEK |= {"num_key_value_heads": 4, "first_k_dense_replace": 2}
SHARED = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "shared_expert_intermediate_size": 64,
    "moe_intermediate_size": 64,
}
OTHERS = {
    "deepseek_v3": DEEPSEEK,
    "qwen2_moe": SHARED,
    "qwen3_next": SHARED | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2},
}


def build(family):
    if family not in OTHERS:
        return families.build(family, **ROUND)
    config = transformers.AutoConfig.for_model(family, **families.SIZES | OTHERS[family])
    return families.randomized(transformers.AutoModelForCausalLM.from_config(config))


def plan_of(model, schemes):
    found = {layer.name: schemes.get(layer.name.rpartition(".")[2]) for layer in thinbit.Plan.of(model)}
    return thinbit.Plan(tuple(Layer(name=name, scheme=scheme) for name, scheme in found.items() if scheme))


def export(model, folder, **options):
    source = save_with_tokenizer(model, folder / "source")
    return quantize(QuantizeJob(model=str(source), out=folder / "out", device="cpu", **options))


def scheme_in_vllm(folder, name):
    """The type and bits of a linear layer's weights, or of an expert's, or None for float."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]

    def matches(targets):
        return any(re.match(each[3:], name) if each.startswith("re:") else each == name for each in targets)

    groups = [] if matches(config["ignore"]) else config["config_groups"].values()
    found = [group["weights"] for group in groups if matches(group["targets"]) or "Linear" in group["targets"]]
    return (found[0]["type"], found[0]["num_bits"]) if found else None


@pytest.mark.parametrize(
    ("family", "schemes"),
    [
        ("llama3", {"q_proj": "int8+int8", "k_proj": "fp8+fp8", "v_proj": "int8+int8"}),
        ("llama3", {"gate_proj": "int4:g32", "up_proj": "int4:g64"}),
        ("qwen3_5", {"in_proj_qkv": "fp8", "in_proj_z": "int8"}),
        ("deepseek_v3", {"q_a_proj": "fp8", "kv_a_proj_with_mqa": "int8"}),
    ],
)
def test_several_schemes_in_layers_that_vllm_fuses_are_refused(tmp_path, family, schemes):
    thinbit.quantize(model := build(family), plan_of(model, schemes))
    with pytest.raises(thinbit.ThinbitError, match=f"{next(iter(schemes))}.*wrong weights"):
        thinbit.save(model, tmp_path / "out", format=FORMAT)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("effort", [None, "normal"])
@pytest.mark.parametrize(
    ("family", "pair"), [("qwen3_5", ("in_proj_qkv", "in_proj_z")), ("deepseek_v3", ("q_a_proj", "kv_a_proj_with_mqa"))]
)
def test_layers_that_vllm_fuses_share_their_nvfp4_scale(tmp_path, family, pair, effort):
    model = build(family).requires_grad_(False)
    next(module for name, module in model.named_modules() if name.endswith(pair[0])).weight.mul_(2.7)
    (tmp_path / "text.txt").write_text("The sky is blue because of the air. " * 40)
    plan_of(model, dict.fromkeys(pair, "nvfp4")).save(tmp_path / "plan.json")
    wanted = {"plan": tmp_path / "plan.json"} if family == "qwen3_5" else {"scheme": "nvfp4", "skip": ["*.mlp"]}
    export(model, tmp_path, server="vllm", text=[tmp_path / "text.txt"] if effort else (), **wanted)
    tensors = load_file(tmp_path / "out/model.safetensors")
    scales = [next(float(tensors[k]) for k in sorted(tensors) if k.endswith(f"{n}.weight_global_scale")) for n in pair]
    assert scales[0] == scales[1]


def test_tuning_gives_layers_that_vllm_fuses_one_scheme(tmp_path, scripted):
    family, pair = "qwen3_5", ("in_proj_qkv", "in_proj_z")
    model = build(family).requires_grad_(False)
    source = save_with_tokenizer(model, tmp_path / "source")
    (tmp_path / "text.txt").write_text("The sky is blue because of the air. " * 40)
    options = {"schemes": ["int8", "int4:g32"], "bits": 6.5, "text": [tmp_path / "text.txt"], "new_tokens": 2}
    saved = tune(TuneJob(model=str(source), out=tmp_path / "out", server="vllm", device="cpu", **options)).saved
    schemes = [saved.plan[f"model.layers.0.linear_attn.{name}"].scheme for name in (*pair, "in_proj_b", "in_proj_a")]
    assert schemes[0] == schemes[1] != "float" and schemes[2:] == ["float"] * 2 and saved.served


@pytest.mark.parametrize(("family", "head"), [("qwen2_moe", ("int", 8)), ("qwen3_next", None)])
def test_what_vllm_builds_in_float_stays_so(tmp_path, family, head):
    saved = export(model := build(family), tmp_path, scheme="int8+int8", format=FORMAT)
    gate = "model.layers.0.mlp.shared_expert_gate"
    assert saved.served and "vLLM" in saved.plan[gate].reason and scheme_in_vllm(tmp_path / "out", gate) is None
    assert scheme_in_vllm(tmp_path / "out", "lm_head") == head
    assert torch.equal(
        load_file(tmp_path / "out/model.safetensors")[f"{gate}.weight"], model.get_submodule(gate).weight
    )
    thinbit.quantize(model, "int8+int8")
    with pytest.warns(UserWarning, match="Written as floats"):
        thinbit.save(model, tmp_path / "saved", format=FORMAT)
    assert load_file(tmp_path / "saved/model.safetensors")[f"{gate}.weight"].is_floating_point()


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "qwen2_5_vl", "qwen3_vl", "smolvlm"])
def test_a_vision_tower_and_the_head_beside_it_stay_in_float(tmp_path, family):
    saved = export(conditional_generation(family), tmp_path, scheme="fp8+fp8", server="vllm")
    quantized = [layer.name for layer in saved.plan if layer.scheme != "float"]
    assert saved.served and quantized and not any("vis" in name or name == "lm_head" for name in quantized)


@pytest.mark.parametrize(("kind", "served"), [("vit", False), ("t5", False), ("bert", True), ("falcon", True)])
def test_only_a_model_that_vllm_has_counts_as_served(tmp_path, kind, served):
    saved = export(model := tiny(kind), tmp_path, scheme="int8", format=FORMAT)
    assert saved.served == served == ("no such model" not in " ".join((*saved.plan.notes, *saved.notes)))
    if not served:
        with pytest.raises(thinbit.ThinbitError, match=f"vLLM does not run {type(model).__name__}"):
            export(model, tmp_path, scheme="int8", server="vllm")


@pytest.mark.parametrize(
    ("family", "scheme", "words"),
    [
        ("llama3", "fp8:block+fp8:block", "lm_head .vLLM loads no block scales"),
        ("llama3", "mxfp6", "it lacks mxfp6"),
        ("llama3", "int8+fp8", r"it lacks int8\+fp8"),
        ("llama3", "fp8+int8", r"it lacks fp8\+int8"),
        ("qwen3_moe", "int4:g32", "it lacks int4:g32 for experts"),
    ],
)
def test_an_export_that_vllm_does_not_run_says_so_and_is_not_made_for_it(tmp_path, family, scheme, words):
    saved = export(model := build(family), tmp_path, scheme=scheme, format=FORMAT)
    assert not saved.served and re.search(words, " ".join(saved.plan.notes))
    assert "vllm serve" not in (tmp_path / "out/README.md").read_text()
    if "block" in scheme:
        saved = export(model, tmp_path, scheme=scheme, server="vllm")
        assert saved.served and [row.name for row in saved.plan if "block" in (row.reason or "")] == ["lm_head"]
    else:
        with pytest.raises(thinbit.ThinbitError, match=r"vLLM does not run .* Use one of int4:g32:sym"):
            export(model, tmp_path, scheme=scheme, server="vllm")


def test_skipping_one_fused_layer_leaves_the_others_in_float_and_mxfp4_gets_its_caveat(tmp_path):
    saved = export(build("llama3"), tmp_path, scheme="mxfp4", server="vllm", skip=["*.0.self_attn.k_proj"])
    floats = [layer.name.rpartition(".")[2] for layer in saved.plan if layer.scheme == "float"]
    assert floats == ["embed_tokens", "q_proj", "k_proj", "v_proj"] and "Blackwell" in " ".join(saved.plan.notes)


@pytest.mark.parametrize(
    ("family", "in_vllm"),
    [("mixtral", "block_sparse_moe"), ("granite_moe", "block_sparse_moe"), ("gemma4_moe", "moe"), ("qwen3_moe", "mlp")],
)
@pytest.mark.filterwarnings("ignore:thinbit")
def test_vllm_finds_each_layers_experts_under_its_own_names_and_they_load_back(tmp_path, family, in_vllm):
    model = build(family)
    first = next(layer.name for layer in thinbit.Plan.of(model) if layer.name.endswith("experts"))
    thinbit.quantize(model, thinbit.Plan((Layer(name=first, scheme="int4:g32:sym"),)))
    for number, expected in enumerate([{"o_proj": "float"}, {"o_proj": "fp8"}]):  # by class, and then by name
        thinbit.quantize(model, plan_of(model, expected))
        thinbit.save(model, out := tmp_path / str(number), format=FORMAT)
        for prefix in ("model", "language_model.model"):
            names = [f"{prefix}.layers.{layer}.{in_vllm}.experts.0.gate_proj" for layer in (0, 1)]
            assert [scheme_in_vllm(out, name) for name in names] == [("int", 4), None]
        loaded = thinbit.load(out).get_submodule(first)
        for name in ("gate_up_proj", "down_proj"):
            assert torch.equal(getattr(loaded, name).clone(), getattr(model.get_submodule(first), name).clone())


@pytest.mark.parametrize(("installed", "name"), [(None, "up_proj"), ("0.29.0", "up_proj"), ("0.26.0+cu129", "w3")])
def test_granites_experts_are_named_for_the_installed_vllm(tmp_path, monkeypatch, installed, name):
    if installed:
        (record := tmp_path / "site/vllm-0.dist-info").mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: vllm\nVersion: {installed}\n")
        monkeypatch.syspath_prepend(tmp_path / "site")
    saved = export(model := build("granite_moe"), tmp_path, scheme="int8+int8", server="vllm")
    tensors, key = load_file(tmp_path / "out/model.safetensors"), f"model.layers.1.block_sparse_moe.experts.4.{name}"
    up = model.model.layers[1].block_sparse_moe.experts.gate_up_proj[4, 128:]
    assert relative(tensors[f"{key}.weight"] * tensors[f"{key}.weight_scale"], up) < 0.01
    assert saved.served and "named for vLLM" in " ".join(saved.plan.notes)
    assert relative(thinbit.load(tmp_path / "out")(IDS).logits, model(IDS).logits) < 0.2


def test_gpt_oss_gets_openais_layout_which_transformers_reads_with_the_same_values(tmp_path):
    saved = export(model := build("gpt_oss").bfloat16(), tmp_path, scheme="mxfp4", server="vllm")
    assert saved.served and {row.name.rpartition(".")[2] for row in saved.plan if row.scheme != "float"} == {"experts"}
    config = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=config)
    thinbit.quantize(ours := copy.deepcopy(model), saved.plan)
    for each in (theirs, thinbit.load(tmp_path / "out")):
        for name in ("gate_up_proj", "down_proj", "gate_up_proj_bias"):
            assert torch.equal(*(getattr(one.model.layers[1].mlp.experts, name).clone() for one in (each, ours)))
    with pytest.raises(thinbit.ThinbitError, match="all or none"):
        export(model, tmp_path, scheme="mxfp4", server="vllm", skip=["*.1.mlp.experts"])


@pytest.mark.parametrize("skip", [[], ["*.experts"]])
def test_llama_4s_experts_go_one_by_one_as_transformers_then_wants_them(tmp_path, skip):
    config = transformers.Llama4TextConfig(**families.SIZES, num_local_experts=2, intermediate_size_mlp=64, head_dim=32)
    model = transformers.Llama4ForCausalLM(config).eval()
    saved = export(model, tmp_path, scheme="int8:g32", format=FORMAT, skip=skip)
    assert saved.plan["model.layers.0.feed_forward.experts"].scheme == ("float" if skip else "int8:g32")
    thinbit.quantize(model, saved.plan)
    theirs, report = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not report["missing_keys"]
    for each in (theirs, thinbit.load(tmp_path / "out")):
        assert relative(each(IDS).logits, model(IDS).logits) < 0.01


def test_experts_without_a_layout_and_a_quantized_table_are_exported_in_float(tmp_path):
    sizes = {"num_key_value_heads": 2, "kv_channels": 32, "num_local_experts": 3, "tie_word_embeddings": False}
    model = transformers.JetMoeForCausalLM(transformers.JetMoeConfig(**families.SIZES | sizes))
    families.randomized(model)
    thinbit.quantize(model, "int8:g32", embeddings=True)
    with pytest.warns(UserWarning, match="Written as floats.*embed_tokens"):
        thinbit.save(model, tmp_path, format=FORMAT)
    assert relative(type(model).from_pretrained(tmp_path)(IDS).logits, model(IDS).logits) < 0.02
