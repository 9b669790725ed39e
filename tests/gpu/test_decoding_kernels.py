from functools import partial

import pytest
import torch
from hopper_cases import NATIVE, card, on_hopper, precision
from prefill_cases import check_attention, check_delta_rule
from sampling_cases import SETTINGS, assert_follows, transformers_probabilities
from support import as_multiplied, quantized_linear, relative
from torch import nn
from torch.nn.functional import gelu, rms_norm, silu

import thinbit

pytest.importorskip("cuda.bindings")
from thinbit.kernels.attention.decoder import DecodeAttention, Heads, layer_cache, rope_and_cache
from thinbit.kernels.attention.delta_rule import HEAD_SIZES, Sizes
from thinbit.kernels.elementwise.activation import Activation
from thinbit.kernels.elementwise.decoder import activate, add_norm
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import Fusion, Problem
from thinbit.kernels.gemm.lora import Adapter
from thinbit.kernels.gemm.sm90 import decode_tilings
from thinbit.kernels.gemm.sm90.bind import gather_rows
from thinbit.kernels.gemm.sm90.epilogues import RESIDUAL
from thinbit.kernels.sampling.sample import Sampler
from thinbit.llm import fused_layers
from thinbit.llm.forward import Residual
from thinbit.models.decoder import RMSNorm
from thinbit.models.lora import Adapted

BF16 = {"device": "cuda", "dtype": torch.bfloat16}
SWIGLU, GEGLU = Activation(), Activation("geglu")
FUSED = ["float", *NATIVE]
WEIGHT_ONLY = [scheme for scheme in NATIVE if "+" not in scheme]


@pytest.fixture(params=["small", "pipelined"])
def either_gemm(request, monkeypatch):
    """These shapes get small_gemm.cu, unless it is taken away."""
    if request.param == "small" and not on_hopper():
        pytest.skip("other cards have one GEMM")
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
    x = torch.cat([as_multiplied(layer, row[None]) for row in x])
    return x.double() @ layer.encoded().decode().double().T * factor + layer.bias


def assert_close(actual, expected, rounding):
    allowed = rounding * (6 * expected.square().mean(1, keepdim=True).sqrt() + 3 * expected.abs())
    assert ((actual.double() - expected).abs() <= allowed).all(), relative(actual, expected)


@pytest.mark.parametrize("one_row", [True, False])
@pytest.mark.parametrize("scheme", FUSED)
def test_fused_gemms_match_float64_on_ragged_shapes(scheme, one_row, either_gemm):
    if "2of4+fp8" in scheme and card() < (8, 9):
        pytest.skip("needs FP8 instructions")
    width, inner = (1152, 384) if "+" in scheme else (1096, 200)
    count = 1 if one_row else (2, 8, 13, 17, 32)[FUSED.index(scheme) % 5]
    for dtype in (torch.bfloat16, torch.float16)[: 1 + (FUSED.index(scheme) % 2 == one_row)]:
        rounding, x = precision(scheme, dtype), torch.randn(count, inner, device="cuda", dtype=dtype)
        out, gains = linear(inner, width, scheme, dtype), torch.randn(width, device="cuda", dtype=dtype)
        qkv, gate_up = ([linear(width, n, scheme, dtype) for n in sizes] for sizes in ((200, 37, 64), (136, 136)))
        joined = linear(width, 384, scheme, dtype)
        hidden = torch.randn(count, width, device="cuda", dtype=dtype) * torch.logspace(0, 2, count).to(x)[:, None]
        expected = hidden + 0.7 * exact(out, x)

        result = fused_layers.add_linear(
            out, x, Residual(hidden, RMSNorm(weight=gains, epsilon=0.1, offset=1.0), factor=0.7)
        )
        normed = fused_layers.operand_of(result)
        assert_close(hidden, expected, rounding)
        assert (normed.squares is not None) == (dtype == torch.bfloat16)
        factor = (expected.square().mean(1, keepdim=True) + 0.1).rsqrt()
        left = 1.0 if normed.squares is None else factor
        assert_close(normed.values * left, expected * factor * (1.0 + gains.double()), rounding)
        assert_close(fused_layers.finished(result), expected * factor * (1.0 + gains.double()), rounding)

        guarded = torch.full((count + 1, 304), torch.nan, device="cuda", dtype=dtype)
        y = fused_layers.project(qkv, result, guarded[:count, :301])
        assert_close(y, torch.cat([exact(layer, normed.values, left) for layer in qkv], 1), rounding)
        assert guarded[count].isnan().all() and guarded[:, 301:].isnan().all()
        for layers in (gate_up, [joined]):
            gate, up = torch.cat([exact(layer, normed.values, left) for layer in layers], 1).chunk(2, 1)
            y = fused_layers.gate_up(layers, SWIGLU, result)
            assert_close(y, silu(gate) * up, 3 * rounding)
            assert torch.equal(y, fused_layers.gate_up(layers, SWIGLU, result))
        assert_close(fused_layers.gate_up([joined], GEGLU, result), gelu(gate, approximate="tanh") * up, 3 * rounding)


