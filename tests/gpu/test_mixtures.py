"""A mixture of experts, from the router's logits to the residual, against float64."""

import pytest
import torch
from support import relative
from torch import nn
from torch.nn.functional import gelu, rms_norm, silu

from thinbit.formats.encoding import encode_weight
from thinbit.formats.schemes import parse
from thinbit.formats.stacked import Stacked
from thinbit.kernels.elementwise.activation import Activation
from thinbit.llm import fused_experts, fused_layers
from thinbit.llm.forward import Residual, Routed
from thinbit.models.decoder import Experts, RMSNorm
from thinbit.nn.experts import QuantStack
from thinbit.nn.layers import Stored

CLAMPED = Activation("clamped_swiglu", 1.702, 1.5, interleaved=True)


def stack_of(weights, scheme):
    """The stack, and its values."""
    if scheme == "float":
        return weights, weights.double()
    stack, scheme = QuantStack(), parse(scheme)
    encoded = encode_weight(weights, scheme.weights)
    stack.hold(Stored.of(encoded, scheme, weights.dtype), weights.dtype, owner=True)
    return stack, encoded.decode().double()


def activated(activation, gate_up):
    if activation is CLAMPED:
        gate, up = gate_up[..., ::2].clamp(max=1.5), gate_up[..., 1::2].clamp(-1.5, 1.5)
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    gate, up = gate_up.chunk(2, -1)
    return (silu(gate) if activation.name == "swiglu" else gelu(gate, approximate="tanh")) * up


@pytest.mark.parametrize(
    ("scheme", "dtype", "count", "top_k", "hidden", "inner", "activation", "extras"),
    [
        ("fp8", torch.bfloat16, 128, 8, 2048, 768, Activation(), False),
        ("int4:g128", torch.bfloat16, 40, 10, 1104, 208, Activation(), True),
        ("int4:g32:f32", torch.float16, 7, 1, 400, 1552, Activation("geglu"), True),
        ("mxfp4", torch.bfloat16, 32, 4, 2880, 2880, CLAMPED, True),
        ("nvfp4", torch.float16, 300, 3, 144, 48, CLAMPED, False),
        ("int8", torch.bfloat16, 6, 2, 128, 80, Activation(), False),
        ("mxfp6", torch.bfloat16, 8, 2, 656, 80, Activation(), True),
        ("int8:g32", torch.bfloat16, 33, 32, 272, 272, Activation("geglu"), False),
        ("fp8:block", torch.bfloat16, 6, 2, 384, 256, Activation(), False),
        ("float", torch.bfloat16, 9, 2, 200, 72, CLAMPED, True),
    ],
    ids=str,
)
def test_both_paths_match_float64(scheme, dtype, count, top_k, hidden, inner, activation, extras):
    """`extras` are biases, scales, a shared expert, and a softmax over all experts."""

    def random(*shape):
        return torch.randn(shape, device="cuda", dtype=dtype)

    gate_up, first = stack_of(random(count, hidden, 2 * inner).mT / hidden**0.5, scheme)
    down, second = stack_of(random(count, hidden, inner) / inner**0.5, scheme)
    fields = {
        "gate_up_bias": random(count, 2 * inner),
        "down_bias": random(count, hidden),
        "expert_scales": random(count),
    }
    fields = fields | {"normalized": False, "logit_factor": 2.0} if extras else {}
    router = nn.Linear(hidden, count, device="meta")
    experts = Experts(router=router, top_k=top_k, gate_up=gate_up, down=down, activation=activation, **fields)
    norm = RMSNorm(weight=random(hidden), epsilon=0.1)
    for tokens, post_norm in ((1, None), (3, None), (2, norm), (9, None), (70, None)):
        x, residual = random(tokens, hidden), random(tokens, hidden) / 9
        logits = random(tokens, count) + torch.linspace(-1, 1, count).to(x)
        routed = Routed(logits, random(tokens, hidden) / 3, random(tokens, 1)) if extras else Routed(logits)
        chosen = logits.sort(descending=True, stable=True).indices[:, :top_k]
        weights = logits.double().gather(1, chosen).softmax(1)
        if extras:
            weights = (2 * logits.double()).softmax(1).gather(1, chosen) * experts.expert_scales[chosen]
        y = routed.shared * routed.shared_logit.double().sigmoid() if extras else torch.zeros_like(x).double()
        for token, ids in enumerate(chosen):
            projected = first[ids] @ x[token].double() + (experts.gate_up_bias[ids] if extras else 0)
            outputs = (second[ids] @ activated(activation, projected)[..., None])[..., 0]
            y[token] += weights[token] @ (outputs + (experts.down_bias[ids] if extras else 0))
        total = residual + 0.5 * (rms_norm(y, (hidden,), norm.weight.double(), 0.1) if post_norm else y)

        result = fused_experts.add_in_step(experts, x, routed, Residual(residual, norm, post_norm, 0.5))
        normed = fused_layers.operand_of(result)
        factor = 1 if normed.squares is None else (normed.squares.sum(1, keepdim=True) / hidden + 0.1).rsqrt()
        for found, expected in (
            (residual, total),
            (normed.values * factor, rms_norm(total, (hidden,), norm.weight.double(), 0.1)),
        ):
            allowed = 4 * torch.finfo(dtype).eps * (expected.abs() + expected.abs().amax(1, keepdim=True) / 2)
            assert ((found - expected).abs() <= allowed).all(), (tokens, relative(found.double(), expected))


@pytest.mark.parametrize("scheme", ["int4:g64", "fp8", "mxfp4", "fp8:block", "int8:2of4+int8"])
def test_experts_quantized_together_get_the_codes_of_each_alone(scheme):
    weights, spec = torch.randn(5, 384, 256, device="cuda", dtype=torch.bfloat16).mT, parse(scheme).weights
    alone = Stacked.of(5, (encode_weight(matrix, spec, search=True) for matrix in weights))
    stack = QuantStack()
    stack.hold(
        Stored.of(encode_weight(weights, spec, search=True), parse(scheme), weights.dtype), weights.dtype, owner=True
    )
    assert all(torch.equal(part, alone.parts[name]) for name, part in stack.encoded().parts.items())
