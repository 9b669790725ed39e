"""Transformers without a fused step: their attention, with stand-ins for the kernels, and their compiled blocks."""

import copy
import itertools
from types import SimpleNamespace

import peft
import pipelines
import pytest
import torch
from support import relative
from torch.nn.functional import scaled_dot_product_attention

from thinbit import ThinbitError
from thinbit.bench.diffusion_models import image_steps
from thinbit.compilation import masks, rotary
from thinbit.diffusion import attention, optimize, sdpa
from thinbit.diffusion.attach import attention_timings
from thinbit.diffusion.target import block_sites, joined_sites
from thinbit.kernels.attention import diffusion_fp8_reference
from thinbit.kernels.elementwise import diffusion_reference


@pytest.fixture
def kernels(monkeypatch):
    """As on an H100. Returns the count of keys that each call of the 16-bit kernel attended to."""
    calls = []

    def attend(q, k, v, heads, counts=None):
        calls.append([k.shape[1]] * len(k) if counts is None else counts.tolist())
        rows = [[x.unflatten(1, (heads, -1)) for x in (q[i], k[i, :n], v[i, :n])] for i, n in enumerate(calls[-1])]
        weights = [(torch.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5).softmax(2) for q, k, _ in rows]
        return torch.stack(
            [torch.einsum("hqk,khd->qhd", p, row[2]) for p, row in zip(weights, rows, strict=True)]
        ).flatten(2)

    monkeypatch.setattr(sdpa, "kernel_refusal", lambda *_: None)
    monkeypatch.setattr(attention, "attend", attend)
    monkeypatch.setattr(attention, "attend_fp8", diffusion_fp8_reference.attend_fp8)
    monkeypatch.setattr("thinbit.compilation.attention_backends.microseconds", lambda *_, **__: 1.0)
    monkeypatch.setattr(attention, "MIN_FP8_TOKENS", 64)
    return calls


@pytest.fixture
def graphs(monkeypatch):
    """Dynamo's graphs, which then run as they are."""
    found = []
    monkeypatch.setattr("thinbit.compat.inductor.compile_graph", lambda graph, _: found.append(graph) or graph.forward)
    return found


HOLES = torch.tensor([[1, 0, 0, 1, 1, 0, 1], [0, 0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1, 1]]).bool()[:, None, None]


@pytest.mark.parametrize(
    ("key_heads", "options", "counts"),
    [
        (4, {}, [7, 7, 7]),
        (2, {"enable_gqa": True, "scale": 8**-0.5}, [7, 7, 7]),
        (4, {"attn_mask": HOLES}, [4, 1, 7]),
        (4, {"attn_mask": HOLES[:1].expand(1, 4, 5, 7)}, [4, 4, 4]),
        (4, {"attn_mask": HOLES.float()}, None),
        (4, {"attn_mask": torch.ones(3, 1, 5, 7).triu().bool()}, None),
        (4, {"is_causal": True}, None),
        (4, {"scale": 1.0}, None),
    ],
)
def test_the_replacement_computes_what_torch_does(kernels, key_heads, options, counts):
    q, (k, v) = torch.randn(3, 4, 5, 8), torch.randn(2, 3, key_heads, 7, 8)
    expected = scaled_dot_product_attention(q, k, v, **options)
    with sdpa.Replacing("thinbit"):
        torch.testing.assert_close(scaled_dot_product_attention(q, k, v, **options), expected)
    assert kernels == ([counts] if counts else [])


@pytest.mark.parametrize("name", ["flux2-klein", "z-image", "sd3.5-large", "wan", "hunyuan-video", "ltx-video"])
def test_each_presets_attention_reaches_the_kernel(kernels, name):
    model = pipelines.preset(name)
    step = image_steps(model, 1, size=32, steps=1)[0]
    expected = model(**step)[0][0]
    optimize(model, "float", attention="thinbit")
    assert relative(model(**step)[0][0], expected) < 1e-5 and len(kernels) >= 2


def test_fp8_takes_only_long_sequences_and_is_refused_without_its_kernel(kernels, monkeypatch):
    model = pipelines.preset("wan")
    step = image_steps(model, 1, size=32, steps=1)[0]
    step["encoder_hidden_states"] = step["encoder_hidden_states"][:, :20]
    expected = model(**step)[0]
    assert optimize(model, "float", attention="fp8").attention == "fp8"
    assert 1e-5 < relative(model(**step)[0], expected) < 0.02
    assert [each["backend"] for each in attention_timings(model)] == ["thinbit, FP8", "thinbit"]
    monkeypatch.undo()
    with pytest.raises(ThinbitError, match=r"'fp8' cannot run here .*need an H100"):
        optimize(model, attention="fp8")