@pytest.mark.parametrize(
    ("scheme", "width", "dtype", "normed"),
    [
        ("int4", 3840, torch.bfloat16, True),
        ("fp8", 1096, torch.float16, True),
        ("nvfp4", 5376, torch.bfloat16, False),
        ("fp8+fp8", 1152, torch.bfloat16, True),
    ],
    ids=str,
)
def test_a_post_norm_is_added_once_by_whichever_gemm_reads_it(scheme, width, dtype, normed):
    out, rounding = linear(256, width, "float", dtype), precision(scheme, dtype)
    qkv, gate_up = ([linear(width, n, scheme, dtype) for n in sizes] for sizes in ((1000, 37, 64), (1096, 1096)))
    before, gains, post_gains = torch.randn(3, 1, width, device="cuda", dtype=dtype)
    x, scale = 30 * torch.randn(1, 256, device="cuda", dtype=dtype), before.new_full((1,), 0.75)
    total = 0.75 * (before + 0.7 * rms_norm(exact(out, x), (width,), 1 + post_gains[0].double(), 0.2))
    expected = rms_norm(total, (width,), gains[0].double(), 0.1) if normed else total
    gate, up = (exact(layer, expected.to(dtype)) for layer in gate_up)
    norms = RMSNorm(weight=gains[0], epsilon=0.1), RMSNorm(weight=post_gains[0], epsilon=0.2, offset=1.0)
    for read, result, allowed in (
        (partial(fused_layers.project, qkv), torch.cat([exact(layer, expected.to(dtype)) for layer in qkv], 1), 2),
        (partial(fused_layers.gate_up, gate_up, SWIGLU), silu(gate) * up, 6),
    ):
        hidden = before.clone()
        pending = fused_layers.add_linear(out, x, Residual(hidden, norms[0] if normed else None, norms[1], 0.7, scale))
        y = read(pending)
        assert ("finished" in vars(pending)) == ("+" in scheme or not on_hopper())
        assert torch.equal(y, read(pending))
        assert_close(y, result, allowed * (0.02 if "+" in scheme else rounding))
        assert_close(hidden, total, torch.finfo(dtype).eps)


