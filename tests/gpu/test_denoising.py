import copy

import pytest
import torch
from denoising_cases import CUDA, NO_WARNINGS, attention_here, in_float64, random

import thinbit
from thinbit.formats.schemes import for_activations, parse
from thinbit.kernels.elementwise import diffusion_reference as plain
from thinbit.kernels.elementwise.diffusion_reference import Change, Norm

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
pytestmark = NO_WARNINGS


def row_error(found, expected):
    """The worst token's."""
    return float(((found.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)).max())


@pytest.mark.hopper
@DTYPES
@pytest.mark.parametrize("width", [48, 1152, 3072])
def test_row_kernels_match_their_twins_and_their_codes_match_encode(width, dtype):
    from thinbit.kernels.elementwise import diffusion as rows

    stream, change, up = (random(3, 41, size, dtype=dtype)[:, 4:] for size in (width, width, 4 * width))
    gate, shift, scale = random(3, 3 * width, dtype=dtype).chunk(3, 1)
    cases = [(Change(change, gate), Norm(shift, scale, 1e-6)), (Change(change), None), (None, Norm(shift, scale, 0.1))]
    calls = [lambda ops, x, spec, case=case: ops.modulate(x, *case, spec) for case in cases]
    calls += [lambda ops, x, spec: ops.activate(x, up, spec), lambda ops, x, spec: ops.activate(x, None, spec)]
    for index, call in enumerate(calls):
        ours, theirs = stream.clone() + 3, stream.clone() + 3
        floats = call(rows, ours, None).values
        torch.testing.assert_close(floats, call(plain, theirs, None).values, rtol=0.01, atol=0.01)
        torch.testing.assert_close(ours, theirs)
        spec = for_activations(parse("int8+int8" if index % 2 else "fp8+fp8").activations)
        codes, scales, *_ = call(rows, stream.clone() + 3, spec)
        expected = thinbit.encode(floats.flatten(0, 1).cpu(), str(spec)).parts
        assert torch.equal(codes.flatten(0, 1).cpu(), expected["codes"].view(torch.uint8))
        assert torch.equal(scales.flatten().cpu().view(torch.int32), expected["scales"].flatten())


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("left", "width", "name", "dtype"), [(3072, 9216, "silu", torch.bfloat16), (0, 72, "gelu", torch.float16)]
)
def test_a_gated_activations_codes_match_float64(left, width, name, dtype):
    from thinbit.kernels.elementwise import diffusion as rows

    attended, gate, up = (3 * random(37, left + 2 * width, dtype=dtype)).split([left, width, width], 1)
    for factor in (up, None):
        activated = getattr(torch.nn.functional, name)(gate.double()) * (1 if factor is None else factor.double())
        expected = torch.cat([attended.double(), activated], 1)
        spec = for_activations(parse("int8+int8").activations)
        codes, scales, *_ = rows.gate(attended if left else None, gate, factor, name, spec)
        torch.testing.assert_close(scales[0].double() * 127, expected.abs().amax(1), rtol=0.01, atol=0)
        assert (codes[0].view(torch.int8) - expected / scales[0, :, None]).abs().max() < 1.1


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("width", "norm", "table", "tables", "batch"),
    [
        (3072, 128, 128, 2, 1),
        (3840, 128, 128, 1, 3),
        (1536, 1536, 128, 1, 1),
        (2056, 2056, 2056, 2, 3),
        (192, 0, 96, 2, 1),
        (48, 16, 0, 0, 1),
    ],
)
def test_norm_and_rope_match_their_twin(width, norm, table, tables, batch):
    from thinbit.kernels.elementwise import diffusion as rows

    x, weight = random(3, 37, 3 * width)[..., width : 2 * width], random(norm) if norm else None
    angles = [random(batch, 41, table, dtype=torch.float32)[:, 4:] for _ in range(tables)]
    results = torch.zeros(2, 3, 40, width, device=CUDA, dtype=x.dtype)
    for ops, out in zip((rows, plain), results, strict=True):
        ops.norm_rope(x, out[:, 2:39], weight, 0.1, angles)
    torch.testing.assert_close(*results)


