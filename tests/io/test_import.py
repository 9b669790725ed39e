"""Other libraries' checkpoints. Their own packages write them, or say what their tensors mean."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import batch_for, on_reference_kernels, relative, tiny

import thinbit

PACKED = load_file(Path(__file__).parents[1] / "data/packed_layers.safetensors")
K = "model.layers.0.self_attn.k_proj"
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_key_value_heads": 1}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False}
CONFIGS = {
    "gptq": (GPTQ, "int4:g32:f32"),
    "gptq_v2": (GPTQ | {"group_size": 64, "checkpoint_format": "gptq_v2"}, "int4:g64:f32"),
    "gptq_rows": (GPTQ | {"group_size": -1}, "int4:g128:sym:f32"),
    "gptq_8bit": (GPTQ | {"bits": 8}, "int8:g32"),
    "auto_round": (GPTQ, "int4:g32:f32"),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}, "int4:g32:f32"),
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128], "fmt": "e4m3"}


def edit(folder, tensors=None, quantization=None):
    """A tensor that is given as None is removed."""
    merged = load_file(folder / "model.safetensors") | (tensors or {})
    kept = {name: tensor.clone().contiguous() for name, tensor in merged.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | (quantization or {})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def packed(folder, case):
    model = tiny("llama", **SIZES)
    model.save_pretrained(folder)
    parts = {f"{K}.{name.partition('.')[2]}": each for name, each in PACKED.items() if name.startswith(f"{case}.")}
    values = parts.pop(f"{K}.values")
    edit(folder, parts | {f"{K}.weight": None, f"{K}.bias": torch.zeros(32)}, CONFIGS[case][0])
    return model, values


@pytest.mark.parametrize("case", CONFIGS)
def test_gptq_and_awq_have_the_values_that_their_packages_decode(tmp_path, case):
    model, values = packed(tmp_path / "in", case)
    loaded, batch = thinbit.load(tmp_path / "in"), batch_for("llama")
    assert thinbit.Plan.of(loaded)[K].scheme == CONFIGS[case][1]
    assert torch.equal(loaded.get_submodule(K).weight.half(), values.half())
    model.get_submodule(K).weight.data = values.float()
    assert relative(loaded(**batch).logits, model(**batch).logits) < 0.01
    thinbit.save(loaded, tmp_path / "out")
    assert torch.equal(thinbit.load(tmp_path / "out")(**batch).logits, loaded(**batch).logits)


def compress(folder, model, preset, **weights):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        weight, (rows, columns) = layer.weight.data, (*layer.weight_scale.shape, 1)[:2]
        groups = weight.view(rows, len(weight) // rows, columns, -1)
        overall = generate_gparam(weight.min(), weight.max()) if hasattr(layer, "weight_global_scale") else None
        scale, zero = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), scheme.weights, overall)
        for name, values in (("scale", scale), ("zero_point", zero), ("global_scale", overall)):
            if (parameter := getattr(layer, f"weight_{name}", None)) is not None:
                parameter.data.copy_(values.reshape(parameter.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)


@pytest.mark.parametrize(
    ("preset", "weights", "dtype", "scheme"),
    [
        ("W4A16", {}, torch.bfloat16, "int4:g128:sym"),
        ("W4A16_ASYM", {"group_size": 32}, torch.float16, "int4:g32:f32"),
        ("W8A16", {}, torch.float32, "int8:g128"),
        ("W8A8", {}, torch.float32, "int8+int8"),
        ("W4A8", {}, torch.bfloat16, "int4:g128:sym+int8"),
        ("FP8_DYNAMIC", {}, torch.float32, "fp8+fp8"),
        ("FP8_BLOCK", {}, torch.float32, "fp8:block+fp8:g128"),
        ("NVFP4A16", {}, torch.bfloat16, "nvfp4"),
        ("MXFP4A16", {}, torch.bfloat16, "mxfp4"),
        ("MXFP6A16", {}, torch.bfloat16, "mxfp6"),
        ("MXFP8", {}, torch.bfloat16, "mxfp8+mxfp8"),
    ],
)
def test_compressed_tensors_has_the_values_that_its_package_decodes(tmp_path, preset, weights, dtype, scheme):
    model = tiny("llama", **SIZES | {"num_key_value_heads": 4}).to(dtype)
    compress(tmp_path, model, preset, **weights)
    loaded = thinbit.load(tmp_path)
    assert [layer.scheme for layer in thinbit.Plan.of(loaded) if "proj" in layer.name] == [scheme] * 7
    for name, layer in loaded.named_modules():
        if name.endswith("proj"):
            torch.testing.assert_close(
                layer.weight.clone(), model.get_submodule(name).weight.data, atol=0, rtol=2**-7 * (preset == "NVFP4A16")
            )


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_block_fp8_has_the_values_that_transformers_decodes(tmp_path, kind):
    tiny(kind, **SIZES | {"num_key_value_heads": 2}, moe_intermediate_size=128).save_pretrained(tmp_path)
    tensors = {}
    for name, weight in load_file(tmp_path / "model.safetensors").items():
        if name.endswith("proj.weight") and not weight.shape[0] % 128 + weight.shape[1] % 128:
            tensors[name] = (100 * weight).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = 0.01 + 0.01 * torch.rand(len(weight) // 128, weight.shape[1] // 128)
    loaded = thinbit.load(edit(tmp_path, tensors, FP8))
    config = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert (
        thinbit.Plan.of(loaded)["model.layers.0.mlp." + ("up_proj" if kind == "llama" else "experts")].scheme
        == "fp8:block+fp8:block"
    )
    for name, expected in theirs.named_parameters():
        path, _, attribute = name.rpartition(".")
        assert torch.equal(getattr(loaded.get_submodule(path), attribute).clone(), expected), name


def test_gpt_oss_gives_the_logits_of_transformers(tmp_path):
    tiny("gpt_oss").bfloat16().save_pretrained(tmp_path)
    tensors = {}
    for name, weight in load_file(tmp_path / "model.safetensors").items():
        if weight.dim() == 3:
            groups = (len(weight), weight.shape[2], weight.shape[1] // 32)
            tensors |= {name: None, f"{name}_scales": torch.randint(120, 123, groups, dtype=torch.uint8)}
            tensors[f"{name}_blocks"] = torch.randint(0, 256, (*groups, 16), dtype=torch.uint8)
    loaded, batch = thinbit.load(edit(tmp_path, tensors, {"quant_method": "mxfp4"})), batch_for("gpt_oss")
    config = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    for name in ("gate_up_proj", "down_proj"):
        assert torch.equal(*(getattr(each.model.layers[1].mlp.experts, name).clone() for each in (loaded, theirs)))
    assert relative(on_reference_kernels(loaded).float()(**batch).logits, theirs.float()(**batch).logits) < 1e-4


@pytest.mark.parametrize(
    ("tensors", "quantization", "words"),
    [
        (
            {f"{K}.g_idx": torch.arange(128, dtype=torch.int32) % 4},
            {"desc_act": True},
            "k_proj: thinbit lacks .*desc_act",
        ),
        ({}, {"bits": 3}, "lacks bits = 3"),
        ({}, {"group_size": 16}, "lacks groups of 16"),
        ({}, {"checkpoint_format": "marlin"}, "lacks checkpoint_format = 'marlin'"),
        ({}, {"quant_method": "awq", "version": "gemv"}, "lacks version = 'gemv'"),
        ({}, {"quant_method": "bitsandbytes"}, "lacks the quant_method 'bitsandbytes'"),
        ({}, FP8 | {"activation_scheme": "static"}, "lacks activation_scheme = 'static'"),
        ({}, {"quant_method": "compressed-tensors", "config_groups": 3}, "quantization_config is damaged"),
        ({}, {"group_size": 64}, r"k_proj"),
        ({f"{K}.qzeros": None}, {}, "k_proj.qzeros: this tensor is missing"),
        ({f"{K}.scales": torch.full((4, 32), torch.nan)}, {}, "k_proj: its scales hold NaN"),
        ({f"{K}.scales": torch.ones(32, 4)}, {}, r"k_proj.scales: is torch.float32 \(32, 4\)"),
        ({f"{K}.bias": torch.ones(32)}, {}, "leaves out the tensor .*k_proj.bias"),
        ({f"{K}.input_scale": torch.ones(1)}, {}, "leaves out the tensor .*k_proj.input_scale"),
        ({"model.norm.weight": None}, {}, "lacks the tensor model.norm.weight"),
    ],
)
def test_a_variant_that_thinbit_lacks_or_a_damaged_file_is_refused_by_name(tmp_path, tensors, quantization, words):
    packed(tmp_path, "gptq")
    with pytest.raises(thinbit.ThinbitError, match=words):
        thinbit.load(edit(tmp_path, tensors, quantization))


@pytest.mark.parametrize(
    ("preset", "words"), [("FP8", "static scales"), ("NVFP4", "static scales"), ("W3A16", "3-bit")]
)
def test_compressed_variants_that_thinbit_lacks_are_refused(tmp_path, preset, words):
    compress(tmp_path, tiny("llama", **SIZES).bfloat16(), preset)
    with pytest.raises(thinbit.ThinbitError, match=f"thinbit lacks {words}"):
        thinbit.load(tmp_path)