@pytest.mark.parametrize(("budget", "chosen"), [(0.05, "fp8"), (1e-6, None)])
def test_auto_takes_fp8_attention_inside_the_budget(kernels, scripted, monkeypatch, budget, chosen):
    def step_seconds(transformer, image):
        return 1.0 if transformer._thinbit_speed.switches.attention == "fp8" else 2.0

    monkeypatch.setattr("thinbit.diffusion.trials.step_seconds", step_seconds)
    monkeypatch.setattr("thinbit.diffusion.auto.QUANTIZED_ATTENTION", {"fp8": "FP8 attention"})
    model = pipelines.preset("qwen-image")
    plan = optimize(model, "auto", budget=budget, schemes="int8", inputs=image_steps(model, 1, size=32, steps=4))
    assert plan.attention == chosen and plan.result.error <= budget
    assert chosen or "FP8 attention was left out: alone" in str(plan)


def test_compiled_blocks_take_a_lora_controlnet_a_mask_and_real_rope(kernels, graphs):
    model = pipelines.preset("qwen-image")
    step = image_steps(model, 2, size=32, steps=1)[0]
    step["encoder_hidden_states_mask"] = torch.arange(128) < torch.tensor([[100], [17]])
    step["controlnet_block_samples"] = [torch.randn(2, 4, 32)]
    plain, names = copy.deepcopy(model), list(model.state_dict())
    optimize(model, "float", compile=True)
    assert list(model.state_dict()) == names
    for each in (plain, model):
        torch.manual_seed(0)
        each.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_out.0"], init_lora_weights=False))
    with torch.no_grad():
        assert relative(model.eval()(**step)[0], plain.eval()(**step)[0]) < 1e-5
    assert kernels == [[104, 21]] * 2
    assert len(graphs) == 1 and "lora" in graphs[0].code and "view_as_complex" not in graphs[0].code


@pytest.mark.parametrize("name", ["chroma", "hunyuan-video-1.5"])
def test_a_padding_mask_for_every_pair_of_tokens_reaches_the_kernel(kernels, graphs, name):
    model, step = pipelines.with_pairwise_mask(name)
    with torch.no_grad():
        expected = model(**step)[0]
        optimize(model, "float", compile=True, attention="thinbit")
        assert relative(model(**step)[0], expected) < 1e-5
    assert kernels[-1] == [16 + 3, 16 + 5]


@pytest.mark.parametrize("change", ["nothing", "union", "in place", "factor in place", "triangle", "float"])
def test_only_a_product_of_two_padding_masks_is_split(change):
    def block(x, visible):
        of_keys = visible[:, None, None].repeat(1, 1, 5, 1)
        if change == "factor in place":
            of_keys[:, :, 1] = True
        other = of_keys.tril() if change == "triangle" else of_keys.transpose(2, 3)
        mask = of_keys | other if change == "union" else of_keys & other
        if change == "in place":
            mask |= torch.eye(5, dtype=torch.bool)
        return scaled_dot_product_attention(x, x, x, attn_mask=mask.float() if change == "float" else mask)

    def attend(*qkv, attn_mask):
        shapes.append(attn_mask.shape)
        return scaled_dot_product_attention(*qkv, attn_mask)

    def backend(graph, _):
        masks.split_padding_masks(graph.graph, attend)
        graph.recompile()
        return graph.forward

    shapes, inputs = [], (torch.randn(3, 2, 5, 8), HOLES[:, 0, 0, :5])
    torch.testing.assert_close(torch.compile(block, backend=backend, dynamic=False)(*inputs), block(*inputs))
    assert shapes == ([(3, 1, 1, 5)] if change == "nothing" else [])


@pytest.fixture
def rotations(monkeypatch):
    """For each call of the norm and RoPE kernel: its tokens, the norm's size and its count of tables."""
    calls = []

    def norm_rope(x, out, weight, epsilon, tables):
        calls.append((x.shape[1], 0 if weight is None else len(weight), len(tables)))
        diffusion_reference.norm_rope(x, out, weight, epsilon, tables)

    stand_in = SimpleNamespace(refusal=lambda *_: None, can_norm=rotary.kernels.can_norm, norm_rope=norm_rope)
    monkeypatch.setattr(rotary, "kernels", stand_in)
    return calls