@pytest.mark.hopper
@pytest.mark.parametrize(("heads", "head"), [(3, 16), (24, 128)])
def test_rotated_heads_match_their_twin(heads, head):
    from thinbit.kernels.elementwise import diffusion as rows

    qkv, tables = (
        random(2, 37, 3 * heads * head),
        ([random(head), random(head)], *random(2, 37, head, dtype=torch.float32)),
    )
    results = []
    for ops in (rows, plain):
        moved, in_place = torch.zeros(3, 2, 40, heads * head, device=CUDA, dtype=qkv.dtype), qkv.clone()
        ops.qk_norm_rope(qkv.chunk(3, -1), list(moved[:, :, 3:]), *tables, 1e-6)
        ops.qk_norm_rope(in_place.chunk(3, -1), None, *tables, 1e-6)
        results.append((moved, in_place))
    torch.testing.assert_close(*results)


@pytest.mark.hopper
@DTYPES
@pytest.mark.parametrize("head", [8, 24, 64, 72, 80, 128])
def test_attention_matches_float64(head, dtype):
    from thinbit.kernels.attention import diffusion as attention

    for batch, heads, tokens in ((1, 1, 1), (2, 3, 95), (1, 2, 384), (3, 25, 601)):
        q, k, v = random(batch, tokens, 3 * heads * head, dtype=dtype).chunk(3, -1)
        assert row_error(attention.attend(q, k, v, heads, eight_bit=True), in_float64(q, k, v, heads)) < 0.06
        k[0, 200:203] *= 40  # scores that leap past any float's range, in the middle of a row
        k[-1, 300:400] *= 4
        assert row_error(attention.attend(q, k, v, heads, None), in_float64(q, k, v, heads)) < 0.01
    for keys in (1, 77, 300):
        k, v = random(3, keys, 2 * heads * head, dtype=dtype).chunk(2, -1)
        counts = torch.tensor([1, (keys + 1) // 2, keys], device=CUDA, dtype=torch.int32)
        bias = -1e4 * (torch.arange(keys, device=CUDA) >= counts[:, None])
        found = attention.attend(q, k, v, heads, counts)
        assert row_error(found, in_float64(q, k, v, heads, bias)) < 0.01


@pytest.mark.hopper
def test_attention_keeps_a_nan_in_its_own_image_and_8_bits_ignore_a_large_channel_of_the_keys():
    from thinbit.kernels.attention import diffusion as attention

    q, k, v = random(2, 500, 3 * 144).chunk(3, -1)
    k[..., 5] += 50
    expected = in_float64(q, k, v, 2)
    k[0, 250, 0] = torch.nan
    for found in (attention.attend(q, k, v, 2, None), attention.attend(q, k, v, 2, eight_bit=True)):
        assert found[0, :, :72].isnan().all() and row_error(found[1], expected[1]) < 0.06


@pytest.mark.hopper
@pytest.mark.parametrize("scheme", ["fp8+fp8", "fp8+fp8:fast", "fp8+fp8:acc32", "int8+int8"])
def test_gemms_of_many_rows_match_float64_in_each_tiling(scheme, monkeypatch):
    from thinbit.kernels.gemm.sm90 import tilings

    layer = torch.nn.Linear(1040, 1100 + 4 * ("fast" in scheme), device=CUDA, dtype=torch.bfloat16).requires_grad_(
        False
    )
    thinbit.quantize(layer, scheme)
    for rows, tiling in enumerate(tilings.WAVE_COSTS, 5001):
        monkeypatch.setattr(tilings, "fewest_waves", lambda *_, tiling=tiling, **__: tiling)
        x = random(rows, 1040)
        rounded = thinbit.encode(x, scheme.split("+")[0]).decode(torch.float64)
        assert row_error(layer(x), rounded @ layer.encoded().decode(torch.float64).T + layer.bias) < 0.01


def outputs(pipeline, **options):
    from pipelines import draw

    calls = []
    with pipeline.transformer.register_forward_hook(
        lambda _, *call: calls.append(copy.deepcopy(call)), with_kwargs=True
    ):
        draw(pipeline, **options)
    return calls


@pytest.mark.parametrize(
    ("scheme", "attention", "dtype", "tolerance"),
    [
        ("float", "auto", torch.bfloat16, 0.02),
        ("float", "torch", torch.float16, 0.004),
        ("float", "auto", torch.float32, 0.002),
        ("fp8+fp8", "thinbit", torch.bfloat16, 0.06),
        ("int8+int8", "8bit", torch.float16, 0.04),
        ("fp8", "thinbit", torch.bfloat16, 0.05),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["pixart", "flux"])
def test_graphed_pipelines_match_the_untouched_one(name, scheme, attention, dtype, tolerance):
    pipelines = pytest.importorskip("pipelines")
    stock, fast = (getattr(pipelines, name)(dtype).to(CUDA) for _ in range(2))
    thinbit.diffusion.optimize(fast, scheme, attention=attention_here(attention))
    for options in ({}, {"prompt": "a blue whale"}, {"height": 48, "num_images_per_prompt": 2}, {}):
        for arguments, keywords, (found,) in outputs(fast, **options):
            with torch.no_grad():
                expected = stock.transformer(*arguments, **keywords)[0].float()
            assert (found - expected).norm() < tolerance * expected.norm()


@torch.inference_mode()
def test_a_wrong_guess_that_the_image_continues_is_made_good():
    pipelines = pytest.importorskip("pipelines")
    stock, fast = (pipelines.pixart(torch.float16).to(CUDA) for _ in range(2))
    thinbit.diffusion.optimize(fast, "float", attention=attention_here("thinbit"))
    arguments, keywords, _ = outputs(stock)[0]
    for step in range(6):
        keywords["timestep"] = keywords["timestep"] - 1
        keywords["encoder_hidden_states"].mul_(-3 if step in (3, 4) else 1)
        expected, found = (each.transformer(*arguments, **keywords)[0].float() for each in (stock, fast))
        assert (found - expected).norm() < 0.004 * expected.norm()


def test_moving_to_the_cpu_frees_the_graphs_and_offloading_works():
    pipelines = pytest.importorskip("pipelines")
    pipeline = pipelines.pixart(torch.bfloat16).to(CUDA)
    thinbit.diffusion.optimize(pipeline, "fp8+fp8", attention=attention_here("thinbit"))
    expected = pipelines.draw(pipeline)
    pipeline.to("cpu")
    assert not pipeline.transformer._thinbit_speed.runner.shapes
    pipeline.enable_model_cpu_offload()
    for _ in range(2):
        assert torch.equal(pipelines.draw(pipeline), expected)


@pytest.mark.parametrize("name", ["pixart", "flux", "other"])
def test_auto_holds_its_budget(name):
    pipelines = pytest.importorskip("pipelines")
    pipeline = getattr(pipelines, name)(torch.bfloat16).to(CUDA)
    options = {"call_options": pipelines.call_options(pipeline), "compile": name != "other"}
    plan = thinbit.diffusion.optimize(pipeline, "auto", budget=0.05, schemes="fp8+fp8", **options)
    assert plan.result.error <= 0.05 and any("at the same seed" in note for note in plan.notes)


def test_flux_sensitivity_matches_float32_though_its_blocks_give_attention_gradients_of_other_strides():
    diffusers = pytest.importorskip("diffusers")
    from thinbit.autotune import sensitivity
    from thinbit.autotune.options import Kind, Option
    from thinbit.autotune.subject import Clock, Subject
    from thinbit.bench.diffusion_models import image_steps
    from thinbit.measure.batches import Batch
    from thinbit.measure.divergence import Relative
    from thinbit.measure.modes import evaluating
    from thinbit.nn.sites import find_sites

    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=4).to(CUDA)
    # Both dtypes must see the same weights, and timesteps that bfloat16 holds exactly: 1000 and 500.
    torch.nn.Module.to(model, torch.bfloat16)
    errors = []
    for dtype in (torch.float32, torch.bfloat16):
        torch.nn.Module.to(model, dtype)
        site = next(site for site in find_sites(model) if site.name == "transformer_blocks.0.attn.to_v")
        option = Option(Kind(parse("int4:g32")), (), 0.0, 0)
        with evaluating(model):
            steps = [Batch(kwargs=step) for step in image_steps(model, 4, size=512, steps=2)]
            estimates = sensitivity.estimate(Subject(model, CUDA, Relative(), Clock(None)), {site: [option]}, steps)
        errors.append(estimates.errors[option])
    assert errors[1] == pytest.approx(errors[0], rel=0.05)
