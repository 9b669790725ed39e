"""compressed-tensors and transformers read what thinbit writes, in a process that cannot import thinbit."""

import copy
import json

import peft
import pytest
import torch
import transformers
from support import batch_for, on_reference_kernels, python, relative, tiny

import thinbit
from thinbit.io.hub.huggingface import change_dtype
from thinbit.nn.plan import Layer

FORMAT = "compressed-tensors"
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "tie_word_embeddings": False}
EXACT = [
    *("int8", "int8:tensor", "int8:g32", "int8:block", "fp8", "fp8:tensor", "fp8:g64", "fp8:block", "float:2of4"),
    *("int4:g128", "int4:g32:sym", "int4:g64:f32", "int4:row", "int4:tensor", "int4:block", "int4:g32:2of4"),
]
IN_BFLOAT16 = ["mxfp8", "mxfp6", "mxfp4:ceil", "nvfp4"]
"""compressed-tensors decodes these to bfloat16, so the model must have that type."""
DYNAMIC = {
    **dict.fromkeys(["int8+int8", "int8:tensor+int8:tensor", "int4:g32+int8", "int8:2of4+int8"], 0.06),
    **dict.fromkeys(["fp8+fp8", "fp8:tensor+fp8:tensor:fast", "fp8:block+fp8:block", "int4:g128:sym+fp8"], 0.03),
    **dict.fromkeys(["mxfp8+mxfp8", "mxfp4+fp8"], 0.12),
}
"""Its scale for int8 activations is peak / 127.5, so they are rounded another way."""
READER = """
sys.modules["thinbit"] = None
import pathlib, torch, transformers
for folder in sorted(path for path in pathlib.Path(sys.argv[1]).iterdir() if path.is_dir()):
    try:
        # It fails on any packed zero points, compressed-tensors' own too, unless it decodes while loading.
        config = transformers.AutoConfig.from_pretrained(folder)
        for group in getattr(config, "quantization_config", {}).get("config_groups", {}).values():
            if group["format"] == "pack-quantized" and not group["weights"]["symmetric"]:
                config.quantization_config["dequantize"] = True
        kind = transformers.AutoModelForCausalLM
        model, report = kind.from_pretrained(folder, config=config, output_loading_info=True)
        assert not any(report.values()), report
        with torch.no_grad():
            result = model(torch.load(folder.parent / "ids.pt")).logits
    except Exception as error:
        result = repr(error)
    torch.save(result, f"{folder}.pt")
"""


def mixed(model):
    schemes = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "int4:g32:sym")
    schemes |= {"down_proj": "fp8", "lm_head": "int8", "experts": "int8:g32"}
    layers = [(layer.name, schemes.get(layer.name.rpartition(".")[2])) for layer in thinbit.Plan.of(model)]
    return thinbit.Plan(tuple(Layer(name=name, scheme=scheme) for name, scheme in layers if scheme))


def cases():
    for scheme in (*EXACT, *IN_BFLOAT16, *DYNAMIC):
        model = tiny("llama", **WIDE, attention_bias=True)
        change_dtype(model, torch.bfloat16 if "mx" in scheme or "nv" in scheme else torch.float32)
        if scheme == "nvfp4":
            thinbit.fuse(model)
        yield scheme, model, scheme
    yield "mixed", (model := tiny("llama", **WIDE)), mixed(model)
    yield "mixed experts", (model := tiny("qwen3_moe")), mixed(model)
    yield "qwen3_moe", tiny("qwen3_moe"), "int4:g32:sym"
    yield "mixtral", tiny("mixtral"), "fp8:tensor"
    yield "tied", tiny("llama"), "int4:g32"
    thinbit.fuse(model := tiny("llama", **WIDE, attention_bias=True))
    yield "fused", model, "fp8:tensor"
    yield "nothing", tiny("mixtral"), "float"


