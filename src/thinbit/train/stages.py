"""The forward and backward passes of a lone linear layer, and of a decoder block or its parts, on matrices."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from thinbit.kernels.attention.training_reference import Heads
from thinbit.kernels.training_backend import kernels
from thinbit.train import ops
from thinbit.train.ops import Wanted
from thinbit.train.projection import Projection, Tape


class Lone(NamedTuple):
    """A linear layer outside a fused block."""

    projection: Projection
    dgrad: bool

    def forward(self, tape: Tape, x: Tensor) -> list[Tensor]:
        operands = ops.quantize([x], "none", False, *self.projection.wanted_input(tape))
        return [self.projection.forward(tape, operands, x.shape[0], dgrad=self.dgrad)]

    def backward(self, tape: Tape, grad: Tensor) -> list[Tensor]:
        self.projection.bias_backward(tape, grad)
        operands = ops.quantize([grad], "none", False, *self.projection.wanted_gradient(tape, dgrad=self.dgrad))
        return [self.projection.backward(tape, operands, grad.shape[0], dgrad=self.dgrad)]


class Norm(NamedTuple):
    at: int
    """Its weight's place among the tape's."""
    epsilon: float
    offset: float

    def weight(self, tape: Tape) -> Tensor:
        weight = tape.weights[self.at]
        return weight.float() + self.offset if self.offset else weight

    def forward(self, tape: Tape, hidden: Tensor, branch: list[Tensor], wanted: Wanted) -> list[Tensor]:
        """What `ops.rms_norm` gives."""
        results: list[Tensor] = ops.rms_norm(hidden, branch, self.weight(tape), self.epsilon, tape.call.dtype, *wanted)
        tape.save(*results[1:3])
        return results

    def backward(
        self, tape: Tape, grad: Tensor, residual: Tensor | None, wanted: Wanted
    ) -> tuple[Tensor, list[Tensor]]:
        """The input's gradient, plain and quantized."""
        inputs = [grad, *tape.take(2), self.weight(tape)]
        grad, grad_weight, *operands = ops.rms_norm_backward(inputs, residual, tape.trained[self.at], *wanted)
        tape.give(self.at, grad_weight)
        return grad, operands


class Branch(NamedTuple):
    """The projection whose result is added to the hidden state, perhaps after a norm."""

    projection: Projection
    norm: Norm | None

    def forward(self, tape: Tape, x: Sequence[Tensor], rows: int) -> list[Tensor]:
        """The `branch` of `ops.add`."""
        y = self.projection.forward(tape, x, rows)
        return [y] if self.norm is None else [self.norm.forward(tape, y, [], Wanted())[1], self.norm.weight(tape)]

    def wanted_gradient(self, tape: Tape) -> Wanted:
        return self.projection.wanted_gradient(tape) if self.norm is None else Wanted()

    def backward(self, tape: Tape, grad: Tensor, operands: list[Tensor]) -> Tensor:
        """`operands` is the gradient as `wanted_gradient` asks, or empty."""
        wanted = self.projection.wanted_gradient(tape)
        if self.norm is not None:
            grad, operands = self.norm.backward(tape, grad, None, wanted)
        self.projection.bias_backward(tape, grad)
        operands = operands or ops.quantize([grad], "none", False, *wanted)
        result: Tensor = self.projection.backward(tape, operands, grad.shape[0])
        return result


class BeforeAttention(NamedTuple):
    """From the hidden state to q, k and v after RoPE. The backward pass also takes the residual's gradient."""

    norm: Norm
    qkv: Projection
    widths: tuple[int, int, int]
    head_norms: tuple[Norm, ...]

    def forward(self, tape: Tape, hidden: Tensor) -> list[Tensor]:
        return self.rotate(tape, self.project(tape, hidden))

    def backward(self, tape: Tape, q: Tensor, k: Tensor, v: Tensor, residual: Tensor) -> list[Tensor]:
        return [self.project_backward(tape, self.rotate_backward(tape, [q, k, v]), residual)]

    def project(self, tape: Tape, hidden: Tensor) -> Tensor:
        operands = self.norm.forward(tape, hidden, [], self.qkv.wanted_input(tape))[3:]
        return self.qkv.forward(tape, operands, hidden.shape[0])

    def project_backward(self, tape: Tape, grad: Tensor, residual: Tensor) -> Tensor:
        self.qkv.bias_backward(tape, grad)
        operands = ops.quantize([grad], "none", False, *self.qkv.wanted_gradient(tape))
        return self.norm.backward(tape, self.qkv.backward(tape, operands, grad.shape[0]), residual, Wanted())[0]

    def rotate(self, tape: Tape, qkv: Tensor) -> list[Tensor]:
        tape.save(*([qkv] if self.head_norms else []))
        parts: list[Tensor] = ops.rope(qkv, *tape.shared[:2], list(self.widths), *self._norms(tape))
        return parts

    def rotate_backward(self, tape: Tape, grads: list[Tensor]) -> Tensor:
        qkv = tape.take(1)[0] if self.head_norms else None
        grad, grad_norms = ops.rope_backward(grads, *tape.shared[:2], *self._norms(tape), qkv)
        for index, norm in enumerate(self.head_norms):
            tape.give(norm.at, grad_norms[index])
        result: Tensor = grad
        return result

    def _norms(self, tape: Tape) -> tuple[list[Tensor], float]:
        return [norm.weight(tape) for norm in self.head_norms], self.head_norms[0].epsilon if self.head_norms else 0.0


