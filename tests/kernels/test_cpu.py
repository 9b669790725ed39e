import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, SCHEMES, assert_is_product, python, quantize_with, quantized_linear
from torch import nn

from thinbit.formats.encoding import encode
from thinbit.formats.schemes import parse
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.cpu import int4, int8_columns
from thinbit.kernels.gemm.kernel import Problem

FAST = ["int8", "int8:tensor", "int8+int8", "int8+int8:tensor", "int4:g32", "int4:g64:sym", "int4:g128"]


def able(scheme, dtype, inputs=128, outputs=8):
    return [k.name for k in registry.able(Problem(parse(scheme), (outputs, inputs), dtype, torch.device("cpu")))]


def precision(kernel, dtype):
    rounding = {"cpu_int8": 2**-8, "cpu_int4": 2**-6, "decoded": torch.finfo(dtype).eps}
    rounding |= {"simd_int16": 2**-12, "simd_int8_groups": 2**-5, "simd_bfloat16": 2**-8}
    return rounding.get(kernel, 0) + 1e-5


@settings(max_examples=250)
@given(
    scheme=st.sampled_from(FAST) | st.sampled_from(list(SCHEMES)),
    dtype=st.sampled_from(DTYPES),
    inputs=st.sampled_from([1, 2, 16, 33, 40, 48, 100, 128, 272]),
    outputs=st.sampled_from([1, 2, 7, 64, 65, 130]),
    leading=st.sampled_from([(), (1,), (2,), (17,), (3, 5), (70,)]),
    form=st.sampled_from(["contiguous", "transposed", "offset", "expanded", "every other"]),
    bias=st.booleans(),
)
def test_every_kernel_matches_float64(scheme, dtype, inputs, outputs, leading, form, bias):
    torch.manual_seed(0)
    size = torch.Size((*leading, inputs))
    x = {
        "contiguous": lambda: torch.randn(size, dtype=dtype),
        "transposed": lambda: torch.randn(size[::-1], dtype=dtype).permute(*reversed(range(len(size)))),
        "offset": lambda: torch.randn(size.numel() + 1, dtype=dtype)[1:].view(size),
        "expanded": lambda: torch.randn(inputs, dtype=dtype).expand(size),
        "every other": lambda: torch.randn(*leading, inputs * 2, dtype=dtype)[..., ::2],
    }[form]()
    before = x.clone()
    for kernel in able(scheme, dtype, inputs, outputs):
        _, layer = quantized_linear(inputs, outputs, scheme, dtype, bias=bias, kernel=kernel)
        y = layer(x)
        assert_is_product(y, layer, x, precision=precision(kernel, dtype))
        torch.testing.assert_close(y, layer(before.contiguous()))
        assert torch.equal(x, before) and y.is_contiguous()


@pytest.mark.parametrize("scheme", FAST)
@pytest.mark.parametrize(
    ("weight", "value", "inputs"), [(0.01, 5, 128), (65504, 1, 1), (1e-5, 100, 128), (0, 1, 128), (1, 0, 128)]
)
def test_no_kernel_overflows_or_flushes_float16(scheme, weight, value, inputs):
    x = torch.zeros(2, 128, dtype=torch.float16)
    x[:, :inputs] = value
    for kernel in able(scheme, torch.float16):
        layer = nn.Linear(128, 8, bias=False, dtype=torch.float16).requires_grad_(False)
        layer.weight.fill_(weight)
        expected = layer(x)
        quantize_with(layer, scheme, kernel)
        torch.testing.assert_close(layer(x), expected, rtol=0.01, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_non_finite_input_is_not_hidden(scheme, poison):
    x = torch.randn(3, 128)
    x[1, 7] = poison
    for kernel in able(scheme, torch.float32):
        assert not quantized_linear(128, 8, scheme, kernel=kernel)[1](x)[1].isfinite().any(), kernel


@pytest.mark.parametrize("layout", int4.LAYOUTS, ids=lambda layout: layout.name)
@pytest.mark.parametrize("name", ["int4:g32", "int4:g128:sym"])
def test_int4_layouts_invert_exactly(layout, name):
    weight = encode(torch.randn(70, 101) * torch.logspace(-37, 37, 70)[:, None], name)
    back = layout.unpack(layout.pack(weight), weight.spec, weight.shape)
    assert all(torch.equal(back.parts[key], part) for key, part in weight.parts.items())


@pytest.mark.parametrize("name", ["int8", "int8:tensor"])
@pytest.mark.parametrize("outputs", [1, 70, 385])
def test_column_layout_inverts_exactly(name, outputs):
    weight, layout, rows = encode(torch.randn(outputs, 33), name), int8_columns.LAYOUT, torch.tensor([outputs - 1, 0])
    back = layout.unpack(layout.pack(weight), weight.spec, weight.shape)
    assert all(torch.equal(back.parts[key], part) for key, part in weight.parts.items())
    assert torch.equal(
        layout.unpack(layout.pack(weight), weight.spec, weight.shape, rows).decode(), weight.decode()[rows]
    )


@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_torchs_kernels_stay_right_on_older_instruction_sets(capability):
    code = """
import torch
from support import quantized_linear, relative
for scheme, usual in {"int8": 0.015, "int8+int8": 0.02, "int4:g32": 0.12}.items():
    plain, layer = quantized_linear(256, 70, scheme)
    x = torch.randn(40, 256)
    assert relative(layer(x), plain(x)) < usual, layer
    print(layer.header.route[0][1])
"""
    caps = {"ATEN_CPU_CAPABILITY": capability, "ONEDNN_MAX_CPU_ISA": "AVX2", "THINBIT_CPU_ISA": "none"}
    kernels = python(code, env=os.environ | caps).split()
    assert (kernels[0], kernels[2]) == ("cpu_int8", "cpu_int4")


def test_measured_winners_cover_their_neighbourhood_and_defaults_the_rest():
    problem = Problem(parse("int8"), (64, 64), torch.float32, torch.device("cpu"))
    route = registry.measured_route(registry.able(problem), {8: "decoded", 12: "reference", 1000: "cpu_int8"})
    expected = {
        1: "cpu_int8",
        8: "decoded",
        9: "decoded",
        12: "reference",
        24: "reference",
        25: "cpu_int8",
        100: "decoded",
        1000: "cpu_int8",
        5000: "decoded",
    }
    assert {rows: next(name for most, name in route if most is None or rows <= most) for rows in expected} == expected
