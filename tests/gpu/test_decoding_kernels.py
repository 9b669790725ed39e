import pytest
import torch
from hopper_cases import NATIVE, precision
from sampling_cases import SETTINGS, assert_follows, transformers_probabilities
from support import quantized_linear, relative
from torch import nn
from torch.nn.functional import rms_norm, silu

import thinbit
from thinbit.formats.encoding import encode_activations

pytest.importorskip("cuda.bindings")
from thinbit.kernels.attention.decoder import DecodeAttention, Heads, layer_cache, rope_and_cache
from thinbit.kernels.elementwise.decoder import add_norm, swiglu
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import Operand
from thinbit.kernels.gemm.sm90 import decode_tilings
from thinbit.kernels.gemm.sm90.bind import gather_rows
from thinbit.kernels.sampling.sample import Sampler
from thinbit.llm import fused_layers

BF16 = {"device": "cuda", "dtype": torch.bfloat16}
ON_HOPPER = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs an H100"
)
FUSED = ["float", *NATIVE]
WEIGHT_ONLY = [scheme for scheme in NATIVE if "+" not in scheme]


@pytest.fixture(params=["small", "pipelined"])
def either_gemm(request, monkeypatch):
    """These shapes get small_gemm.cu, unless it is taken away."""
    if request.param == "pipelined":
        monkeypatch.setattr(decode_tilings, "small_config", lambda *_: None)
    registry.bind_fused.cache_clear()
    yield
    registry.bind_fused.cache_clear()


def linear(inputs, outputs, scheme, dtype):
    if scheme == "float":
        return nn.Linear(inputs, outputs, device="cuda", dtype=dtype).requires_grad_(False)
    return quantized_linear(inputs, outputs, scheme, dtype, device="cuda")[1].requires_grad_(False)


def exact(layer, x, factor=1.0):
    """float64 arithmetic on the rounded operands. Each row of x is rounded alone."""
    if type(layer) is nn.Linear:
        return x.double() @ layer.weight.double().T * factor + layer.bias
    if (scheme := layer.header.scheme).dynamic:
        x = torch.cat([encode_activations(row[None], scheme.activations).decode() for row in x])
    return x.double() @ layer.encoded().decode().double().T * factor + layer.bias


def assert_close(actual, expected, rounding):
    allowed = rounding * (6 * expected.square().mean(1, keepdim=True).sqrt() + 3 * expected.abs())
    assert ((actual.double() - expected).abs() <= allowed).all(), relative(actual, expected)


@ON_HOPPER
@pytest.mark.parametrize("one_row", [True, False])
@pytest.mark.parametrize("scheme", FUSED)
def test_fused_gemms_match_float64_on_ragged_shapes(scheme, one_row, either_gemm):
    width, inner = (1152, 384) if "+" in scheme else (1096, 200)
    count = 1 if one_row else (2, 8, 13, 17, 32)[FUSED.index(scheme) % 5]
    for dtype in (torch.bfloat16, torch.float16)[: 1 + (FUSED.index(scheme) % 2 == one_row)]:
        rounding, x = precision(scheme, dtype), torch.randn(count, inner, device="cuda", dtype=dtype)
        out, gains = linear(inner, width, scheme, dtype), torch.randn(width, device="cuda", dtype=dtype)
        qkv, gate_up = ([linear(width, n, scheme, dtype) for n in sizes] for sizes in ((200, 37, 64), (136, 136)))
        joined = linear(width, 384, scheme, dtype)
        hidden = torch.randn(count, width, device="cuda", dtype=dtype) * torch.logspace(0, 2, count).to(x)[:, None]
        expected = hidden + exact(out, x)

        normed = fused_layers.add(out, x, hidden, gains, 0.1, then=qkv)
        assert_close(hidden, expected, rounding)
        assert (normed.squares is not None) == (dtype == torch.bfloat16)
        factor = (expected.square().mean(1, keepdim=True) + 0.1).rsqrt()
        left = 1.0 if normed.squares is None else factor
        assert_close(normed.values * left, expected * factor * gains, rounding)

        guarded = torch.full((count + 1, 304), torch.nan, device="cuda", dtype=dtype)
        y = fused_layers.project(qkv, normed, guarded[:count, :301])
        assert_close(y, torch.cat([exact(layer, normed.values, left) for layer in qkv], 1), rounding)
        assert guarded[count].isnan().all() and guarded[:, 301:].isnan().all()
        for layers in (gate_up, [joined]):
            gate, up = torch.cat([exact(layer, normed.values, left) for layer in layers], 1).chunk(2, 1)
            y = fused_layers.gate(layers, normed)
            assert_close(y, silu(gate) * up, 3 * rounding)
            assert torch.equal(y, fused_layers.gate(layers, normed))


