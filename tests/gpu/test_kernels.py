import pytest
import torch
from hopper_cases import precision, skip_without_fp8
from support import DTYPES, SCHEMES, assert_is_product, quantize_with, quantized_linear, relative
from torch import nn

import thinbit
from thinbit.formats.encoding import encode_activations
from thinbit.formats.schemes import parse

CASES = [
    *(
        (kernel, scheme)
        for kernel in ("triton_gemv", "triton_few_rows")
        for scheme in ("int8", "fp8", "fp8_e5m2:tensor")
    ),
    *(
        ("triton_dynamic", scheme)
        for scheme in ("int8+int8", "int8:tensor+int8:tensor", "fp8+fp8", "fp8+fp8:fast", "fp8:tensor+fp8_e5m2:acc32")
    ),
    *(("scaled_mm", scheme) for scheme in ("fp8+fp8", "fp8+fp8:fast", "fp8:tensor+fp8:tensor")),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("kernel", "scheme"), CASES)
def test_kernel_matches_float64_on_ragged_shapes(kernel, scheme, dtype):
    if kernel == "scaled_mm" and dtype != torch.bfloat16:
        pytest.skip("bfloat16 only")
    skip_without_fp8(scheme)
    shapes = [(2064, 272, True), (1024, 128, False)] + ([] if kernel == "scaled_mm" else [(100, 37, True)])
    for inputs, outputs, bias in shapes:
        _, layer = quantized_linear(inputs, outputs, scheme, dtype, bias=bias, kernel=kernel, device="cuda")
        for rows in (1, 3, 16, 17, 200, 1100):
            x = torch.randn(rows, inputs, device="cuda", dtype=dtype)
            torch.full((rows, outputs), torch.nan, device="cuda", dtype=dtype)  # poisons the block that y will get
            y = layer(x)
            assert_is_product(y, layer, x, precision=precision(scheme, dtype))
            assert torch.equal(y, layer(x))


@pytest.mark.parametrize(("kernel", "scheme"), CASES[::2])
def test_unaligned_input_graph_replay_and_non_finite_rows(kernel, scheme):
    skip_without_fp8(scheme)
    _, layer = quantized_linear(256, 64, scheme, torch.bfloat16, kernel=kernel, device="cuda")
    x = torch.randn(4, 256, device="cuda", dtype=torch.bfloat16)
    expected = layer(x)
    shifted = torch.empty(x.numel() + 1, device="cuda", dtype=x.dtype)[1:].view_as(x).copy_(x)
    assert_is_product(layer(shifted), layer, x, precision=precision(scheme, x.dtype))

    graph, static = torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        y = layer(static)
    static.copy_(x)
    graph.replay()
    assert torch.equal(y, expected)

    x[1, 5] = torch.nan
    assert layer(x)[1].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["int8", "fp8", "fp8_e5m2", "int8:tensor", "fp8:tensor"])
def test_activations_have_the_same_bits_as_on_the_cpu(name, dtype):
    from thinbit.kernels.gemm.triton.activations import quantizer

    skip_without_fp8(name)
    x = (torch.randn(67, 5000) * torch.logspace(-4, 3, 67)[:, None]).to(dtype)
    x[3] = 0
    spec = parse(name).weights
    codes, scales = quantizer(spec, 5000)(x.cuda())
    expected = encode_activations(x, spec).parts
    assert torch.equal(codes.cpu(), expected["codes"])
    assert torch.equal(scales.cpu().view(torch.int32), expected["scales"].expand(67, 1))


@pytest.mark.parametrize("name", sorted({scheme.split("+")[0] for scheme in SCHEMES}))
def test_encode_has_the_same_bits_as_on_the_cpu(name):
    x = torch.randn(200, 300) * torch.logspace(-38, 30, 200)[:, None]
    here, there = thinbit.encode(x, name), thinbit.encode(x.cuda(), name)
    for part in here.parts:
        assert torch.equal(here.parts[part], there.parts[part].cpu()), part
    assert torch.equal(here.decode(), there.decode().cpu())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_scheme_runs_at_its_usual_error(dtype):
    for scheme, usual in SCHEMES.items():
        plain, layer = quantized_linear(256, 64, scheme, dtype, device="cuda")
        x = torch.randn(9, 256, device="cuda", dtype=dtype)
        assert relative(layer(x), plain(x)) < usual, scheme
        assert layer(x[:0]).shape == (0, 64)
        assert torch.equal(layer(torch.zeros_like(x)), plain.bias.expand(9, -1)), scheme


@pytest.mark.parametrize(
    ("kernel", "scheme"),
    [case for case in CASES if case[0] != "scaled_mm"][::2]
    + [(None, scheme) for scheme in ("int8", "fp8", "int4", "nvfp4", "int8+int8", "fp8+fp8", "int4+fp8")],
)
@pytest.mark.parametrize(("weight", "value", "inputs"), [(0.01, 5, 128), (65504, 1, 1), (1e-5, 100, 128)])
def test_float16_neither_overflows_nor_flushes(kernel, scheme, weight, value, inputs):
    skip_without_fp8(scheme if kernel else "")
    layer = nn.Linear(128, 8, bias=False, dtype=torch.float16, device="cuda").requires_grad_(False)
    layer.weight.fill_(weight)
    x = torch.zeros(2, 128, device="cuda", dtype=torch.float16)
    x[:, :inputs] = value
    expected = layer(x)
    quantize_with(layer, scheme, kernel)
    torch.testing.assert_close(layer(x), expected, rtol=0.01, atol=0)


@pytest.mark.parametrize(("kernel", "scheme"), [("triton_few_rows", "int8"), (None, "int8"), (None, "int8+int8")])
def test_weight_with_more_than_2_to_the_31_elements(kernel, scheme):
    layer = nn.Linear(16384, 140_000, bias=False, dtype=torch.bfloat16, device="cuda").requires_grad_(False)
    x = torch.randn(20, 16384, device="cuda", dtype=torch.bfloat16)
    expected = layer(x)[:, -500:]
    quantize_with(layer, scheme, kernel)
    for rows in (x[:1], x, x.repeat(5, 1)):
        assert relative(layer(rows)[:20, -500:], expected[: len(rows)]) < 0.02
