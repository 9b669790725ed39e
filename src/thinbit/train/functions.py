"""The autograd functions of a linear layer, and of a decoder block before, in and after attention, on matrices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from thinbit.kernels.attention.training_reference import Heads
from thinbit.train import ops
from thinbit.train.recipes import Recipe


class Call(NamedTuple):
    """How one call of a module computes."""

    recipe: Recipe
    dtype: torch.dtype
    """Of the GEMMs' results."""
    has_backward: bool
    training: bool

    @property
    def reuse(self) -> bool:
        """Whether quantized weights may be cached. For evaluation, users swap in other weights through `.data`."""
        return self.has_backward and self.training

    def forward(
        self, prologue: str, inputs: list[Tensor], weights: list[Tensor], bias: Tensor | None, *, trained: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The output, and what `backward` needs: the columnwise input, and then SwiGLU's saved input."""
        format = self.recipe.values
        save = prologue == "swiglu" and self.recipe.is_fp8 and self.has_backward
        wanted = {"rowwise": True, "columnwise": trained and self.has_backward, "save": save}
        x = ops.quantize(inputs, prologue, format, weights[0], "input", stochastic=False, **wanted)
        shape = [inputs[0].shape[0], sum(weight.shape[0] for weight in weights)]
        return ops.linear(x[:2], weights, shape, self.dtype, bias, format, backward=False, reuse=self.reuse), x[2:]

    def backward(
        self, prologue: str, inputs: list[Tensor], weights: list[Tensor], x: Sequence[Tensor], needed: Sequence[bool]
    ) -> tuple[Any, ...]:
        """The gradients of the input (dgrad) and of each weight (wgrad), where `needed`."""
        recipe, first, trained = self.recipe, weights[0], any(needed[1:])
        wanted = {"rowwise": needed[0], "columnwise": trained, "save": False, "stochastic": recipe.stochastic}
        grad = ops.quantize(inputs, prologue, recipe.gradients, first, "gradient", **wanted)
        dgrad = None
        if needed[0]:
            shape, format = [inputs[0].shape[0], first.shape[1]], recipe.values
            dgrad = ops.linear(grad[:2], weights, shape, self.dtype, None, format, backward=True, reuse=self.reuse)
        if not trained:
            return dgrad, *[None for _ in weights]
        heights = [weight.shape[0] for weight in weights]
        wgrad = ops.weight_gradient(grad[2:4], list(x), [sum(heights), first.shape[1]], first.dtype)
        return dgrad, *wgrad.split(heights)


def _bias_gradient(grad: Tensor, wanted: bool) -> Tensor | None:
    return grad.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32)) if wanted else None


class Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        y, saved = call.forward("none", [x], [weight], bias, trained=ctx.needs_input_grad[1])
        ctx.call = call
        ctx.save_for_backward(weight, *saved[:2])
        return y.detach()  # it may be a view of a padded result, which autograd would not let callers change in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *x = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        return *ctx.call.backward("none", [grad], [weight], x, wanted[:2]), _bias_gradient(grad, wanted[2]), None


class BeforeAttention(Function):
    """[q | k | v] of the normed hidden state. That is passed on too, so that both of its gradients meet in the norm."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, norm: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Any, epsilon: float, call: Call
    ) -> tuple[Tensor, Tensor]:
        _, normed, rstd = ops.rms_norm(hidden, None, epsilon, call.dtype)
        trained = any(ctx.needs_input_grad[2:5])
        qkv, saved = call.forward("norm_weight", [normed, norm], [q, k, v], bias, trained=trained)
        ctx.call = call
        ctx.save_for_backward(normed, rstd, norm, q, k, v, *saved[:2])
        return qkv, hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_residual: Tensor) -> tuple[Tensor | None, ...]:
        normed, rstd, norm, q, k, v, *x = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        grad_x, *grad_weights = ctx.call.backward("none", [grad], [q, k, v], x, [True, *wanted[2:5]])
        grad_hidden, grad_norm = ops.rms_norm_backward(grad_x, normed, rstd, norm, grad_residual)
        return grad_hidden, grad_norm, *grad_weights, _bias_gradient(grad, wanted[5]), None, None


class RoPE(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, width: int, kv_width: int) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return tuple(ops.rope(qkv, cos, sin, [width, kv_width, kv_width]))

    @staticmethod
    def backward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor | None, ...]:
        return ops.rope_backward([q, k, v], *ctx.saved_tensors), None, None, None, None


class Attention(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads) -> Tensor:
        results: list[Tensor] = ops.attention(qkv, cos, sin, *heads)
        ctx.heads = heads
        ctx.save_for_backward(qkv, cos, sin, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ops.attention_backward(list(ctx.saved_tensors), grad, *ctx.heads), None, None, None


class AfterAttention(Function):
    """The output projection and its residual, then the norm, the gated MLP and its residual."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        attended: Tensor,
        bias: Tensor | None,
        norm: Tensor,
        out: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        epsilon: float,
        shape: tuple[int, ...],
        call: Call,
    ) -> Tensor:
        wanted = ctx.needs_input_grad
        branch, for_out = call.forward("none", [attended], [out], bias, trained=wanted[4])
        hidden, normed, rstd = ops.rms_norm(hidden, branch, epsilon, call.dtype)
        gate_up, for_gate = call.forward("norm_weight", [normed, norm], [gate, up], None, trained=any(wanted[5:7]))
        branch, for_down = call.forward("swiglu", [gate_up], [down], None, trained=wanted[7])
        for_swiglu = for_down[2:] if call.recipe.is_fp8 else [gate_up]
        ctx.call = call
        operands = (*for_out[:2], *for_gate[:2], *for_down[:2], *for_swiglu)
        ctx.save_for_backward(normed, rstd, norm, out, gate, up, down, *operands)
        result: Tensor = ops.add(hidden, branch)
        return result.view(shape).detach()  # FSDP would lose its hook on a view that is changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        normed, rstd, norm, out, gate, up, down, *x = ctx.saved_tensors
        wanted, backward = ctx.needs_input_grad, ctx.call.backward
        grad = grad.reshape(normed.shape)
        grad_x, grad_down = backward("none", [grad], [down], x[4:6], [True, wanted[7]])
        grad_x, *grad_gate_up = backward("swiglu_backward", [grad_x, *x[6:]], [gate, up], x[2:4], [True, *wanted[5:7]])
        grad, grad_norm = ops.rms_norm_backward(grad_x, normed, rstd, norm, grad)
        grad_x, grad_out = backward("none", [grad], [out], x[:2], [wanted[1], wanted[4]])
        grad_bias = _bias_gradient(grad, wanted[2])
        return grad, grad_x, grad_bias, grad_norm, grad_out, *grad_gate_up, grad_down, None, None, None
