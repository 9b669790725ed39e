"""A mixture of experts on a GPU: two kernels for a few tokens, and grouped GEMMs for more."""

import functools
from typing import Any

from torch import Tensor

from thinbit.kernels.elementwise.decoder import activate
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.sm90.epilogues import NORM, RESIDUAL
from thinbit.kernels.gemm.sm90.grouped import few_tokens
from thinbit.kernels.gemm.sm90.grouped.run import Routing, combine, route
from thinbit.llm import fused_layers
from thinbit.llm.forward import Residual, Routed
from thinbit.llm.fused_layers import Normed
from thinbit.models.decoder import Experts, Stack
from thinbit.nn.experts import QuantStack, fuses_gate, gated

MAX_TOP_K = 32


def waits_for_gpu(experts: Experts) -> str | None:
    """Why quantized experts are not on the grouped kernels."""
    for stack in (experts.gate_up, experts.down):
        if not isinstance(stack, Tensor) and not stack.is_direct(stack.like.new_empty(1)):
            return registry.why_slow(stack.problem, stack.header.route) or "runs expert by expert"
    return None


def add_in_step(experts: Experts, x: Normed, routed: Routed, to: Residual) -> Normed:
    """For a decoding step."""
    first, second, routing = experts.gate_up, experts.down, _routing(experts)
    epilogue = RESIDUAL if fused_layers.fits_epilogue(to) else NORM
    if (
        len(routed.logits) > few_tokens.MAX_TOKENS
        or isinstance(first, Tensor)
        or isinstance(second, Tensor)
        or waits_for_gpu(experts)
        or not few_tokens.fits(first.problem, second.problem, routing, experts.activation, epilogue)
    ):
        return add_grouped(experts, fused_layers.finished(x), routed, to)
    router = _router(experts, routed)
    stack = few_tokens.Stack(first.problem, first.stored_parts(), experts.gate_up_bias)
    inner = few_tokens.gate_up(stack, routing, router, experts.activation, fused_layers.operand_of(x))
    stack = few_tokens.Stack(second.problem, second.stored_parts(), experts.down_bias)
    down = functools.partial(few_tokens.down, stack, routing, router, routed[1:], epilogue, inner)
    if epilogue is RESIDUAL:
        return fused_layers.add_in_epilogue(down, to)
    down(y := to.hidden.new_empty(to.hidden.shape))
    return fused_layers.add(y, to)


def add_grouped(experts: Experts, x: Tensor, routed: Routed, to: Residual) -> Tensor:
    ids, weights = route(_routing(experts), _router(experts, routed))
    y = combine(_each_row(experts, x, ids), weights, experts.down_bias, ids, routed[1:])
    return fused_layers.add(y, to)


def _each_row(experts: Experts, x: Tensor, ids: Tensor) -> Tensor:
    """The results of a token's experts, before down's bias."""
    first, second, activation = experts.gate_up, experts.down, experts.activation
    if (
        isinstance(first, QuantStack)
        and isinstance(second, QuantStack)
        and experts.gate_up_bias is None
        and fuses_gate(first, second, activation, x, ids)
    ):
        return gated(first, second, activation, x, ids)
    gate, up = activation.split(_grouped_gemm(first, x, ids))
    inner = activate(activation, gate, up, experts.gate_up_bias, ids)
    del gate, up
    return _grouped_gemm(second, inner, ids)


def _grouped_gemm(stack: Stack, x: Tensor, ids: Tensor) -> Tensor:
    if isinstance(stack, Tensor):
        from thinbit.kernels.gemm.triton.grouped import gemm

        return gemm(x, stack, ids)
    y: Tensor = stack(x, ids)
    return y


def _routing(experts: Experts) -> Routing:
    return Routing(experts.router.out_features, experts.top_k, bool(experts.normalized))


def _router(experts: Experts, routed: Routed) -> dict[str, Any]:
    return {"logits": routed.logits, "expert_scales": experts.expert_scales, "logit_factor": experts.logit_factor}