class AfterAttention(NamedTuple):
    """The output projection and its residual, then the norm, the gated MLP and its residual."""

    out: Branch
    norm: Norm
    gate_up: Projection
    activation: str
    down: Branch

    def forward(self, tape: Tape, hidden: Tensor, attended: Tensor) -> list[Tensor]:
        rows, is_fp8 = hidden.shape[0], tape.call.recipe.is_fp8
        x = ops.quantize([attended], "none", False, *self.out.projection.wanted_input(tape))
        branch = self.out.forward(tape, x, rows)
        hidden, _, _, *x = self.norm.forward(tape, hidden, branch, self.gate_up.wanted_input(tape))
        wanted = self.down.projection.wanted_input(tape)
        if self.gate_up.takes_epilogue(tape):
            x = self.gate_up.gated_forward(tape, x, rows, self.activation, wanted)
            tape.save(*x[4:])
        else:
            gate_up = self.gate_up.forward(tape, x, rows)
            x = ops.quantize([gate_up], self.activation, is_fp8 and tape.call.has_backward, *wanted)
            tape.save(*(x[4:] if is_fp8 else [gate_up]))
            del gate_up
        return [ops.add(hidden, self.down.forward(tape, x, rows))]

    def backward(self, tape: Tape, grad: Tensor) -> list[Tensor]:
        inputs = [self.down.backward(tape, grad, []), *tape.take(2 if tape.call.recipe.is_fp8 else 1)]
        operands = ops.quantize(inputs, f"{self.activation}_backward", False, *self.gate_up.wanted_gradient(tape))
        del inputs
        grad_x = self.gate_up.backward(tape, operands, grad.shape[0])
        grad, operands = self.norm.backward(tape, grad_x, grad, self.out.wanted_gradient(tape))
        return [grad, self.out.backward(tape, grad, operands)]


class WholeBlock(NamedTuple):
    before: BeforeAttention
    after: AfterAttention
    heads: Heads
    kernel: Literal["thinbit", "vendor"]
    """The vendors' are cuDNN's, or FlashAttention if the tape has bounds."""
    gives_kv: bool
    """Whether the keys and values are results too, for a cache."""

    def forward(self, tape: Tape, hidden: Tensor) -> list[Tensor]:
        qkv = self.before.project(tape, hidden)
        parts = self.before.rotate(tape, qkv) if self.kernel == "vendor" or self.gives_kv else []
        if self.kernel == "vendor":
            out, lse = kernels("attention", qkv.device).vendor_attention(parts, _bounds(tape), self.heads)
            tape.save(*parts, out, lse)
        else:
            out, lse = ops.attention(qkv, *tape.shared, *self.heads[:4])
            tape.save(qkv, out, lse)
        return [*self.after.forward(tape, hidden, out), *(parts[1:] if self.gives_kv else [])]

    def backward(self, tape: Tape, grad: Tensor, *of_kv: Tensor | None) -> list[Tensor]:
        residual, grad = self.after.backward(tape, grad)
        out, lse = tape.take(2)
        if self.kernel == "vendor":
            backward = kernels("attention", grad.device).vendor_attention_backward
            grads = backward(tape.take(3), _bounds(tape), self.heads, out, lse, grad)
            grad = self.before.rotate_backward(tape, _with_cached(grads, of_kv))
        else:
            grad = ops.attention_backward([*tape.take(1), *tape.shared, out, lse], grad, *self.heads[:4])
            if any(each is not None for each in of_kv):
                zeros = [grad.new_zeros((grad.shape[0], width)) for width in self.before.widths]
                grad = grad + self.before.rotate_backward(tape, _with_cached(zeros, of_kv))
        return [self.before.project_backward(tape, grad, residual)]


def _bounds(tape: Tape) -> Tensor | None:
    return tape.shared[2] if len(tape.shared) > 2 else None


def _with_cached(grads: list[Any], of_kv: Sequence[Tensor | None]) -> list[Tensor]:
    """Adds what reached the keys and values through a cache."""
    more = [None, *of_kv, None, None]
    return [grad if more[index] is None else torch.add(grad, more[index]) for index, grad in enumerate(grads)]  # type: ignore[arg-type]


Stage = Lone | BeforeAttention | AfterAttention | WholeBlock
