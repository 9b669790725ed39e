"""The operators of a training step. They are opaque to torch.compile, and choose Triton or plain torch inside."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thinbit.compat.tensors import is_traced
from thinbit.kernels.attention.training_reference import Heads
from thinbit.kernels.gemm.training import gemm
from thinbit.kernels.quantize.training_operands import AmaxHistory, Operand, Operands, allocate, format_of
from thinbit.kernels.training_backend import kernels
from thinbit.train import weight_cache


def operator(name: str, fake: Callable[..., Any], *, stateful: bool = False) -> Callable[..., Callable[..., Any]]:
    """Registers a function whose first argument holds tensors. `fake` allocates its results.

    A `stateful` one keeps tensors between calls, which a CUDA graph's memory pool must not own.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        tags = (torch.Tag.cudagraph_unsafe,) if stateful else ()
        registered = torch.library.custom_op(f"thinbit::train_{name}", function, mutates_args=(), tags=tags)
        registered.register_fake(fake)

        @functools.wraps(function)
        def call(first: Any, *rest: Any, **options: Any) -> Any:
            # The dispatcher takes longer than launching the kernel. With gradients on, it refuses a second derivative.
            like = first if isinstance(first, Tensor) else first[0]
            if torch.compiler.is_compiling() or torch.is_grad_enabled() or is_traced(like):
                return registered(first, *rest, **options)
            return function(first, *rest, **options)

        return call

    return register


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def _empty(like: Tensor, *_: object) -> Tensor:
    return like.new_empty(like.shape)


def quantize_matrix(
    inputs: Sequence[Tensor], prologue: str, format: str, amax: AmaxHistory, *, stochastic: bool = False, **wanted: bool
) -> Operands:
    """`wanted` is the keyword arguments of `allocate`."""
    like, operand_format = inputs[0], format_of(format)
    out = allocate(prologue, inputs, operand_format, **wanted)
    if like.numel() and (wanted["rowwise"] or wanted["columnwise"]):
        seed = torch.randint(1 << 31, (1,), device=like.device) if stochastic else None
        kernels("quantize", like.device).quantize(prologue, _dense(*inputs), operand_format, out, seed, amax)
    return out


def _fake_quantize(
    inputs: Sequence[Tensor], prologue: str, format: str, *_: object, stochastic: bool, **wanted: bool
) -> list[Tensor]:
    return allocate(prologue, inputs, format_of(format), **wanted).flat()


@operator("quantize", _fake_quantize, stateful=True)
def quantize(
    inputs: Sequence[Tensor],
    prologue: str,
    format: str,
    weight: Tensor,
    role: str,
    *,
    rowwise: bool,
    columnwise: bool,
    save: bool,
    stochastic: bool,
) -> list[Tensor]:
    """`Operands.flat`. The `weight` that the matrix will meet, and its `role` there, only find its amax history."""
    wanted = {"rowwise": rowwise, "columnwise": columnwise, "save": save, "stochastic": stochastic}
    return quantize_matrix(inputs, prologue, format, weight_cache.amax_history(weight, role), **wanted).flat()


def _fake_linear(x: object, weights: Sequence[Tensor], shape: Sequence[int], dtype: Any, *_: Any, **__: Any) -> Tensor:
    return weights[0].new_empty(shape, dtype=dtype)


