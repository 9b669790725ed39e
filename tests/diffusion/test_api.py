import json
import math
import re
import sys
from dataclasses import replace

import diffusers
import numpy as np
import pipelines
import pytest
import torch
from PIL import Image
from pipelines import call_options, draw
from support import scheme_of

import thinbit
from thinbit import Plan, ThinbitError
from thinbit.diffusion import optimize
from thinbit.diffusion.images import last_psnr

FAMILIES = pytest.mark.parametrize("build", [pipelines.pixart, pipelines.flux, pipelines.other])


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def schemes(model):
    return {name: scheme_of(layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}


def state(pipeline):
    models = {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}
    return {name: (schemes(model), list(model.state_dict()), sorted(vars(model))) for name, model in models.items()}


@FAMILIES
def test_float_matches_the_untouched_pipeline(build):
    pipeline = build()
    expected = draw(pipeline)
    plan = thinbit.diffusion.optimize(pipeline, "float")
    assert {layer.scheme for layer in plan} == {"float"}
    assert distance(draw(pipeline), expected) < 1e-5


@FAMILIES
def test_a_scheme_takes_the_blocks_and_says_why_not_the_rest(build):
    pipeline = build()
    expected = draw(pipeline)
    plan = optimize(pipeline, "int8+int8", skip=["transformer_blocks.1.ff"])
    for name, scheme in schemes(pipeline.transformer).items():
        inside, skipped = "transformer_blocks." in name, name.startswith("transformer_blocks.1.ff.")
        assert scheme == plan[name].scheme == ("int8+int8" if inside and not skipped else "float")
        assert inside or "outside the blocks" in plan[name].reason
    assert 1e-5 < distance(draw(pipeline), expected) < 0.02
    assert set(schemes(pipeline.text_encoder).values()) == {"float"}


@FAMILIES
def test_a_saved_plan_gives_the_same_image_on_another_copy(build, tmp_path):
    first, second = build(), build()
    optimize(first, "fp8+fp8").save(tmp_path / "plan.json")
    optimize(second.transformer, Plan.load(tmp_path / "plan.json"))
    assert schemes(second.transformer) == schemes(first.transformer)
    assert torch.equal(draw(second), draw(first))


def test_a_transformer_inside_torch_compile_is_found():
    pipeline = pipelines.pixart()
    pipeline.transformer = torch.compile(pipeline.transformer, backend="eager")
    assert optimize(pipeline, "int8")["transformer_blocks.0.ff.net.2"].scheme == "int8"


def test_only_fuse_renames_another_transformers_layers():
    pipeline = pipelines.other()
    keys = list(pipeline.transformer.state_dict())
    optimize(pipeline, "float", fuse=False)
    assert list(pipeline.transformer.state_dict()) == keys
    plan = optimize(pipeline, "int8", skip="transformer_blocks.0.attn.to_k")
    assert plan["transformer_blocks.1.attn.qkv_fused"].scheme == plan["transformer_blocks.0.attn.to_q"].scheme == "int8"
    assert plan["transformer_blocks.0.attn.to_k"].scheme == "float"
    with pytest.raises(ThinbitError, match="fuse: is off, but the plan is for fused layers"):
        optimize(pipelines.other(), plan, fuse=False)


def test_sparsify_keeps_the_two_largest_of_every_four():
    pipeline = pipelines.flux()
    layer = pipeline.transformer.transformer_blocks[0].ff.net[2]
    fours = layer.weight.detach().abs().unflatten(1, (-1, 4))
    plan = optimize(pipeline, "fp8+fp8", sparsify=True)
    assert {layer.scheme for layer in plan} == {"float", "fp8:2of4+fp8"}
    assert torch.equal((layer.weight != 0).unflatten(1, (-1, 4)), fours > fours.median(-1, keepdim=True).values)
    assert draw(pipeline).isfinite().all()


def test_text_encoders_are_quantized_with_t5s_float32_layers():
    pipeline = pipelines.flux(torch.bfloat16)
    for block in pipeline.text_encoder_2.encoder.block:
        block.layer[1].DenseReluDense.wo.float()
    expected = draw(pipeline).float()
    plan = optimize(pipeline, "float", text_encoder="int8")
    for name in ("text_encoder", "text_encoder_2"):
        assert set(schemes(getattr(pipeline, name)).values()) == {"int8"}
        assert any(note.startswith(f"{name}: ") for note in plan.notes)
    assert pipeline.text_encoder_2.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert distance(draw(pipeline).float(), expected) < 0.02


def test_a_loaded_transformer_keeps_its_layers_and_its_attention(tmp_path):
    pipeline = pipelines.pixart()
    optimize(pipeline, "int8+int8", attention="torch")
    expected, before = draw(pipeline), schemes(pipeline.transformer)
    thinbit.save(pipeline.transformer, tmp_path)
    pipeline.transformer = thinbit.load(tmp_path)
    plan = optimize(pipeline)
    assert plan.attention == "torch" and "Attention: torch" in str(plan)
    assert schemes(pipeline.transformer) == before and "outside the blocks" in plan["proj_out"].reason
    assert distance(draw(pipeline), expected) < 1e-5
    with pytest.raises(ThinbitError, match=r"is already int8\+int8"):
        optimize(pipeline, "auto")


def test_a_plans_attention_that_cannot_run_here_is_noted_and_kept(tmp_path):
    path = tmp_path / "plan.json"
    optimize(pipelines.pixart(), "int8").save(path)
    assert "attention" not in json.loads(path.read_text()) and Plan.load(path).attention is None
    replace(Plan.load(path), attention="8bit").save(path)
    pipeline = pipelines.pixart()
    plan = optimize(pipeline, Plan.load(path))
    assert any("'8bit' cannot run here" in note for note in plan.notes)
    assert Plan.of(pipeline.transformer.bfloat16()).attention == "8bit"
    with pytest.raises(ThinbitError, match="the plan's attention: is '4bit'"):
        optimize(pipelines.pixart(), replace(plan, attention="4bit"))
    path.write_text(path.read_text().replace('"8bit"', "8"))
    with pytest.raises(ThinbitError, match="'attention' must be a name"):
        Plan.load(path)


def test_images_stand_side_by_side_and_the_note_gives_the_psnr(tmp_path):
    pipeline, path = pipelines.pixart(), tmp_path / "new" / "both.png"
    latents, image = draw(pipeline, "a cat"), draw(pipeline, "a cat", output_type="pil")[0]
    plan = optimize(pipeline, "int4:g32", prompts="a cat", call_options=call_options(pipeline), images=path)
    left, right = np.split(np.array(Image.open(path)), 2, axis=1)
    assert np.array_equal(left, image) and np.array_equal(right, draw(pipeline, "a cat", output_type="pil")[0])
    noise = (draw(pipeline, "a cat") - latents).square().mean().sqrt()
    (stated,) = re.findall(r"PSNR of the final latents .*: ([\d.]+) dB", str(plan))
    assert float(stated) == pytest.approx(20 * math.log10((latents.max() - latents.min()) / noise), abs=0.06)
    assert last_psnr(pipeline.transformer) == pytest.approx(float(stated), abs=0.05)


def test_the_psnr_tells_an_identical_image_from_a_nan_one_and_from_none():
    pipeline = pipelines.pixart()
    images = []
    options = {"fuse": False, "call_options": call_options(pipeline) | {"num_inference_steps": 1}}
    assert last_psnr(pipeline.transformer) is None
    optimize(pipeline, "float", **options)
    assert last_psnr(pipeline.transformer) == last_psnr(torch.compile(pipeline.transformer)) == math.inf
    optimize(pipeline, "float", fuse=False)
    assert last_psnr(pipeline.transformer) is None

    def spoil_the_second_image(module, args, output):
        images.append(output)
        return output * math.nan if len(images) > 1 else output

    pipeline.transformer.proj_out.register_forward_hook(spoil_the_second_image)
    plan = optimize(pipeline, "float", **options)
    assert math.isnan(last_psnr(pipeline.transformer)) and "There is NaN or inf" in str(plan)


@pytest.mark.parametrize(
    ("scheme", "arguments", "message"),
    [
        ("fp9", {}, "Did you mean 'fp8'"),
        (8, {}, "scheme: expected a string"),
        ("int8", {"fuse": "no"}, "fuse: expected True or False"),
        ("int8", {"attention": "8bits"}, "Did you mean '8bit'"),
        ("int8", {"attention": "8bit"}, "attention: '8bit' cannot run here"),
        ("int8", {"skip": ["nothing"]}, "matches no layer"),
        ("int8", {"text_encoder": "int9"}, "text_encoder: scheme 'int9'"),
        ("int8", {"budget": 0.1}, "budget: is for the scheme 'auto'"),
        ("int8", {"images": "both.txt"}, "not the name of an image file"),
        ("int8", {"sparsify": True}, "no kernel multiplies 2:4 weights in 'int8'"),
        ("float", {"sparsify": True}, "no kernel multiplies 2:4 weights in 'float'"),
        (None, {"sparsify": True}, "sparsify: needs one scheme"),
        ("auto", {"sparsify": True, "schemes": ["int8"]}, "none of the schemes can be 2:4"),
        ("auto", {"budget": -1}, "budget: must be a number"),
        ("auto", {"prompts": []}, "prompts: expected a list"),
        ("auto", {"call_options": {"heigth": 32}}, "Did you mean 'height'"),
        ("auto", {"call_options": {"prompt": "a cat"}}, r"Give prompts=\[...\]"),
        ("auto", {"call_options": {"height": 33}}, "the pipeline fails .* pass what it needs as call_options"),
        ("auto", {"inputs": [{"hidden_states": torch.ones(1)}]}, r"inputs\[0\]: the float model fails"),
    ],
)
def test_a_mistake_is_refused_and_changes_nothing(scheme, arguments, message):
    pipeline = pipelines.pixart()
    before = state(pipeline)
    with pytest.raises(ThinbitError, match=message):
        optimize(pipeline, scheme, **arguments)
    assert state(pipeline) == before


def test_what_is_no_transformer_or_no_pipeline_is_refused(monkeypatch):
    pipeline = pipelines.pixart()
    unet = diffusers.UNet2DModel(
        block_out_channels=(8,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), norm_num_groups=4
    )
    for target, scheme, arguments, message in (
        (diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()), "int8", {}, "denoises with a UNet"),
        (pipeline.vae, "int8", {}, "neither a diffusers transformer nor a pipeline"),
        ("a/name", "int8", {}, "neither a diffusers transformer nor a pipeline"),
        (pipeline.transformer, "auto", {}, "inputs: 'auto' needs real denoising steps"),
        (pipeline.transformer, "int8", {"text_encoder": "int8"}, "a bare transformer has none"),
        (pipeline.transformer, "int8", {"images": "both.png"}, "images: needs the whole pipeline"),
    ):
        with pytest.raises(ThinbitError, match=message):
            optimize(target, scheme, **arguments)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(ThinbitError, match=re.escape("pip install 'thinbit[diffusion]'")):
        optimize(pipeline, "int8")