@ON_HOPPER
@pytest.mark.parametrize("family", ["float", "fp8", "mxfp6", "mxfp4", "int4", "fp8+fp8", "int4+fp8"])
def test_tilings_of_llama_8b(family):
    """At its real shapes, where the pipeline's stages are reused many times."""
    qkv, out = linear(4096, 6144, family, torch.bfloat16), linear(4096, 4096, family, torch.bfloat16)
    gate_up, down = linear(4096, 28672, family, torch.bfloat16), linear(14336, 4096, family, torch.bfloat16)
    rounding, gains = precision(family, torch.bfloat16), torch.ones(4096, **BF16)
    for rows in (1, 7, 16, 30):
        x = torch.randn(rows, 4096, **BF16)
        assert_close(fused_layers.project([qkv], Operand(x)), exact(qkv, x), rounding)
        (gate, up), inner = exact(gate_up, x).chunk(2, 1), fused_layers.gate([gate_up], Operand(x))
        assert_close(inner, silu(gate) * up, 3 * rounding)
        for layer, operand in ((out, x), (down, inner)):
            hidden = torch.zeros_like(x)
            fused_layers.add(layer, operand, hidden, gains, 0.0, then=[qkv])
            assert_close(hidden, exact(layer, operand), rounding)


@ON_HOPPER
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", WEIGHT_ONLY)
def test_one_row_and_the_embedding_give_back_the_weight_across_a_wide_range_of_scales(scheme, dtype, either_gemm):
    layer = nn.Linear(296, 200, bias=False, device="cuda", dtype=dtype).requires_grad_(False)
    reach = 2 if dtype == torch.float16 else 9
    by_row, by_column = torch.logspace(-reach, reach, 200, device="cuda"), torch.logspace(-2, 0, 296, device="cuda")
    layer.weight.copy_(torch.randn(200, 296, device="cuda") * by_row[:, None] * by_column)
    thinbit.quantize(layer, scheme)
    expected, picked = layer.encoded().decode(), torch.empty(200, 296, device="cuda", dtype=dtype)
    gather_rows(layer.header.scheme, layer.stored_parts(), torch.arange(200, device="cuda").flip(0), picked)
    results = [picked.flip(0).float()]
    for size in (1.0, 2.0 ** (-3 * reach), 2.0 ** (2 * reach)):
        rows = torch.eye(296, device="cuda", dtype=dtype)[:, None] * size
        results.append(torch.cat([fused_layers.project([layer], Operand(x)) for x in rows]).T.float() / size)
    floor = expected.abs().amax(1, keepdim=True) * 2**-20 + (2**-18 if dtype == torch.float16 else 0)
    for result in results:
        assert ((result - expected).abs() <= 2 * torch.finfo(dtype).eps * expected.abs() + floor).all()


@ON_HOPPER
def test_a_row_of_nan_stays_in_its_row(either_gemm):
    layers, x = [linear(256, 128, "int4", torch.bfloat16)], torch.randn(3, 256, **BF16)
    expected = fused_layers.gate(layers, Operand(x))
    x[1, 9] = torch.nan
    y = fused_layers.gate(layers, Operand(x))
    assert y[1].isnan().all() and torch.equal(y[::2], expected[::2])