@operator("linear", _fake_linear, stateful=True)
def linear(
    x: Sequence[Tensor],
    weights: Sequence[Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    bias: Tensor | None,
    format: str,
    *,
    backward: bool,
    reuse: bool,
) -> Tensor:
    """x @ W.T + bias, or x @ W if `backward`. W is the concatenated weights, quantized to `format`."""

    def quantize_weights(**wanted: bool) -> Operands:
        matrix = weights[0] if len(weights) == 1 else torch.cat(list(weights))
        amax = weight_cache.amax_history(weights[0], "weight")
        return quantize_matrix([matrix], "none", format, amax, save=False, **wanted)

    weight = weight_cache.operand(weights, format, quantize_weights, columnwise=backward, reuse=reuse)
    return gemm(Operand(*x), weight, (shape[0], shape[1]), dtype, bias, fast_accum=True)


@operator("weight_gradient", _fake_linear)
def weight_gradient(grad: Sequence[Tensor], x: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return gemm(Operand(*grad), Operand(*x), (shape[0], shape[1]), dtype, fast_accum=False)


@operator("add", _empty)
def add(hidden: Tensor, branch: Tensor) -> Tensor:
    total = _empty(hidden)
    kernels("elementwise", hidden.device).add(*_dense(hidden, branch), total)
    return total


def _norm_results(hidden: Tensor, branch: Tensor | None, epsilon: float, dtype: torch.dtype) -> list[Tensor]:
    total = hidden.new_empty(0 if branch is None else hidden.shape)
    return [total, hidden.new_empty(hidden.shape, dtype=dtype), hidden.new_empty(hidden.shape[0], dtype=torch.float32)]


@operator("rms_norm", _norm_results)
def rms_norm(hidden: Tensor, branch: Tensor | None, epsilon: float, dtype: torch.dtype) -> list[Tensor]:
    """hidden + branch, which is empty without a branch; that divided by its rms, in `dtype`; and 1 / rms."""
    results = _norm_results(hidden, branch, epsilon, dtype)
    branch = None if branch is None else branch.contiguous()
    kernels("elementwise", hidden.device).rms_norm(hidden.contiguous(), branch, *results, epsilon)
    return results


@operator("rms_norm_backward", lambda grad, normed, rstd, weight, residual: [_empty(residual), _empty(weight)])
def rms_norm_backward(grad: Tensor, normed: Tensor, rstd: Tensor, weight: Tensor, residual: Tensor) -> list[Tensor]:
    """The gradients of the hidden state, with that of the `residual` added, and of the weight."""
    inputs, grad_hidden = _dense(grad, normed, rstd, weight, residual), _empty(residual)
    grad_weight = kernels("elementwise", grad.device).rms_norm_backward(*inputs, grad_hidden)
    return [grad_hidden, grad_weight.to(weight.dtype)]


def _rope_results(qkv: Tensor, cos: Tensor, sin: Tensor, widths: Sequence[int]) -> list[Tensor]:
    return [qkv.new_empty((qkv.shape[0], width)) for width in widths]


@operator("rope", _rope_results)
def rope(qkv: Tensor, cos: Tensor, sin: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """Queries and keys after RoPE, and values."""
    parts = _rope_results(qkv, cos, sin, widths)
    kernels("elementwise", qkv.device).rope(qkv.contiguous(), parts, *_dense(cos, sin), backward=False)
    return parts


def _grad_qkv(grads: Sequence[Tensor], *_: object) -> Tensor:
    return grads[0].new_empty((grads[0].shape[0], sum(grad.shape[1] for grad in grads)))


@operator("rope_backward", _grad_qkv)
def rope_backward(grads: Sequence[Tensor], cos: Tensor, sin: Tensor) -> Tensor:
    grad_qkv = _grad_qkv(grads)
    kernels("elementwise", cos.device).rope(grad_qkv, _dense(*grads), *_dense(cos, sin), backward=True)
    return grad_qkv


def _attention_results(qkv: Tensor, cos: Tensor, sin: Tensor, count: int, *_: object) -> list[Tensor]:
    rows = qkv.shape[0]
    return [qkv.new_empty((rows, count * cos.shape[1])), qkv.new_empty(rows * count, dtype=torch.float32)]


@operator("attention", _attention_results)
def attention(
    qkv: Tensor, cos: Tensor, sin: Tensor, count: int, kv_count: int, length: int, scale: float
) -> list[Tensor]:
    """Causal attention with RoPE, and its log-sum-exp. The numbers are the fields of `Heads`."""
    results = _attention_results(qkv, cos, sin, count)
    kernels("attention", qkv.device).attention(*_dense(qkv, cos, sin), Heads(count, kv_count, length, scale), *results)
    return results


@operator("attention_backward", lambda saved, *_: _empty(saved[0]))
def attention_backward(
    saved: Sequence[Tensor], grad: Tensor, count: int, kv_count: int, length: int, scale: float
) -> Tensor:
    """`saved` is the tensors that `attention` took, and then those that it gave."""
    qkv, cos, sin, out, lse, grad = _dense(*saved, grad)
    heads = Heads(count, kv_count, length, scale)
    grad_qkv: Tensor = kernels("attention", grad.device).attention_backward(qkv, cos, sin, heads, out, lse, grad)
    return grad_qkv
