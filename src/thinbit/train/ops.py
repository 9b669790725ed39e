"""The operators of a training step. They are opaque to torch.compile, and choose Triton or plain torch inside."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thinbit.compat.tensors import is_traced
from thinbit.kernels.training.backend import kernels
from thinbit.kernels.training.operands import Cast, Guess, Heads, Operand, allocate, rounding_of
from thinbit.kernels.training.products import multiply
from thinbit.train import memo


def operator(name: str, results: Callable[..., Any], *, remembers: bool = False) -> Callable[..., Callable[..., Any]]:
    """Registers a function whose `results` can be allocated from its arguments, the first of which holds tensors.

    One that `remembers` keeps tensors between calls, which a CUDA graph's memory pool must not own.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        tags = (torch.Tag.cudagraph_unsafe,) if remembers else ()
        registered = torch.library.custom_op(f"thinbit::train_{name}", function, mutates_args=(), tags=tags)
        registered.register_fake(results)

        @functools.wraps(function)
        def call(first: Any, *rest: Any) -> Any:
            # The dispatcher takes longer than launching the kernel. With gradients on, it refuses a second derivative.
            like = first if isinstance(first, Tensor) else first[0]
            if torch.compiler.is_compiling() or torch.is_grad_enabled() or is_traced(like):
                return registered(first, *rest)
            return function(first, *rest)

        return call

    return register


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def _width(weights: Sequence[Tensor], backward: bool) -> int:
    return weights[0].shape[1] if backward else sum(weight.shape[0] for weight in weights)


def _normalize_results(hidden: Tensor, branch: Tensor | None, epsilon: float, dtype: torch.dtype) -> list[Tensor]:
    total = hidden.new_empty(0 if branch is None else hidden.shape)
    return [total, hidden.new_empty(hidden.shape, dtype=dtype), hidden.new_empty(hidden.shape[0], dtype=torch.float32)]


def _split_results(joined: Tensor, cos: Tensor, sin: Tensor, widths: Sequence[int]) -> list[Tensor]:
    return [joined.new_empty((joined.shape[0], width)) for width in widths]


def _join_result(grads: Sequence[Tensor], cos: Tensor, sin: Tensor) -> Tensor:
    return grads[0].new_empty((grads[0].shape[0], sum(grad.shape[1] for grad in grads)))


def _attend_results(joined: Tensor, cos: Tensor, sin: Tensor, count: int, *_: object) -> list[Tensor]:
    rows = joined.shape[0]
    return [joined.new_empty((rows, count * cos.shape[1])), joined.new_empty(rows * count, dtype=torch.float32)]


def _cast_results(
    inputs: Sequence[Tensor], source: str, format: str, across: bool, down: bool, keep: bool, *_: object
) -> list[Tensor]:
    return allocate(source, inputs, rounding_of(format), across, down, keep).flat()


def _projected(
    operand: object, rows: int, weights: Sequence[Tensor], backward: bool, dtype: torch.dtype, *_: object
) -> Tensor:
    return weights[0].new_empty((rows, _width(weights, backward)), dtype=dtype)


def round_matrix(
    source: str,
    inputs: Sequence[Tensor],
    format: str,
    guess: Guess,
    across: bool,
    down: bool,
    *,
    keep: bool = False,
    stochastic: bool = False,
) -> Cast:
    rounding, like = rounding_of(format), inputs[0]
    result = allocate(source, inputs, rounding, across, down, keep)
    if like.numel() and (across or down):
        seed = torch.randint(1 << 31, (1,), device=like.device) if stochastic else None
        kernels("casts", like).cast(source, _dense(*inputs), rounding, result, seed, guess)
    return result


@operator("cast", _cast_results, remembers=True)
def cast(
    inputs: Sequence[Tensor],
    source: str,
    format: str,
    across: bool,
    down: bool,
    keep: bool,
    stochastic: bool,
    weight: Tensor,
    role: str,
) -> list[Tensor]:
    """`Cast.flat`. The `weight` that the matrix will meet, and its `role` there, only find the last guess."""
    guess = memo.guess_for(weight, role)
    return round_matrix(source, inputs, format, guess, across, down, keep=keep, stochastic=stochastic).flat()