@pytest.mark.parametrize("family", ["float", "fp8", "mxfp6", "mxfp4", "int4", "fp8+fp8", "int4+fp8"])
def test_tilings_of_llama_8b(family):
    """At its real shapes, where the pipeline's stages are reused many times."""
    qkv, out = linear(4096, 6144, family, torch.bfloat16), linear(4096, 4096, family, torch.bfloat16)
    gate_up, down = linear(4096, 28672, family, torch.bfloat16), linear(14336, 4096, family, torch.bfloat16)
    rounding, gains = precision(family, torch.bfloat16), torch.ones(4096, **BF16)
    for rows in (1, 7, 16, 30):
        x = torch.randn(rows, 4096, **BF16)
        assert_close(fused_layers.project([qkv], x), exact(qkv, x), rounding)
        (gate, up), inner = exact(gate_up, x).chunk(2, 1), fused_layers.gate_up([gate_up], SWIGLU, x)
        assert_close(inner, silu(gate) * up, 3 * rounding)
        for layer, operand in ((out, x), (down, inner)):
            hidden = torch.zeros_like(x)
            fused_layers.add_linear(layer, operand, Residual(hidden, RMSNorm(weight=gains, epsilon=0.0)))
            assert_close(hidden, exact(layer, operand), rounding)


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
        results.append(torch.cat([fused_layers.project([layer], x) for x in rows]).T.float() / size)
    floor = expected.abs().amax(1, keepdim=True) * 2**-20 + (2**-18 if dtype == torch.float16 else 0)
    for result in results:
        assert ((result - expected).abs() <= 2 * torch.finfo(dtype).eps * expected.abs() + floor).all()


def test_a_row_of_nan_stays_in_its_row(either_gemm):
    layers, x = [linear(256, 128, "int4", torch.bfloat16)], torch.randn(3, 256, **BF16)
    expected = fused_layers.gate_up(layers, SWIGLU, x)
    x[1, 9] = torch.nan
    y = fused_layers.gate_up(layers, SWIGLU, x)
    assert y[1].isnan().all() and torch.equal(y[::2], expected[::2])


GEMMA = {"qk_norm": True, "norm_offset": 1.0}