@FAMILIES
@pytest.mark.parametrize("optimized_before", [False, True])
def test_a_failure_at_the_very_end_undoes_everything(build, optimized_before, monkeypatch, tmp_path):
    def full_disk(path, content):
        raise OSError(28, "No space left on device")

    pipeline = build()
    if optimized_before:
        optimize(pipeline, "float")
    options = call_options(pipeline) | {"num_inference_steps": 2}
    expected, before = draw(pipeline, **options), state(pipeline)
    monkeypatch.setattr("thinbit.diffusion.images.write_bytes", full_disk)
    with pytest.raises(ThinbitError, match="No space left"):
        optimize(pipeline, "int8+int8", text_encoder="int8", call_options=options, images=tmp_path / "both.png")
    assert torch.equal(draw(pipeline, **options), expected) and state(pipeline) == before


def test_a_transformer_inside_a_peft_model_is_found():
    from peft import LoraConfig, get_peft_model

    pipeline, config = pipelines.pixart(), LoraConfig(r=4, init_lora_weights=False, target_modules=["to_q", "to_v"])
    pipeline.transformer = get_peft_model(pipeline.transformer, config).eval()
    expected = draw(pipeline)
    plan = optimize(pipeline, "int8")
    assert plan["transformer_blocks.0.attn1.to_v.base_layer"].scheme == "int8"
    with pytest.warns(UserWarning, match="has a LoRA"):
        assert distance(draw(pipeline), expected) < 0.005


