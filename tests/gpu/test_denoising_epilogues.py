"""The kernels that add to the residual stream, or store codes, in place of a row kernel after them."""

import copy

import pytest
import torch
from denoising_cases import CUDA, MARKS, in_float64, random
from support import quantized_linear
from torch.nn.functional import gelu

import thinbit
from thinbit.formats.schemes import for_activations, parse
from thinbit.kernels.elementwise import diffusion_reference as plain
from thinbit.kernels.elementwise.diffusion_reference import Bound, Norm
from thinbit.kernels.gemm.kernel import Weight
from thinbit.kernels.gemm.sm90.config import Config, Tiling
from thinbit.kernels.gemm.sm90.epilogues import GATED_ADD, GELU_FP8
from thinbit.kernels.gemm.sm90.launch import Gemm
from thinbit.kernels.gemm.sm90.tilings import WAVE_COSTS

TILINGS = pytest.mark.parametrize("tiling", [*WAVE_COSTS, Tiling(64, 1, 1), Tiling(128, 2, 2, multicast=2)], ids=str)
pytestmark = MARKS


def gemm(scheme, epilogue, tiling, shape, dtype=torch.bfloat16):
    """With its first arguments, and its y in float64."""
    from thinbit.diffusion.layers import Layers
    from thinbit.kernels.elementwise import diffusion as rows

    images, tokens, inputs, outputs = shape
    layer = torch.nn.Linear(inputs, outputs, device=CUDA, dtype=dtype).requires_grad_(False)
    layer.bias.normal_()
    thinbit.quantize(layer, scheme)
    (own,), x = Layers(layer).gemms, random(images, tokens, inputs, dtype=dtype)
    rounded = thinbit.encode(x.flatten(0, 1), str(own.input_spec)).decode(torch.float64).view(x.shape)
    y = rounded @ layer.encoded().decode(torch.float64).T + layer.bias
    arguments = rows.activate(x, None, own.input_spec), [Weight(outputs, own.parts, own.bias)]
    return Gemm(Config(own.problem, tiling, epilogue)), arguments, y


def codes_like(expected, left=16):
    """Among columns that must stay as they are. Each image has a bound of its own, some 20 times its amax."""
    images, tokens, width = expected.shape
    wide = torch.full((images, tokens, left + width + 32), 7, dtype=torch.uint8, device=CUDA)
    lengths = expected.abs().amax((1, 2)).float() * (10 + torch.arange(images, device=CUDA))
    scales = torch.zeros(images, tokens, device=CUDA)
    return wide[..., left : left + width], Bound(lengths, lengths.new_tensor([2.0, 0.25]), scales), wide


def assert_quantized(codes, bound, wide, expected, noise):
    """fp8 has three bits of fraction, and a smallest step of 2^-9."""
    scales = bound.scales[..., None]
    torch.testing.assert_close(scales, ((bound.input_norms * 2 + 0.25) / 448)[:, None, None].expand_as(scales))
    found = codes.view(torch.float8_e4m3fn).double() * scales
    assert ((found - expected).abs() <= expected.abs() / 16 + scales / 1024 + noise).all()
    codes.fill_(7)
    assert (wide == 7).all()


@TILINGS
@pytest.mark.parametrize("scheme", ["fp8+fp8", "fp8+fp8:fast", "int8+int8"])
def test_a_gemm_adds_to_each_token_once_with_its_own_images_gate(scheme, tiling):
    for shape in ((3, 301, 272, 200), (2, 4100, 1040, 1160)):
        kernel, arguments, y = gemm(scheme, GATED_ADD, tiling, shape)
        for gate in (None, random(len(y), 2 * shape[3])[:, shape[3] :]):
            stream = random(len(y), shape[1] + 9, shape[3])
            expected = stream.double()
            expected[:, 4:-5] += y if gate is None else y * gate[:, None]
            kernel(*arguments, stream[:, 4:-5], gate=gate, gate_stride=2 * shape[3])
            torch.testing.assert_close(stream.double(), expected, rtol=0.01, atol=0.06)
            assert torch.equal(stream[:, -5:].double(), expected[:, -5:])


def test_a_sparse_gemm_adds_and_float16_is_left_to_the_kernel_that_saturates():
    from thinbit.diffusion.layers import Layers
    from thinbit.diffusion.stream import Stream
    from thinbit.kernels.elementwise import diffusion as rows

    for scheme, dtype in (("fp8:2of4+fp8", torch.bfloat16), ("fp8+fp8", torch.float16)):
        layer = quantized_linear(1024, 1024, scheme, dtype, device="cuda")[1].requires_grad_(False)
        x, stream = random(2, 2100, 1024, dtype=dtype), Stream(random(2, 2100, 1024, dtype=dtype), rows, 0)
        stream.x[:, 0] = 65504
        expected = (stream.x.float() + 64 * layer(x).float()).clamp(max=torch.finfo(dtype).max)
        layers = Layers(layer)
        stream.add(layers, rows.activate(x, None, layers.input_spec), torch.full_like(x[:, 0], 64))
        assert (stream.change is None) == (dtype == torch.bfloat16)
        stream.settle()
        torch.testing.assert_close(stream.x.float(), expected, rtol=0.02, atol=0.1)


