"""The Inductor pass, on graphs that a CPU runs operator by operator. The expected values are the eager model's."""

import math

import pytest
import torch
from compiling import Block, relative
from support import quantize_with
from torch import nn
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import pass_patterns, view_to_reshape
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from thinbit.compilation import attention, gated, ops, rewrite
from thinbit.formats.encoding import encode_activations
from thinbit.kernels.gemm.kernel import CANONICAL
from thinbit.nn.pointwise import is_pointwise


@pytest.fixture(autouse=True)
def as_on_an_h100(monkeypatch):
    def quantizer(key, dtype, device):
        spec = ops.ops.header_of(key).scheme.activations

        def quantize(x):
            parts = encode_activations(x, spec).parts
            return parts["codes"], parts["scales"].view(torch.float32)

        return quantize, ops.CODE_DTYPES[spec.element]

    def weight_bound(parts, bias, spec, dtype, bound):
        bound[0] = CANONICAL.unpack(parts, spec, parts[0].shape).decode().norm(dim=1).max()
        bound[1] = 0 if bias is None else bias.abs().max()

    monkeypatch.setattr(rewrite, "can_run", lambda *_: True)
    monkeypatch.setattr(ops, "_quantizer", quantizer)
    monkeypatch.setattr(ops.elementwise, "weight_bound", weight_bound)
    with torch.no_grad():
        yield


