"""What can be checked of the decoding kernels without a GPU."""

import pytest
import torch
from hopper_cases import assert_compiles, problem_of

pytest.importorskip("cuda.bindings")
from thinbit.kernels.attention import decoder, delta_rule, paged
from thinbit.kernels.attention.decoder import Heads
from thinbit.kernels.elementwise import upload
from thinbit.kernels.elementwise.activation import Activation
from thinbit.kernels.elementwise.decoder import activation_source, add_norm_source
from thinbit.kernels.gemm import lora
from thinbit.kernels.gemm.sm90.epilogues import NORM, RESIDUAL
from thinbit.kernels.gemm.sm90.grouped import few_tokens
from thinbit.kernels.gemm.sm90.grouped.run import Routing, route_source
from thinbit.kernels.sampling import rows, sample

BF16, FP16 = torch.bfloat16, torch.float16
CLAMPED = Activation("clamped_swiglu", 1.702, 7.0, interleaved=True)


@pytest.mark.parametrize(
    ("architecture", "count", "size", "dtype", "features"),
    [
        ("sm_90a", 8, 128, BF16, {}),
        ("sm_90a", 14, 128, FP16, {"fp8_cache": True, "qk_norm": True}),
        ("sm_90a", 16, 64, FP16, {"sinks": True, "query_growth": (0.1, 16384)}),
        ("sm_90a", 16, 256, BF16, {"qk_norm": True, "norm_offset": 1.0, "gated": True, "rotary_size": 64}),
        ("sm_90a", 16, 512, BF16, {"qk_norm": True, "normed_values": True}),
        ("sm_90a", 2, 128, BF16, {"qk_norm": True, "norms_span_heads": True}),
        ("sm_89", 32, 128, BF16, {"fp8_cache": True}),
        ("sm_89", 4, 256, BF16, {"soft_cap": 50.0}),
        ("sm_89", 4, 512, FP16, {"fp8_cache": True}),
        ("sm_80", 2, 80, FP16, {"rotary_size": 0}),
    ],
)
def test_attention_compiles_and_fits_every_gpu_that_it_claims(architecture, count, size, dtype, features):
    heads = Heads(count=count, kv_count=2, size=size, scale=0.1, dtype=dtype, **{"rotary_size": size} | features)
    attention = decoder.decode_source(heads, 64 if architecture == "sm_89" else 128)
    assert attention.shared_bytes <= (99 if architecture == "sm_89" else 163) << 10
    assert_compiles(attention, architecture)
    assert_compiles(decoder.prefill_source(heads), architecture)


@pytest.mark.parametrize(
    ("architecture", "size", "tiling", "several", "features"),
    [("sm_90a", 128, (64, 4), False, {}), ("sm_89", 512, (32, 8), True, {"qk_norm": True, "gated": True})],
)
def test_paged_attention_compiles_and_fits(architecture, size, tiling, several, features):
    heads = Heads(count=8, kv_count=2, size=size, rotary_size=size, scale=0.1, dtype=BF16, **features)
    source = paged.source(heads, *tiling, several=several)
    assert source.shared_bytes <= 99 << 10
    assert_compiles(source, architecture)


@pytest.mark.parametrize(
    ("architecture", "dtype", "activation", "sizes"),
    [("sm_90a", BF16, CLAMPED, (16, 32, 128, 128, 4)), ("sm_80", FP16, Activation("geglu"), (2, 6, 16, 32, 2))],
)
def test_the_other_portable_kernels_compile(architecture, dtype, activation, sizes):
    for source in (
        activation_source(activation, dtype),
        add_norm_source(sizes[2] * 128, dtype, post_norm=True),
        add_norm_source(sizes[2] * 256, dtype),
        delta_rule.step_source(delta_rule.Sizes(*sizes), dtype),
        delta_rule.step_source(delta_rule.Sizes(*sizes), dtype, paged=True, several=True),
        upload.SOURCE,
        route_source(Routing(sizes[2], 8, normalized=dtype == BF16), dtype),
        sample.source(dtype),
        rows.change_source(dtype),
        *lora.sources(3, 14336, dtype, wide=dtype == BF16),
    ):
        assert_compiles(source, architecture)


@pytest.mark.parametrize(
    ("scheme", "dtype", "hidden", "inner", "routing", "activation", "epilogue"),
    [
        ("fp8", BF16, 2048, 768, Routing(128, 8, True), Activation(), RESIDUAL),
        ("int4:g32", FP16, 2816, 704, Routing(256, 10, False), Activation("geglu"), NORM),
        ("mxfp4", BF16, 2880, 2880, Routing(32, 4, True), CLAMPED, RESIDUAL),
        ("int8:g32", BF16, 4096, 14336, Routing(8, 2, True), Activation(), RESIDUAL),
    ],
)
def test_the_experts_of_a_few_tokens_compile(scheme, dtype, hidden, inner, routing, activation, epilogue, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    gate_up, down = problem_of(scheme, (2 * inner, hidden), dtype), problem_of(scheme, (hidden, inner), dtype)
    assert few_tokens.fits(gate_up, down, routing, activation, epilogue)
    assert_compiles(few_tokens.gate_up_source(gate_up, routing, activation))
    assert_compiles(few_tokens.down_source(down, routing, epilogue))
