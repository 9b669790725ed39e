"""The gradients of a linear layer, and of a Llama block before, in and after attention. Inputs are matrices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from thinbit.kernels.training.operands import Heads
from thinbit.train import ops
from thinbit.train.recipes import Recipe


class Call(NamedTuple):
    """How one call of a module computes."""

    recipe: Recipe
    dtype: torch.dtype
    """Of the products' results."""
    learning: bool
    """Whether a backward pass can follow."""
    training: bool

    @property
    def reuse(self) -> bool:
        """Whether the rounded weights may be kept. For evaluation, users swap in other weights through `.data`."""
        return self.learning and self.training

    def forward(
        self, source: str, inputs: list[Tensor], weights: list[Tensor], bias: Tensor | None, trained: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The product, and what `backward` needs: the input's operand for the weights' gradient, then its `Kept`."""
        format, keep = self.recipe.values, source == "swiglu" and self.recipe.is_fp8 and self.learning
        x = ops.cast(inputs, source, format, True, trained and self.learning, keep, False, weights[0], "input")
        return ops.project(x[:2], inputs[0].shape[0], weights, False, self.dtype, bias, format, self.reuse), x[2:]

    def backward(
        self, source: str, inputs: list[Tensor], weights: list[Tensor], x: Sequence[Tensor], wanted: Sequence[bool]
    ) -> tuple[Any, ...]:
        """The gradients of the input and of each weight, where `wanted`."""
        recipe, trained = self.recipe, any(wanted[1:])
        grad = ops.cast(
            inputs, source, recipe.gradients, wanted[0], trained, False, recipe.stochastic, weights[0], "gradient"
        )
        grad_x, rows, heights = None, inputs[0].shape[0], [weight.shape[0] for weight in weights]
        if wanted[0]:
            grad_x = ops.project(grad[:2], rows, weights, True, self.dtype, None, recipe.values, self.reuse)
        if not trained:
            return grad_x, *[None for _ in weights]
        stacked = ops.weight_gradient(grad[2:4], list(x), [sum(heights), weights[0].shape[1]], weights[0].dtype)
        return grad_x, *stacked.split(heights)


def _bias_gradient(grad: Tensor, wanted: bool) -> Tensor | None:
    return grad.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32)) if wanted else None


class Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        y, saved = call.forward("plain", [x], [weight], bias, ctx.needs_input_grad[1])
        ctx.call = call
        ctx.save_for_backward(weight, *saved[:2])
        return y.detach()  # it may be a view of a padded result, which autograd would not let callers change in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *x), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return *ctx.call.backward("plain", [grad], [weight], x, wanted[:2]), _bias_gradient(grad, wanted[2]), None


class BeforeAttention(Function):
    """[q | k | v] of the normed hidden state. That is passed on too, so that both of its gradients meet in the norm."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, gains: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Any, epsilon: float, call: Call
    ) -> tuple[Tensor, Tensor]:
        _, unit, inverse_rms = ops.normalize(hidden, None, epsilon, call.dtype)
        joined, saved = call.forward("gained", [unit, gains], [q, k, v], bias, any(ctx.needs_input_grad[2:5]))
        ctx.call = call
        ctx.save_for_backward(unit, inverse_rms, gains, q, k, v, *saved[:2])
        return joined, hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, bypass: Tensor) -> tuple[Tensor | None, ...]:
        (unit, inverse_rms, gains, q, k, v, *x), wanted = ctx.saved_tensors, ctx.needs_input_grad
        grad_x, *grad_weights = ctx.call.backward("plain", [grad], [q, k, v], x, [True, *wanted[2:5]])
        grad_hidden, grad_gains = ops.norm_gradient(grad_x, unit, inverse_rms, gains, bypass)
        return grad_hidden, grad_gains, *grad_weights, _bias_gradient(grad, wanted[5]), None, None


class SplitHeads(Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, cos: Tensor, sin: Tensor, width: int, kv_width: int) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return tuple(ops.split_heads(joined, cos, sin, [width, kv_width, kv_width]))

    @staticmethod
    def backward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor | None, ...]:
        return ops.join_heads([q, k, v], *ctx.saved_tensors), None, None, None, None


class Attention(Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, cos: Tensor, sin: Tensor, heads: Heads) -> Tensor:
        results: list[Tensor] = ops.attend(joined, cos, sin, *heads)
        ctx.heads = heads
        ctx.save_for_backward(joined, cos, sin, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ops.attend_gradient(list(ctx.saved_tensors), grad, *ctx.heads), None, None, None


class AfterAttention(Function):
    """The output product and its residual, then the norm, the gated MLP and its residual."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        attended: Tensor,
        out: Tensor,
        bias: Tensor | None,
        gains: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        epsilon: float,
        shape: tuple[int, ...],
        call: Call,
    ) -> Tensor:
        wanted = ctx.needs_input_grad
        branch, for_out = call.forward("plain", [attended], [out], bias, wanted[2])
        hidden, unit, inverse_rms = ops.normalize(hidden, branch, epsilon, call.dtype)
        gate_up, for_gate = call.forward("gained", [unit, gains], [gate, up], None, any(wanted[5:7]))
        branch, for_down = call.forward("swiglu", [gate_up], [down], None, wanted[7])
        kept = for_down[2:] if call.recipe.is_fp8 else [gate_up]
        ctx.call = call
        operands = (*for_out[:2], *for_gate[:2], *for_down[:2], *kept)
        ctx.save_for_backward(unit, inverse_rms, gains, out, gate, up, down, *operands)
        result: Tensor = ops.add(hidden, branch)
        return result.view(shape).detach()  # FSDP would lose its hook on a view that is changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unit, inverse_rms, gains, out, gate, up, down, *x = ctx.saved_tensors
        wanted, backward = ctx.needs_input_grad, ctx.call.backward
        grad = grad.reshape(unit.shape)
        grad_x, grad_down = backward("plain", [grad], [down], x[4:6], [True, wanted[7]])
        grad_x, *grad_gate_up = backward("swiglu_gradient", [grad_x, *x[6:]], [gate, up], x[2:4], [True, *wanted[5:7]])
        grad, grad_gains = ops.norm_gradient(grad_x, unit, inverse_rms, gains, grad)
        grad_x, grad_out = backward("plain", [grad], [out], x[:2], wanted[1:3])
        grad_bias = _bias_gradient(grad, wanted[3])
        return grad, grad_x, grad_out, grad_bias, grad_gains, *grad_gate_up, grad_down, None, None, None