def rewritten(model, scheme, *inputs, tolerance=1e-5):
    """The calls of thinbit's operators after Inductor's own pattern matcher has run, by name."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear) or is_pointwise(layer):
            quantize_with(layer, scheme, "reference")
    state = dict(model.named_parameters())

    def call(state, *inputs):
        return torch.func.functional_call(model, state, inputs)

    graph = make_fx(call, select_decomp_table(), "fake", _allow_non_fake_inputs=True)(state, *inputs)
    graph.graph.eliminate_dead_code()
    view_to_reshape(graph)
    pass_patterns[0].apply(graph)
    graph.graph.lint()
    graph.recompile()
    assert relative(graph(state, *inputs), model(*inputs)) < tolerance
    calls = {}
    for node in graph.graph.nodes:
        calls.setdefault(str(node.target).split(".")[1] if "." in str(node.target) else "", []).append(node)
    return calls


def gemms(calls):
    """For each: how many layers, the activation, and whether it has a residual, a gate and codes as its result."""
    described = [(ops.layers_of(node.args[3]), node.args[4:]) for node in calls.get("fused_linear", ())]
    return [(len(layers.keys), layers.activation, *(each is not None for each in rest)) for layers, rest in described]


@pytest.mark.parametrize("scheme", ["fp8+fp8", "int8+int8", "int4:g32"])
def test_a_block_becomes_four_gemms(scheme):
    calls = rewritten(Block(), scheme, torch.randn(2, 9, 64), torch.randn(64), tolerance=1e-3)
    assert gemms(calls) == [
        (3, None, False, False, False),
        (1, None, True, False, False),
        (1, "gelu", False, False, False),
        (1, None, True, True, False),
    ]
    assert "linear" not in calls and "erf" not in calls
    # After each norm, and after the copy of attention's result, in plain operators. After the epilogue, by a kernel.
    assert (len(calls.get("amax", ())), len(calls.get("quantize_rows", ()))) == ((3, 1) if "+" in scheme else (0, 0))


def test_the_activation_between_a_pointwise_and_a_depthwise_convolution_is_an_epilogue():
    depthwise = nn.Conv2d(128, 128, 3, padding=1, groups=128)
    model = nn.Sequential(nn.Conv2d(64, 128, 1), nn.SiLU(), depthwise, nn.SiLU(), nn.Conv2d(128, 64, 1))
    calls = rewritten(model, "fp8+fp8", torch.randn(2, 5, 3, 64).permute(0, 3, 1, 2), tolerance=1e-3)
    assert gemms(calls) == [(1, "silu", False, False, False), (1, None, False, False, False)]
    assert "clone" not in calls


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.up, self.down, self.function = nn.Linear(64, 64), nn.Linear(64, 64), function

    def forward(self, x, *rest):
        return self.function(self, x, *rest)


def gelu_by_hand(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (gelu_by_hand, "gelu_tanh"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (lambda x: x * torch.sigmoid(1.702 * x), "quick_gelu"),
        (functional.silu, "silu"),
        (functional.relu, "relu"),
        (lambda x: x * torch.sigmoid(1.6 * x), None),
        (lambda x: functional.gelu(x.clamp(-10, 10)), None),
        (lambda x: functional.relu(x) ** 2, None),
        (lambda x: functional.gelu(x) + x.sum(), None),
    ],
)
def test_an_activation_is_known_by_its_values(function, name):
    model = Around(lambda m, x: m.down(function(m.up(x))))
    found = [each[1] for each in gemms(rewritten(model, "int8", torch.randn(5, 64))) if each[1]]
    assert found == ([name] if name else [])


def test_with_many_rows_an_activation_is_stored_as_codes(monkeypatch):
    monkeypatch.setattr(rewrite, "BOUNDED_ROWS", 8)
    model = Around(lambda m, x: m.down(functional.gelu(m.up(x))))
    x = torch.randn(8, 64) * torch.logspace(-2, 3, 8)[:, None]
    x[-1] = 1e3 * model.up.weight[0]  # as close to the bound as a row gets
    calls = rewritten(model, "fp8+fp8", x, tolerance=0.05)
    assert gemms(calls) == [(1, "gelu", False, False, True), (1, None, False, False, False)]
    assert "quantize_rows" not in calls and "erf" not in calls


@pytest.mark.parametrize(
    ("function", "other", "fuses"),
    [
        (lambda m, x, r: r + m.up(x), (2, 4, 64), True),
        (lambda m, x, g: x + g * m.up(x), (2, 1, 64), True),
        (lambda m, x, g: x + g * m.up(x), (2, 4, 64), False),
        (lambda m, x, g: x + g * m.up(x), (4, 1), False),
        (lambda m, x, r: r + m.up(x), (4, 64), False),
        (lambda m, x, r: torch.add(r, m.up(x), alpha=2), (2, 4, 64), False),
        (lambda m, x, r: r - m.up(x), (2, 4, 64), False),
        (lambda m, x, r: (y := m.up(x)) * (r + y), (2, 4, 64), False),
        (lambda m, x, r: m.up(x) + m.down(r), (2, 4, 64), True),
    ],
)
def test_only_a_residual_of_the_results_shape_goes_into_the_epilogue(monkeypatch, function, other, fuses):
    monkeypatch.setattr(rewrite, "GATED_ROWS", 4)
    calls = rewritten(Around(function), "int8", torch.randn(2, 4, 64), torch.randn(other))
    assert sum(each[2] for each in gemms(calls)) == fuses


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, a, b: functional.silu(a) * b, (False, True, "silu")),
        (lambda x, a, b: torch.cat([x[:, :32], b[:, 32:] * gelu_by_hand(b[:, :32])], -1), (True, True, "gelu_tanh")),
        (lambda x, a, b: torch.cat([x[:, :16], functional.gelu(a[:, 16:])], 1), (True, False, "gelu")),
        (lambda x, a, b: torch.cat([x, functional.gelu(a[:2])]), None),
        (lambda x, a, b: functional.silu(a) * b[:, :1], None),
        (lambda x, a, b: torch.tanh(a) * b, None),
    ],
)
def test_a_gated_activation_is_quantized_by_one_kernel(monkeypatch, function, expected):
    def gate(plain, gates, up, name, spec):
        y = ops.ACTIVATIONS[name].function(gates) * (1 if up is None else up)
        parts = encode_activations(y if plain is None else torch.cat([plain, y], 1), spec).parts
        return ops.Operand(parts["codes"], parts["scales"].view(torch.float32))

    monkeypatch.setattr(gated.kernels, "refusal", lambda *_: None)
    monkeypatch.setattr(gated.kernels, "gate", gate)
    model = Around(lambda m, x: m.down(function(x, m.up(x), m.gate(x))))
    model.gate = nn.Linear(64, 64)
    calls = rewritten(model, "int8+int8", torch.randn(5, 64), tolerance=1e-3)
    found = [
        (each.args[0] is not None, each.args[2] is not None, each.args[3]) for each in calls.get("quantize_gated", ())
    ]
    assert found == ([expected] if expected else [])


def test_a_float32_residual_stream_keeps_its_precision():
    model = Around(lambda m, x: x + m.up(x.bfloat16())).bfloat16()
    assert not gemms(rewritten(model, "int8", torch.randn(4, 64)))


def test_attention_reads_q_k_and_v_where_they_are(monkeypatch):
    monkeypatch.setattr(attention, "is_measurable", lambda *_: True)

    def attend(m, x):
        q, k = (y.unflatten(-1, (2, 32)).transpose(1, 2).contiguous() for y in (m.up(x) * 0.3, m.down(x)))
        return attention.measured(q, k, k)

    calls = rewritten(Around(attend), "int8", torch.randn(2, 5, 64))
    assert "clone" not in calls and "mul" not in calls
    assert calls["attention"][0].args[5] == pytest.approx(0.3 / math.sqrt(32))