@pytest.mark.parametrize(
    ("count", "kv_count", "size", "dtype", "features"),
    [
        (32, 8, 128, torch.bfloat16, {}),
        (8, 1, 128, torch.float16, {"qk_norm": True, "rotary_size": 96}),
        (9, 3, 64, torch.float16, {"sinks": True}),
        (24, 2, 80, torch.float16, {"qk_norm": True, "norms_span_heads": True}),
        (2, 2, 16, torch.float16, {"rotary_size": 0, "query_growth": (0.2, 200)}),
        (14, 2, 128, torch.float16, {"qk_norm": True, "fp8_cache": True}),
        (2, 1, 96, torch.bfloat16, {"fp8_cache": True}),
        (16, 2, 256, torch.bfloat16, GEMMA | {"gated": True, "rotary_size": 64}),
        (4, 2, 256, torch.float16, {"soft_cap": 3.0, "fp8_cache": True}),
        (10, 2, 512, torch.float16, GEMMA | {"normed_values": True}),
    ],
)
@pytest.mark.parametrize("window", [None, 300])
def test_attention_matches_float64_at_any_length(count, kv_count, size, dtype, features, window):
    features = {"rotary_size": size} | features
    heads = Heads(count=count, kv_count=kv_count, size=size, scale=0.9 * size**-0.5, dtype=dtype, **features)
    like, length, fp8, rotary = {"device": "cuda", "dtype": dtype}, 5003, heads.fp8_cache, heads.rotary_size
    at, ring = torch.arange(length, device="cuda", dtype=torch.int32), window or length
    angles = (torch.rand(length, rotary // 2, device="cuda") * 6).repeat(1, 2)
    widths = [size * (n if heads.norms_span_heads else 1) for n in (count, kv_count)]
    gains = [torch.randn(width, **like) + 1 - heads.norm_offset for width in widths] if heads.qk_norm else []
    sinks = torch.randn(count, **like) + 5 if heads.sinks else None
    projected = torch.randn(length, count * (1 + heads.gated) + 2 * kv_count, size, **like) * 1.5

    def split(projected):
        queries, keys, values = projected.split([count * (1 + heads.gated), kv_count, kv_count], 1)
        return [queries[:, :: 1 + heads.gated], keys, values]

    parts = split(projected.double())
    for index, part in enumerate(parts[:2]):
        if gains:
            weight = gains[index].double() + heads.norm_offset
            part = rms_norm(part.reshape(length, -1, len(weight)), weight.shape, weight, 0.01).view(part.shape)
        turned = torch.cat((-part[..., rotary // 2 : rotary], part[..., : rotary // 2]), -1)
        rotated = part[..., :rotary] * angles.cos()[:, None] + turned * angles.sin()[:, None]
        parts[index] = torch.cat((rotated, part[..., rotary:]), -1)
    parts[0] = parts[0] * (1 + heads.query_growth[0] * (at // heads.query_growth[1]).log1p())[:, None, None]
    parts[2] = rms_norm(parts[2], (size,), None, 0.01) if heads.normed_values else parts[2]

    for positions in ([0, 1, 16], [255, 299, 300], [5002, 129, 4096]):
        attention = DecodeAttention(heads, 3, projected.device)
        cache = torch.full((2, 3, kv_count, ring, size), torch.nan, **like)
        cache = cache.to(torch.float8_e4m3fn) if fp8 else cache
        scales = torch.full((2, 3, kv_count, ring, 1), torch.nan, device="cuda") if fp8 else None
        layer = layer_cache(
            cache, scales, gains, [angles[:, : rotary // 2].cos(), angles[:, : rotary // 2].sin()], 0.01
        )
        for row, position in enumerate(positions):
            rotated = rope_and_cache(heads, layer, split(projected), torch.where(at < position, row, -1).int(), at)
        assert relative(rotated.double(), torch.cat(parts, 1)) < torch.finfo(dtype).eps
        new = (split(projected[positions]), at[positions], sinks)
        y = attention(layer, *new)
        torch.cuda.synchronize()
        assert torch.equal(y, attention(layer, *new))

        stored = cache.double() * (scales if fp8 else 1)
        for row, position in enumerate(positions):
            visible = at[: position + 1][-ring:]
            seen, found = torch.stack(parts[1:])[:, visible].transpose(1, 2), stored[:, row][:, :, visible % ring]
            assert relative(found, seen) < (0.04 if fp8 else torch.finfo(dtype).eps)
            assert relative(found[:, :, -1], seen[:, :, -1]) < (0.04 if fp8 else torch.finfo(dtype).eps)
            assert stored[:, row, :, position + 1 :].isnan().all()
            seen[:, :, :-1] = found[:, :, :-1]
            scores = (parts[0][position].view(kv_count, -1, size) @ seen[0].mT * heads.scale).flatten(0, 1)
            weights = ((scores / heads.soft_cap).tanh() * heads.soft_cap if heads.soft_cap else scores).exp()
            weights /= weights.sum(1, keepdim=True) + (sinks.double().exp()[:, None] if heads.sinks else 0)
            expected = (weights.view(kv_count, -1, len(visible)) @ seen[1]).view(count, size)
            expected *= projected[position, 1 : 2 * count : 2].double().sigmoid() if heads.gated else 1
            assert_close(y[row].view(count, size), expected, torch.finfo(torch.bfloat16 if fp8 else dtype).eps)


@pytest.mark.parametrize(
    ("size", "features"),
    [
        (64, {"sinks": True, "window": 128}),
        (256, {"soft_cap": 2.0}),
        (512, {"window": 77}),
        (256, {"window": 77}),
        (16, {}),
        (32, {}),
        (80, {}),
        (128, {}),
    ],
)
def test_prefill_attention_matches_float64(size, features):
    check_attention(size, [3, 700, 0, 129], 0, "cuda", **features)
    check_attention(size, [300], 77, "cuda", **features)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((16, 32, 128, 128, 4), torch.bfloat16),
        *(((1, 3, key, value, 2), torch.float16) for key in HEAD_SIZES for value in HEAD_SIZES),
    ],
    ids=str,
)
def test_the_delta_rule_matches_its_definition_in_chunks_and_in_steps(sizes, dtype):
    check_delta_rule(Sizes(*sizes), "cuda", dtype, steps=6)


@pytest.mark.parametrize("columns", [8, 1096, 32768])
def test_norms_and_activations_match_float64(columns):
    (hidden, y), (gains, post_gains) = torch.randn(2, 5, columns, **BF16), torch.randn(2, columns, **BF16)
    total, norm = hidden.double() + y, RMSNorm(weight=gains, epsilon=0.5)
    assert_close(add_norm(hidden, y, norm), rms_norm(total, (columns,), gains.double(), 0.5), 2**-8)
    assert torch.equal(hidden, total.bfloat16())
    total = (hidden + 0.3 * rms_norm(y.double(), (columns,), post_gains.double() + 1, 0.1)) * 0.75
    post_norm = RMSNorm(weight=post_gains, epsilon=0.1, offset=1.0)
    assert add_norm(hidden, y, None, post_norm, 0.3, torch.full((1,), 0.75, **BF16)) is hidden
    assert_close(hidden, total, 2**-8)
    gate, up = (torch.randn(5, 2 * columns, **BF16) * 40).chunk(2, 1)
    assert_close(activate(SWIGLU, gate, up), silu(gate.double()) * up, 2**-8)
    assert_close(activate(GEGLU, gate, y), gelu(gate.double(), approximate="tanh") * y, 2**-8)


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (5, torch.bfloat16), (40, torch.float32)], ids=str)
def test_adapters_add_to_their_own_columns(rows, dtype):
    bases, x = [linear(1096, n, "int8", torch.bfloat16) for n in (200, 37, 64)], torch.randn(rows, 1096, **BF16)
    layers, expected = [], []
    for base, ranks in zip(bases, ([3, 16], [], [70]), strict=True):
        pairs = [
            [torch.randn(size, device="cuda", dtype=dtype) / 9 for size in ((r, 1096), (base.out_features, r))]
            for r in ranks
        ]
        layers.append(Adapted(base, tuple(Adapter(a, b, 0.5) for a, b in pairs)) if pairs else base)
        expected.append(exact(base, x) + sum(0.5 * x.double() @ a.double().T @ b.double().T for a, b in pairs))
    assert_close(fused_layers.project(layers, x), torch.cat(expected, 1), 2**-7)


@pytest.mark.parametrize(
    ("scheme", "dtype", "rows", "width", "inner"),
    [
        ("int4:g128", torch.bfloat16, 5, 4096, 14336),
        ("int4:g128", torch.bfloat16, 9, 4096, 14336),
        ("int4:row", torch.float16, 16, 4096, 4096),
        ("int4:g64:sym", torch.bfloat16, 9, 4096, 4096),
        ("int4:g32", torch.float16, 16, 4096, 14336),
        ("int4:g32:sym:f32", torch.bfloat16, 8, 2184, 9000),
        ("int4:row", torch.float16, 2, 6152, 1096),
    ],
    ids=str,
)
def test_a_few_rows_of_int4_match_float64(scheme, dtype, rows, width, inner):
    """The rows are long enough for each of gemv_rows.cu's buffers of x to be used several times."""
    down, like = linear(inner, width, scheme, dtype), {"device": "cuda", "dtype": dtype}
    problem = Problem(down.header.scheme, (width, inner), dtype, down.bias.device)
    assert not on_hopper() or decode_tilings.decode_config(problem, Fusion(RESIDUAL, rows)).file == "gemv_rows"
    x, hidden, rounding = torch.randn(rows, inner, **like), torch.randn(rows, width, **like), precision(scheme, dtype)
    expected = hidden + exact(down, x)
    normed = fused_layers.add_linear(down, x, Residual(hidden, RMSNorm(weight=torch.randn(width, **like), epsilon=0.1)))
    assert_close(hidden, expected, rounding)

    operand = fused_layers.operand_of(normed)
    factor = 1.0 if operand.squares is None else (expected.square().mean(1, keepdim=True) + 0.1).rsqrt()
    layers = [linear(width, 3072, scheme, dtype) for _ in range(2)]
    gate, up = (exact(layer, operand.values, factor) for layer in layers)
    assert_close(fused_layers.project(layers, normed), torch.cat([gate, up], 1), rounding)
    y = fused_layers.gate_up(layers, SWIGLU, normed)
    assert_close(y, silu(gate) * up, 3 * rounding)
    assert torch.equal(y, fused_layers.gate_up(layers, SWIGLU, normed))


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