@operator("project", _projected, remembers=True)
def project(
    operand: Sequence[Tensor],
    rows: int,
    weights: Sequence[Tensor],
    backward: bool,
    dtype: torch.dtype,
    bias: Tensor | None,
    format: str,
    reuse: bool,
) -> Tensor:
    """x @ W.T + bias, or `backward`, grad @ W. W is the weights, one below the other, rounded to `format`."""

    def round_weights(across: bool, down: bool) -> Cast:
        matrix = weights[0] if len(weights) == 1 else torch.cat(list(weights))
        return round_matrix("plain", [matrix], format, memo.guess_for(weights[0], "weight"), across, down)

    weight = memo.rounded(weights, format, round_weights, down=backward, reuse=reuse)
    return multiply(Operand(*operand), weight, (rows, _width(weights, backward)), dtype, bias, fast=True)


@operator("weight_gradient", lambda grad, x, shape, dtype: x[0].new_empty(shape, dtype=dtype))
def weight_gradient(grad: Sequence[Tensor], x: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return multiply(Operand(*grad), Operand(*x), (shape[0], shape[1]), dtype, fast=False)


@operator("add", lambda hidden, branch: hidden.new_empty(hidden.shape))
def add(hidden: Tensor, branch: Tensor) -> Tensor:
    total = hidden.new_empty(hidden.shape)
    kernels("rows", hidden).add(*_dense(hidden, branch), total)
    return total


@operator("normalize", _normalize_results)
def normalize(hidden: Tensor, branch: Tensor | None, epsilon: float, dtype: torch.dtype) -> list[Tensor]:
    """hidden + branch, which is empty without a branch; that divided by its rms, in `dtype`; and 1 / rms."""
    total, unit, inverse_rms = _normalize_results(hidden, branch, epsilon, dtype)
    branch = None if branch is None else branch.contiguous()
    kernels("rows", hidden).normalize(hidden.contiguous(), branch, total, unit, inverse_rms, epsilon)
    return [total, unit, inverse_rms]


@operator("norm_gradient", lambda grad, unit, rms, *like: [each.new_empty(each.shape) for each in like[::-1]])
def norm_gradient(grad: Tensor, unit: Tensor, inverse_rms: Tensor, gains: Tensor, bypass: Tensor) -> list[Tensor]:
    """The gradients of the hidden state, with `bypass` added, and of the gains."""
    grad_hidden = bypass.new_empty(bypass.shape)
    grad_gains = kernels("rows", grad).norm_gradient(*_dense(grad, unit, inverse_rms, gains, bypass), grad_hidden)
    return [grad_hidden, grad_gains.to(gains.dtype)]


@operator("split_heads", _split_results)
def split_heads(joined: Tensor, cos: Tensor, sin: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """Queries and keys after RoPE, and values."""
    parts = _split_results(joined, cos, sin, widths)
    kernels("rows", joined).rotate(joined.contiguous(), parts, *_dense(cos, sin), backward=False)
    return parts


@operator("join_heads", _join_result)
def join_heads(grads: Sequence[Tensor], cos: Tensor, sin: Tensor) -> Tensor:
    joined = _join_result(grads, cos, sin)
    kernels("rows", joined).rotate(joined, _dense(*grads), *_dense(cos, sin), backward=True)
    return joined


@operator("attend", _attend_results)
def attend(
    joined: Tensor, cos: Tensor, sin: Tensor, count: int, kv_count: int, length: int, scale: float
) -> list[Tensor]:
    """Causal attention with RoPE, and its normalizers. The numbers are the fields of `Heads`."""
    results, heads = _attend_results(joined, cos, sin, count), Heads(count, kv_count, length, scale)
    kernels("attention", joined).attention(*_dense(joined, cos, sin), heads, *results)
    return results


@operator("attend_gradient", lambda saved, *_: saved[0].new_empty(saved[0].shape))
def attend_gradient(
    saved: Sequence[Tensor], grad: Tensor, count: int, kv_count: int, length: int, scale: float
) -> Tensor:
    """`saved` is the tensors that `attend` took, and then those that it gave."""
    tensors, heads = _dense(*saved, grad), Heads(count, kv_count, length, scale)
    result: Tensor = kernels("attention", grad).attention_gradient(*tensors[:3], heads, *tensors[3:])
    return result