OTHERS = ["mixed", "mixed experts", "qwen3_moe", "mixtral", "tied", "fused", "nothing"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    root, ids, found = tmp_path_factory.mktemp("exported"), batch_for("llama")["input_ids"], {}
    torch.save(ids, root / "ids.pt")
    for index, (name, model, scheme) in enumerate(cases()):
        thinbit.quantize(model, scheme)
        thinbit.save(model, root / str(index), format=FORMAT)
        found[name] = (root / str(index), model)
    python(READER, root)
    return ids, found


@pytest.mark.filterwarnings("ignore:thinbit. Written as floats")
def test_transformers_gives_the_same_logits_without_thinbit_and_so_does_loading_it_back(exported):
    ids, found = exported
    faults = {}
    for name, (folder, model) in found.items():
        theirs, ours = torch.load(f"{folder}.pt"), on_reference_kernels(copy.deepcopy(model))(ids).logits
        allowed = DYNAMIC.get(name, 0.04 if name in IN_BFLOAT16 else 1e-4)
        if name == "mixtral" and transformers.__version__.startswith("5.17."):
            allowed = 0.01  # it rounds fp8 experts to bfloat16
        if isinstance(theirs, str) or not relative(theirs, ours) < allowed:
            faults[name] = theirs if isinstance(theirs, str) else relative(theirs, ours)
        loaded = thinbit.load(folder)
        for layer in thinbit.Plan.of(loaded):
            for attribute in ("gate_up_proj", "down_proj") if len(layer.shape) == 3 else ("weight",):
                values = (getattr(each.get_submodule(layer.name), attribute).clone() for each in (loaded, model))
                assert torch.equal(*values), (name, layer.name)
        assert relative(on_reference_kernels(loaded)(ids).logits, ours) < 0.01, name
    assert not faults and len(found) == len(EXACT) + len(IN_BFLOAT16) + len(DYNAMIC) + len(OTHERS)


def test_layers_that_servers_fuse_share_a_tensor_scale_and_mixed_plans_go_by_name(tmp_path):
    from safetensors.torch import load_file

    model = tiny("llama", **WIDE).requires_grad_(False)
    model.model.layers[0].self_attn.k_proj.weight.mul_(5)
    plain, apart = copy.deepcopy(model), copy.deepcopy(model)
    thinbit.quantize(apart, "nvfp4")
    with pytest.warns(UserWarning, match="thinbit.fuse before quantizing"):
        thinbit.save(apart, tmp_path / "out", format=FORMAT)
    written = load_file(tmp_path / "out/model.safetensors")["model.layers.0.self_attn.k_proj.weight"]
    assert torch.equal(written, apart.model.layers[0].self_attn.k_proj.weight)
    thinbit.fuse(model)
    thinbit.quantize(model, "nvfp4")
    thinbit.save(model, tmp_path / "out", format=FORMAT)
    tensors = load_file(tmp_path / "out/model.safetensors")
    assert len({float(tensors[f"model.layers.0.self_attn.{n}_proj.weight_global_scale"]) for n in "qkv"}) == 1
    groups = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["config_groups"]
    assert [group["targets"] for group in groups.values()] == [["Linear", "lm_head"]]
    thinbit.quantize(plain, thinbit.Plan((Layer(name="model.layers.0.self_attn.q_proj", scheme="int8"),)))
    with pytest.warns(UserWarning, match="vLLM does not run this export: model.layers.0.self_attn.q_proj .vLLM fuses"):
        thinbit.save(plain, tmp_path / "out", format=FORMAT)


@pytest.mark.parametrize(
    ("kind", "scheme", "words"),
    [
        ("llama", "mxfp6_e3m2", r"q_proj, .* and 10 more \(mxfp6_e3m2: it has no mxfp6_e3m2 weights"),
        ("llama", "int4:g64", r"hold model.layers.0.mlp.down_proj, model.layers.1.mlp.down_proj \(.* divide 96"),
        ("llama", "nvfp4+nvfp4", "no nvfp4 activations"),
        ("llama", "float+int8", "no float weights with quantized activations"),
        ("gpt2", "int8", r"transformer.h.0.attn.c_attn, .* no Conv1D"),
        ("gpt_oss", "int8", "experts only in mxfp4"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_by_name_and_nothing_is_written(tmp_path, kind, scheme, words):
    model = tiny(kind)
    thinbit.quantize(model, scheme)
    with pytest.raises(thinbit.ThinbitError, match=words):
        thinbit.save(model, tmp_path / "out", format=FORMAT)
    assert not list(tmp_path.iterdir())


def test_other_models_adapters_and_formats_are_refused(tmp_path):
    adapted = tiny("llama")
    peft.get_peft_model(adapted, peft.LoraConfig(target_modules=["q_proj"]))
    for model, form, words in (
        (torch.nn.Linear(4, 4), FORMAT, "models of transformers"),
        (adapted, FORMAT, "merge_and_unload"),
        (tiny("llama"), "compressed_tensors", f"Did you mean '{FORMAT}'"),
    ):
        with pytest.raises(thinbit.ThinbitError, match=words):
            thinbit.save(model, tmp_path / "out", format=form)


def test_experts_of_several_schemes_are_refused(tmp_path):
    layers = (Layer(name=f"model.layers.{i}.mlp.experts", scheme=name) for i, name in enumerate(["int8", "fp8"]))
    thinbit.quantize(model := tiny("qwen3_moe"), thinbit.Plan(tuple(layers)))
    with pytest.raises(thinbit.ThinbitError, match=r"layers\.1\.mlp\.experts \(experts of several schemes"):
        thinbit.save(model, tmp_path, format=FORMAT)


def test_zero_points_of_a_layer_with_few_rows_come_back(tmp_path):
    thinbit.quantize(model := tiny("llama", vocab_size=3, tie_word_embeddings=False), "int4:g32")
    thinbit.save(model, tmp_path, format=FORMAT)
    assert torch.equal(thinbit.load(tmp_path).lm_head.weight, model.lm_head.weight)
