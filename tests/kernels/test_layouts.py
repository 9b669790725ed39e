"""Every format, and integer widths that are added as docs/architecture.md says, against every layout and kernel."""

import itertools

import pytest
import torch
from support import relative

import thinbit
from thinbit.formats.elements import unsigned_integer
from thinbit.formats.schemes import FORMATS, Format, parse
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import Problem

WIDTHS = (2, 3, 5, 6, 7)
NEW = {f"int{bits}": Format(f"int{bits}", unsigned_integer(bits), scale="bfloat16", cover="g128") for bits in WIDTHS}
QUANTIZED = [name for name in (*FORMATS, *NEW) if name != "float"]
SHAPE = (80, 256)


@pytest.fixture(autouse=True)
def new_widths(monkeypatch):
    for name, format in NEW.items():
        monkeypatch.setitem(FORMATS, name, format)


def variants(name):
    options = ("", ":sym", ":f32") if FORMATS[name].is_unsigned else ("",)
    return [f"{name}:{cover}{option}" for cover, option in itertools.product(FORMATS[name].covers, options)]


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_layout_gives_back_every_format_that_its_kernels_claim(name):
    tried = set()
    for variant in variants(name):
        weight = thinbit.encode(torch.randn(SHAPE), variant)
        schemes = [parse(variant + activations) for activations in ("", "+int8", "+fp8")]
        claiming = [kernel for kernel in registry.KERNELS.values() if any(map(kernel.serves, schemes))]
        for layout in {kernel.layout for kernel in claiming}:
            back = layout.unpack(layout.pack(weight), weight.spec, SHAPE)
            assert all(torch.equal(back.parts[part], weight.parts[part]) for part in weight.parts), (variant, layout)
            tried.add(layout.name)
    assert "canonical" in tried


@pytest.mark.parametrize("name", QUANTIZED)
def test_every_cpu_kernel_that_claims_a_format_multiplies_it(name):
    x = torch.randn(3, SHAPE[1])
    for variant in variants(name):
        weight = thinbit.encode(torch.randn(SHAPE), variant)
        problem = Problem(parse(variant), SHAPE, x.dtype, x.device)
        for kernel in registry.able(problem):
            y = kernel.bind(problem)(x, kernel.layout.pack(weight), None)
            assert relative(y, x.double() @ weight.decode().double().T) < 0.02, (variant, kernel.name)


@pytest.mark.parametrize("option", ["", ":sym"])
@pytest.mark.parametrize("bits", WIDTHS)
def test_a_new_integer_width_has_the_error_and_the_size_of_its_bits(bits, option):
    layer = torch.nn.Linear(512, 64, bias=False)
    values = layer.weight.detach().uniform_(-1, 1).clone()
    thinbit.quantize(layer, f"int{bits}{option}")
    step = 2 / (2**bits - 2)  # of a symmetric grid. Uniform noise has an rms of step / sqrt(12).
    assert (layer(torch.eye(512)).T - values).square().mean().sqrt() < 1.05 * step / 12**0.5
    assert layer.encoded().parts["codes"].nbytes == values.numel() * bits // 8
