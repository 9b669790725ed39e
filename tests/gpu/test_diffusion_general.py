"""Compiled blocks with thinbit's attention, against the same quantized transformer without either."""

import copy
import subprocess
import sys

import pytest
import torch
from denoising_cases import attention_here
from hopper_cases import on_hopper
from support import as_multiplied, relative
from torch.nn.functional import conv2d, scaled_dot_product_attention

import thinbit
from thinbit.compilation.attach import attach
from thinbit.diffusion import optimize, sdpa
from thinbit.diffusion.attach import attention_timings

pipelines = pytest.importorskip("pipelines")


@pytest.mark.hopper
@pytest.mark.parametrize(("choice", "tolerance"), [("thinbit", 0.005), ("auto", 0.005), ("fp8", 0.07)])
def test_masked_and_grouped_attention_matches_float64(choice, tolerance):
    q = torch.randn(2, 2100, 4, 128, device="cuda", dtype=torch.bfloat16).transpose(1, 2)
    k, v = torch.randn(2, 2, 2, 2300, 128, device="cuda", dtype=torch.bfloat16)
    options = {"attn_mask": torch.rand(2, 1, 1, 2300, device="cuda") < 0.7, "enable_gqa": True}
    expected = scaled_dot_product_attention(q.double(), k.double(), v.double(), **options)
    with sdpa.Replacing(choice):
        assert relative(scaled_dot_product_attention(q, k, v, **options), expected) < tolerance
    assert sdpa.attention_of(choice).timings


def optimized_and_plain(name, **config):
    """With 2,304 image tokens, so that attention runs in FP8."""
    from thinbit.bench.diffusion_models import image_steps

    model = pipelines.preset(name, torch.bfloat16, "cuda", head=128, **config)
    optimize(model, "fp8+fp8", fuse=False, compile=False)
    plain = copy.deepcopy(model)
    optimize(model, attention=attention_here("fp8"))
    return model, plain, image_steps(model, 1, size=768, steps=4)


@torch.no_grad()
def assert_match(model, plain, steps, **more):
    for step in steps:
        assert relative(model(**step, **more)[0], plain(**step, **more)[0]) < 0.03
    assert ("thinbit, FP8" in [each["backend"] for each in attention_timings(model)]) == on_hopper()
    assert not [note for note in thinbit.Plan.of(model).notes if "uncompiled" in note or "cannot be compiled" in note]


@torch.no_grad()
def test_a_mask_for_every_pair_of_tokens_runs_as_a_mask_of_keys():
    class Padded(torch.nn.Module):
        def forward(self, q, k, v, visible):
            return scaled_dot_product_attention(q, k, v, attn_mask=visible[:, None, None] & visible[:, None, :, None])

    model, visible = Padded(), torch.rand(2, 333, device="cuda") < 0.7
    qkv = torch.randn(3, 2, 4, 333, 128, device="cuda", dtype=torch.bfloat16)
    expected = model(*qkv.double(), visible)
    attach(model, graphs=False, attention=sdpa.replacement("thinbit", scaled_dot_product_attention))
    sdpa.attention_of("thinbit").forget()
    assert relative(model(*qkv, visible), expected) < 0.005 and sdpa.attention_of("thinbit").timings


def test_timing_the_backends_leaves_torchs_own_order():
    code = """
import sys, torch
from thinbit.diffusion.attention import Attention
x = torch.randn(1, 64, 128, device="cuda", dtype=torch.bfloat16)
if sys.argv[1:]:
    Attention("auto", own_kernel=False)(x, x, x, 2).attend()
torch.nn.functional.scaled_dot_product_attention(*[x[None]] * 3)
print(torch._C._get_sdp_priority_order())
"""
    untouched, after = (subprocess.check_output([sys.executable, "-c", code, *each]) for each in ([], ["timed"]))
    assert after == untouched


@torch.no_grad()
def test_sanas_pointwise_convolutions_match_float64_and_compile():
    model, step = pipelines.sana(torch.bfloat16, "cuda", head=64, side=48)
    optimize(model, "fp8+fp8", fuse=False, compile=False)
    plain = copy.deepcopy(model)
    layer = plain.transformer_blocks[0].ff.conv_inverted
    rows = torch.randn(2, 48, 48, 256, device="cuda", dtype=torch.bfloat16)
    x = as_multiplied(layer, rows.flatten(0, 2)).view(rows.shape).permute(0, 3, 1, 2)
    expected = conv2d(x.double(), layer.weight.double(), layer.bias.double())
    assert relative(layer(rows.permute(0, 3, 1, 2)), expected) < 0.006

    optimize(model)
    for _ in range(3):
        assert relative(model(**step)[0], plain(**step)[0]) < 0.03
    assert not [note for note in thinbit.Plan.of(model).notes if "uncompiled" in note or "cannot be compiled" in note]


def test_qwen_image_matches_the_quantized_model_also_with_a_lora():
    peft = pytest.importorskip("peft")
    model, plain, steps = optimized_and_plain("qwen-image")
    assert_match(model, plain, steps)
    before = plain(**steps[0])[0]
    for each in (plain, model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=8, lora_alpha=64, target_modules=["to_v", "to_out.0"], init_lora_weights=False)
        each.add_adapter(config)
        each.eval().requires_grad_(False)
    assert_match(model, plain, steps)
    assert relative(plain(**steps[0])[0], before) > 0.03


def test_flux_matches_in_its_step_and_with_controlnet_in_compiled_blocks():
    """Its rows are wide enough for the compiler's own setting for those."""
    model, plain, steps = optimized_and_plain("flux-dev", num_attention_heads=9, num_layers=1, num_single_layers=1)
    assert_match(model, plain, steps)
    residuals = [torch.randn(1, 2304, 1152, device="cuda", dtype=torch.bfloat16)]
    with pytest.warns(UserWarning, match="with compiled blocks"):
        assert_match(model, plain, steps, controlnet_block_samples=residuals)