@pytest.mark.parametrize("part", ["transformer", "text_encoder"])
@pytest.mark.parametrize("feature", ["group offloading", "layerwise casting"])
def test_hooks_that_hide_the_weights_are_refused(part, feature, tmp_path):
    pipeline = pipelines.pixart()
    model = getattr(pipeline, part)
    if feature == "group offloading":
        diffusers.hooks.apply_group_offloading(model, "cpu", num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    else:
        diffusers.hooks.apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32)
    with pytest.raises(ThinbitError, match=f"has {feature} on"):
        optimize(pipeline, "int8", text_encoder="int8")


def test_auto_names_a_cache_or_offloading_that_is_in_its_way():
    from accelerate import cpu_offload_with_hook

    pipeline = pipelines.flux()
    pipeline.transformer.enable_cache(diffusers.hooks.FirstBlockCacheConfig())
    with pytest.raises(ThinbitError, match="disable_cache"):
        optimize(pipeline, "auto", call_options=call_options(pipeline))
    pipeline.transformer.disable_cache()
    cpu_offload_with_hook(pipeline.transformer, "cpu")
    with pytest.raises(ThinbitError, match="enable_model_cpu_offload after optimize"):
        optimize(pipeline, "auto", call_options=call_options(pipeline))


def test_layers_whose_hooks_were_removed_are_quantized():
    from accelerate.hooks import attach_align_device_hook, remove_hook_from_module

    model = pipelines.pixart().transformer
    attach_align_device_hook(model, "cpu")
    remove_hook_from_module(model, recurse=True)
    assert optimize(model, "int8")["transformer_blocks.0.ff.net.2"].scheme == "int8"


@FAMILIES
@pytest.mark.parametrize("scheme", [None, "float", "int8", "auto"])
def test_a_transformer_converted_for_training_is_refused_and_stays_converted(build, scheme):
    pipeline = build()
    thinbit.train.convert(pipeline.transformer, "mxfp4")
    classes = [type(module) for module in pipeline.transformer.modules()]
    with pytest.raises(ThinbitError, match="is converted for training"):
        optimize(pipeline, scheme)
    assert [type(module) for module in pipeline.transformer.modules()] == classes
    thinbit.train.convert(pipeline.transformer, "bf16")  # what the message advises
    assert optimize(pipeline, "int8")["transformer_blocks.0.ff.net.2"].scheme == "int8"