@pytest.mark.parametrize(
    ("name", "two_calls"),
    [
        ("qwen-image", [(128, 16, 1), (4, 16, 1)]),
        ("flux2-klein", [(512, 16, 2), (4, 16, 2)]),
        ("wan", [(84, 32, 1)] * 2),
    ],
)
def test_each_spelling_of_norm_and_rope_becomes_the_kernel(graphs, rotations, name, two_calls):
    model = pipelines.preset(name)
    for place, parameter in model.named_parameters():
        if "norm_" in place and parameter.dim() == 1:
            parameter.normal_(2, 1)
    step = image_steps(model, 2, size=32, steps=1)[0]
    expected = model(**step)[0]
    optimize(model, "float", compile=True)
    assert relative(model(**step)[0], expected) < 1e-6 and tuple(two_calls) in itertools.pairwise(rotations)


@pytest.mark.parametrize("change", ["nothing", "sign", "table by head", "input in place"])
def test_what_only_resembles_rope_is_left_alone(rotations, change):
    def rope(x, cos, sin):
        x = x.clone()
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        rotated = torch.stack([odd, -even] if change == "sign" else [-odd, even], -1).flatten(3)
        if change == "input in place":
            x.mul_(2)
        return x * cos + rotated * sin

    def backend(graph, _):
        rotary.fuse_norms_and_rope(graph.graph)
        graph.recompile()
        return graph.forward

    inputs = torch.randn(2, 3, 3, 8), *torch.randn(2, *((1, 3) if change == "table by head" else (3, 1)), 8)
    torch.testing.assert_close(torch.compile(rope, backend=backend, dynamic=False)(*inputs), rope(*inputs))
    assert bool(rotations) == (change == "nothing")


def test_compiled_blocks_load_a_state_dict_with_fused_layers(graphs):
    source, model = pipelines.preset("qwen-image"), pipelines.preset("qwen-image")
    source.transformer_blocks[0].attn.to_v.weight.neg_()
    optimize(source, "int8", compile=False)
    optimize(model, "int8", compile=True)
    names = list(model.state_dict())
    model.load_state_dict(model.state_dict())
    assert list(model.state_dict()) == names != list(source.state_dict())
    model.load_state_dict(source.state_dict())
    step = image_steps(model, 1, size=32, steps=1)[0]
    assert relative(model(**step)[0], source(**step)[0]) < 1e-5


def test_lists_of_blocks_in_a_dict_are_quantized():
    model = pipelines.preset("wan")
    model.by_mode = torch.nn.ModuleDict({"image": copy.deepcopy(model.blocks), "embedder": torch.nn.Linear(32, 32)})
    schemes = {layer.name: layer.scheme for layer in optimize(model, "int8", fuse=False)}
    assert schemes["by_mode.image.1.attn1.to_q"] == "int8" and schemes["by_mode.embedder"] == "float"
    groups = [[site.name for site in group] for group in joined_sites(block_sites(model, ()))]
    assert [f"by_mode.image.1.attn1.to_{each}" for each in "qkv"] in groups


def test_blocks_stay_compiled_under_a_cache(graphs):
    from diffusers.hooks import FirstBlockCacheConfig

    plain = pipelines.preset("wan")
    model, steps = copy.deepcopy(plain), image_steps(plain, 1, size=32, steps=2)
    uncached = plain(**steps[1])[0]
    optimize(model, "float", compile=True)
    outputs = []
    for each in (plain, model):
        each.enable_cache(FirstBlockCacheConfig(threshold=9))
        with each.cache_context("cond"):
            outputs.append([each(**step)[0] for step in steps][1])
    assert relative(outputs[1], outputs[0]) < 1e-5 < relative(uncached, outputs[0]) and len(graphs) == 1
    model.disable_cache()
    assert relative(model(**steps[1])[0], uncached) < 1e-5


def test_flux_with_controlnet_runs_compiled_blocks_and_then_its_step_again(graphs):
    model = pipelines.preset("flux-dev")
    step, residuals = image_steps(model, 1, size=32, steps=1)[0], {"controlnet_block_samples": [torch.randn(1, 4, 32)]}
    expected, controlled = model(**step)[0], model(**step, **residuals)[0]
    optimize(model, "float", compile=True)
    assert relative(model(**step)[0], expected) < 1e-5 and not graphs
    with pytest.warns(UserWarning, match="with compiled blocks, because the call has controlnet"):
        assert relative(model(**step, **residuals)[0], controlled) < 1e-5
    assert len(graphs) >= 2 and relative(model(**step)[0], expected) < 1e-5