@pytest.mark.parametrize(
    ("count", "kv_count", "size", "normed", "dtype", "fp8"),
    [
        (32, 8, 128, False, torch.bfloat16, False),
        (8, 1, 128, True, torch.float16, False),
        (9, 3, 64, False, torch.float16, False),
        (24, 2, 80, True, torch.float16, False),
        (2, 2, 16, False, torch.float16, False),
        (14, 2, 128, True, torch.float16, True),
        (2, 1, 96, False, torch.bfloat16, True),
    ],
)
@pytest.mark.parametrize("window", [None, 300])
def test_attention_matches_float64_at_any_length(count, kv_count, size, normed, dtype, fp8, window):
    heads = Heads(count=count, kv_count=kv_count, size=size, qk_norm=normed, dtype=dtype, fp8_cache=fp8)
    like, length = {"device": "cuda", "dtype": dtype}, 5003
    angles = (torch.rand(length, size // 2, device="cuda") * 6).repeat(1, 2)
    gains = [torch.randn(size, **like) + 1 for _ in range(2 * normed)]
    qkv = torch.randn(length, count + 2 * kv_count, size, **like) * 1.5
    parts = list(qkv.double().split([count, kv_count, kv_count], 1))
    for index in range(2):
        part = rms_norm(parts[index], (size,), gains[index].double(), 0.01) if normed else parts[index]
        turned = torch.cat((-part[..., size // 2 :], part[..., : size // 2]), -1)
        parts[index] = part * angles.cos()[:, None] + turned * angles.sin()[:, None]

    for positions in ([0, 1, 16], [255, 257, 777], [5002, 129, 4096]):
        attention = DecodeAttention(heads, 3, qkv.device)
        cache = torch.full((2, 3, kv_count, length, size), torch.nan, **like)
        cache = cache.to(torch.float8_e4m3fn) if fp8 else cache
        scales = torch.full((2, 3, kv_count, length, 1), torch.nan, device="cuda") if fp8 else None
        cos, sin = angles[:, : size // 2].cos(), angles[:, : size // 2].sin()
        layer = layer_cache(cache, scales, gains, torch.stack((cos, sin)), 0.01, window)
        at = torch.arange(length, device="cuda", dtype=torch.int32)
        for row, position in enumerate(positions):
            rope_and_cache(heads, layer, qkv.clone().flatten(1), torch.where(at < position, row, -1).int(), at)
        at = torch.tensor(positions, device="cuda", dtype=torch.int32)
        new = qkv[positions].flatten(1)
        y = attention(layer, new, at)
        torch.cuda.synchronize()
        assert torch.equal(y, attention(layer, new, at))

        stored = cache.double() * (scales if fp8 else 1)
        for row, position in enumerate(positions):
            seen = torch.stack(parts[1:])[:, : position + 1].transpose(1, 2)
            assert relative(stored[:, row, :, : position + 1], seen) < (0.04 if fp8 else torch.finfo(dtype).eps)
            assert relative(stored[:, row, :, position], seen[:, :, -1]) < (0.04 if fp8 else torch.finfo(dtype).eps)
            assert stored[:, row, :, position + 1 :].isnan().all()
            seen[:, :, :-1] = stored[:, row, :, :position]
            keys, values = seen[:, :, -(window or length) :]
            weights = (parts[0][position].view(kv_count, -1, size) @ keys.mT / size**0.5).softmax(-1)
            expected = (weights @ values).view(count, size)
            assert_close(y[row].view(count, size), expected, torch.finfo(torch.bfloat16 if fp8 else dtype).eps)


@pytest.mark.parametrize("columns", [8, 1096, 32768])
def test_norm_and_swiglu_match_float64(columns):
    (hidden, y), gains = torch.randn(2, 5, columns, **BF16), torch.randn(columns, **BF16)
    total = hidden.double() + y
    assert_close(add_norm(hidden, y, gains, 0.5), rms_norm(total, (columns,), gains.double(), 0.5), 2**-8)
    assert torch.equal(hidden, total.bfloat16())
    gate, up = (torch.randn(5, 2 * columns, **BF16) * 40).chunk(2, 1)
    assert_close(swiglu(gate, up), silu(gate.double()) * up, 2**-8)


def draw(logits, rounds=1, **settings):
    sampler = Sampler(*logits.shape, logits)
    sampler.logits.copy_(logits)
    sampler.start([4] * len(logits), **{"temperature": 0.0, "top_k": 0, "top_p": 1.0, "seed": 2**64 - 1} | settings)
    tokens = []
    for turn in range(rounds):
        sampler()
        torch.cuda.synchronize()
        tokens.append(sampler.tokens_at([5 + turn] * len(logits)))
        assert sampler.tokens.tolist() == [max(token, 0) for token in tokens[-1]]
    return torch.tensor(tokens).flatten()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_sampled_tokens_follow_the_distribution_of_transformers(settings, dtype):
    logits = (torch.randn(40_003) - 20).to(dtype)
    logits[torch.randperm(len(logits))[:40]] = torch.linspace(-3, 3, 40).to(dtype)
    tokens = draw(logits.cuda().expand(500, -1), 40, **settings)
    assert_follows(tokens, transformers_probabilities(logits, **settings))
    assert torch.equal(tokens[:500], draw(logits.cuda().expand(500, -1), **settings))


def test_flat_logits_are_sampled_over_the_whole_vocabulary():
    logits = torch.randn(152_064, **BF16)
    tokens = draw(logits.expand(200, -1), 100, temperature=1.0)
    assert_follows(tokens // 1024, nn.functional.pad(logits.double().softmax(0), (0, 512)).view(-1, 1024).sum(1).cpu())
    cut = logits.topk(1000).values[-1]
    assert logits[draw(logits.expand(200, -1), 50, temperature=50.0, top_k=1000)].min() == cut


def test_greedy_takes_the_first_largest_and_marks_what_is_not_finite():
    logits = torch.randn(6, 128_257, **BF16) - torch.tensor([0, 0, 0, 0, 0, 50], **BF16)[:, None]
    logits[0, [77_777, 9_000]] = logits[1, -1] = 9
    logits[2, 5], logits[3, 100_000], logits[4] = torch.inf, torch.nan, -torch.inf
    assert draw(logits).tolist() == [9_000, 128_256, -1, -1, -1, int(logits[5].cpu().argmax())]
    assert draw(logits, temperature=1.0, top_p=0.5)[2:5].tolist() == [-1] * 3
