"""Other libraries' checkpoints. Their own packages write them, or say what their tensors mean."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import batch_for, on_reference_kernels, relative, tiny

import thinbit

PACKED = load_file(Path(__file__).parents[1] / "data/packed_layers.safetensors")
PACKED |= load_file(Path(__file__).parents[1] / "data/modelopt_layers.safetensors")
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
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
OVERRIDES = {"group_size": 128, "dynamic": {"-:.*q_proj": {}, "+:.*k_proj": {"bits": 8, "group_size": 32}}}
CONFIGS |= {
    "auto_round:own": (AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, "int4:g32:f32"),
    "gptq_v2:auto_round": (AUTO_ROUND | {"packing_format": "auto_round", "group_size": 64}, "int4:g64:f32"),
    "awq:auto_round": (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, "int4:g32:f32"),
    "gptq_8bit:dynamic": (GPTQ | OVERRIDES, "int8:g32"),
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128], "fmt": "e4m3"}


def edit(folder, tensors=None, quantization=None):
    """A tensor that is given as None is removed."""
    merged = load_file(folder / "model.safetensors") | (tensors or {})
    kept = {name: tensor.clone().contiguous() for name, tensor in merged.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    if quantization:
        config["quantization_config"] = config.get("quantization_config", {}) | quantization
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def parts_of(case):
    return {f"{K}.{name.partition('.')[2]}": each for name, each in PACKED.items() if name.startswith(f"{case}.")}


def packed(folder, case):
    model = tiny("llama", **SIZES)
    model.save_pretrained(folder)
    parts = parts_of(case.partition(":")[0])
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


def compress(folder, model, preset, *, packed=True, **weights):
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
    if not packed:
        model.save_pretrained(folder)
    compressor.compress_model(model)
    if packed:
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
        ({f"{K}.g_idx": torch.arange(128, dtype=torch.int32) % 3}, {}, "k_proj: its g_idx does not make groups"),
        ({}, {"bits": 3}, "lacks bits = 3"),
        ({}, {"group_size": 16}, "lacks groups of 16"),
        ({}, {"checkpoint_format": "marlin"}, "lacks checkpoint_format = 'marlin'"),
        ({}, {"quant_method": "awq", "version": "gemv"}, "lacks version = 'gemv'"),
        ({}, {"quant_method": "bitsandbytes"}, "lacks the quant_method 'bitsandbytes'"),
        ({}, FP8 | {"fmt": "e5m2"}, "lacks fmt = 'e5m2'"),
        ({}, {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "lacks quant_algo = 'W4A16_AWQ'"),
        ({}, AUTO_ROUND | {"packing_format": "mlx"}, "lacks packing_format = 'mlx'"),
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


def test_a_width_that_thinbit_lacks_is_refused(tmp_path):
    compress(tmp_path, tiny("llama", **SIZES).bfloat16(), "W3A16")
    with pytest.raises(thinbit.ThinbitError, match="thinbit lacks 3-bit"):
        thinbit.load(tmp_path)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    ("preset", "scheme", "note"),
    [
        ("FP8", "fp8:tensor+fp8", "static scales.*KV cache"),
        ("NVFP4", "nvfp4", "NVFP4 activations stay in float"),
        ("W4A16_ASYM", "int4:g128", "KV cache"),
        ("W8A8", "int8+int8", "KV cache"),
    ],
)
def test_frozen_checkpoints_and_static_scales_open_with_a_note(tmp_path, preset, scheme, note, packed):
    model = tiny("llama", **SIZES).to(torch.float32 if preset == "NVFP4" else torch.bfloat16)
    compress(tmp_path, model, preset, packed=packed)
    settings = {"quantization_status": "frozen", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    with pytest.warns(UserWarning, match=note):
        loaded = thinbit.load(edit(tmp_path, {"model.layers.0.self_attn.k_scale": torch.ones(1)}, settings))
    assert thinbit.Plan.of(loaded)[K].scheme == scheme
    for name, layer in loaded.named_modules():
        if name.endswith("proj"):
            expected = model.get_submodule(name).weight.data.float()
            torch.testing.assert_close(layer.weight.float(), expected, atol=0, rtol=2**-6 * (preset == "NVFP4"))


def test_scales_that_are_powers_of_two_open_in_either_type(tmp_path):
    tiny("llama", **SIZES).save_pretrained(tmp_path)
    codes = torch.randn(32, 128).to(torch.float8_e4m3fn)
    for scale in (torch.tensor([[0.125]]), torch.tensor([[124]], dtype=torch.uint8).view(torch.float8_e8m0fnu)):
        edit(tmp_path, {f"{K}.weight": codes, f"{K}.weight_scale_inv": scale}, FP8 | {"scale_fmt": "ue8m0"})
        with pytest.warns(UserWarning, match="ue8m0"):
            assert torch.equal(thinbit.load(tmp_path).get_submodule(K).weight, codes.float() / 8)


@pytest.mark.parametrize("side_file", [False, True])
@pytest.mark.parametrize(("algorithm", "scheme"), [("FP8", "fp8:tensor+fp8"), ("NVFP4", "nvfp4")])
def test_modelopt_has_the_values_that_its_package_decodes(tmp_path, algorithm, scheme, side_file):
    tiny("llama", **SIZES).save_pretrained(tmp_path)
    parts = parts_of(f"modelopt_{algorithm.lower()}")
    values = parts.pop(f"{K}.values")
    edit(tmp_path, parts, {} if side_file else {"quant_method": "modelopt", "quant_algo": algorithm})
    if side_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
    with pytest.warns(UserWarning, match="activations"):
        loaded = thinbit.load(tmp_path)
    assert thinbit.Plan.of(loaded)[K].scheme == scheme and torch.equal(loaded.get_submodule(K).weight, values)


def act_order(path, rows, columns, index):
    """A GPTQ layer in groups of 32, and its values by the definition of g_idx."""
    codes, zeros = torch.randint(0, 16, (columns, rows)), torch.randint(0, 16, (columns // 32, rows))
    scales, places = (0.01 + 0.01 * torch.rand(columns // 32, rows)).half(), 16 ** torch.arange(8)
    tensors = {"scales": scales, "g_idx": index.int(), "weight": None}
    tensors["qweight"] = (codes.view(-1, 8, rows) * places[:, None]).sum(1).int()
    tensors["qzeros"] = (zeros.view(len(zeros), -1, 8) * places).sum(2).int()
    return {f"{path}.{name}": each for name, each in tensors.items()}, (
        (codes - zeros[index]) * scales[index].float()
    ).T


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_desc_act_keeps_its_values_through_saving_merging_and_dequantizing(tmp_path, kind):
    tiny(kind, **SIZES, moe_intermediate_size=64).save_pretrained(tmp_path / "in")
    floats, tensors, indices = load_file(tmp_path / "in/model.safetensors"), {}, {}
    for key in [key for key in floats if key.endswith("proj.weight")]:
        (rows, columns), path = floats[key].shape, key.removesuffix(".weight")
        index = indices.setdefault(path.replace("up_", "gate_"), torch.randperm(columns) // 32)
        parts, floats[key] = act_order(path, rows, columns, index)
        tensors |= parts
    auto, batch = transformers.AutoModelForCausalLM, batch_for(kind)
    model = auto.from_pretrained(edit(tmp_path / "in", floats))
    expected = model(**batch).logits
    loaded = thinbit.load(edit(tmp_path / "in", tensors, GPTQ | {"desc_act": True, "format": "gptq_v2"}))
    assert thinbit.Plan.of(loaded)[K].scheme == "int4:g32:f32" and "reordered" in str(thinbit.fuse(loaded).notes)
    thinbit.save(loaded, tmp_path / "out")
    again = [thinbit.load(tmp_path / "out"), auto.from_pretrained(tmp_path / "out"), pickle.loads(pickle.dumps(loaded))]
    for each in (loaded, *again):
        assert relative(each(**batch).logits, expected) < 0.02
    prompt = batch["input_ids"][:1]
    tokens = loaded.generate(prompt, max_new_tokens=3, do_sample=False)
    assert torch.equal(thinbit.Generator(loaded).generate(prompt, max_new_tokens=3), tokens)
    with pytest.raises(thinbit.ThinbitError, match="reordered columns"):
        thinbit.save(loaded, tmp_path / "export", format="compressed-tensors")
    loaded.get_submodule(K).weight.data += torch.zeros(1)
    assert all(map(torch.equal, thinbit.dequantize(loaded).state_dict().values(), model.state_dict().values()))
    damaged = {f"{K}.order": torch.zeros(128, dtype=torch.int32)}
    save_file(
        {name: each.clone() for name, each in (again[0].state_dict() | damaged).items()}, tmp_path / "bad.safetensors"
    )
    with pytest.raises(thinbit.ThinbitError, match="order: is not an order"):
        thinbit.load(tmp_path / "bad.safetensors", model)