@TILINGS
@pytest.mark.parametrize(
    ("scheme", "dtype"), [("fp8+fp8", torch.bfloat16), ("fp8+fp8:fast", torch.float16), ("int8+int8", torch.bfloat16)]
)
def test_a_gemm_stores_its_gelu_as_codes(scheme, dtype, tiling):
    for shape in ((3, 301, 272, 208), (2, 4100, 1040, 1168)):
        kernel, arguments, y = gemm(scheme, GELU_FP8, tiling, shape, dtype)
        expected = gelu(y, approximate="tanh")
        codes, bound, wide = codes_like(expected)
        kernel(*arguments, codes, bounded=vars(bound))
        assert_quantized(codes, bound, wide, expected, 0.01)


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize(("head", "dtype"), [(8, torch.float16), (72, torch.bfloat16), (128, torch.bfloat16)], ids=str)
def test_attention_stores_codes(head, dtype, eight_bit):
    from thinbit.kernels.attention import diffusion as attention

    for images, heads, tokens in ((1, 1, 1), (3, 25, 601)):
        q, k, v = random(images, tokens, 3 * heads * head, dtype=dtype).chunk(3, -1)
        expected = in_float64(q, k, v, heads)
        codes, bound, wide = codes_like(expected)
        attention.attend(q, k, v, heads, eight_bit=eight_bit, codes=codes, bound=bound)
        assert_quantized(codes, bound, wide, expected, 0.04 if eight_bit else 0.004)


@pytest.mark.parametrize("width", [48, 3072])
def test_each_images_longest_token_is_measured_and_a_nan_stays_in_its_image(width):
    from thinbit.kernels.elementwise import diffusion as rows

    x, norm, lengths = random(3, 900, width), Norm(*random(2, 3, width), 1e-6), torch.zeros(3, device=CUDA)
    x[1, 400, 5] = torch.nan
    expected = plain.modulate(x, None, norm, None).values.float().norm(dim=-1).amax(1)
    rows.modulate(x, None, norm, for_activations(parse("fp8+fp8").activations), lengths)
    torch.testing.assert_close(lengths, expected, rtol=0.005, atol=0, equal_nan=True)


@pytest.mark.parametrize("scheme", ["fp8+fp8", "int8+int8", "fp8_e5m2+fp8", "fp8:tensor+fp8", "fp8:2of4+fp8"])
def test_a_weight_bound_is_the_longest_row_and_the_largest_bias_of_its_layers(scheme):
    from thinbit.diffusion.layers import Layers
    from thinbit.diffusion.stream import weight_bound_of
    from thinbit.kernels.elementwise import diffusion as rows

    first, second, then = (
        quantized_linear(1152, outputs, each, torch.bfloat16, bias=outputs > 8, device="cuda")[1]
        for outputs, each in ((8, scheme), (1000, scheme), (16, "fp8+fp8"))
    )
    second.bias[-1] = -9
    longest = max(layer.encoded().decode(torch.float64).norm(dim=1).max().item() for layer in (first, second))
    bound = weight_bound_of(rows, [Layers(first), Layers(second)], Layers(then))
    assert bound.tolist() == pytest.approx([longest, 9], 1e-4)


@pytest.mark.parametrize("name", ["pixart", "flux"])
@torch.no_grad()
def test_the_next_image_has_bounds_for_biases_that_grew_unnoticed(name):
    pipelines = pytest.importorskip("pipelines")
    fast, unfused = (getattr(pipelines, name)(torch.bfloat16).to(CUDA) for _ in range(2))
    thinbit.diffusion.optimize(fast, "fp8+fp8", attention="thinbit")
    thinbit.diffusion.optimize(unfused, "fp8+fp8", fuse=False, compile=False)
    pipelines.draw(fast)
    for path, layer in (each for one in (fast, unfused) for each in one.transformer.named_modules()):
        if path.endswith(("attn1.to_v", "proj_mlp", "net.0.proj")):
            layer.bias.data[:4] += 300
    found, expected = (pipelines.draw(each).float() for each in (fast, unfused))
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("name", ["pixart", "flux"])
def test_a_wide_step_skips_row_kernels_and_errs_like_the_quantized_layers_alone(name):
    diffusers = pytest.importorskip("diffusers")
    from thinbit.bench.diffusion_models import image_steps

    if name == "pixart":
        stock = diffusers.PixArtTransformer2DModel(num_layers=2, caption_channels=64, use_additional_conditions=False)
    else:
        stock = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=2, num_attention_heads=8)
    stock = stock.to(CUDA).eval().requires_grad_(False)
    fast, unfused = (torch.nn.Module.to(copy.deepcopy(stock), torch.bfloat16) for _ in range(2))
    thinbit.diffusion.optimize(fast, "fp8+fp8", attention="thinbit")
    thinbit.diffusion.optimize(unfused, "fp8+fp8", fuse=False, compile=False)
    *steps, last = image_steps(fast, 3, size=528, steps=3)
    for step in steps:
        wide = {
            key: each.float() if getattr(each, "dtype", 0) == torch.bfloat16 else each for key, each in step.items()
        }
        ours, theirs = ((model(**step)[0] - stock(**wide)[0]).flatten(1).norm(dim=1) for model in (fast, unfused))
        assert (ours < 1.1 * theirs).all()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fast(**last)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    assert names.count("diffusion_attention") == 4 and names.count("activate") == (0 if name == "pixart" else 4)
