"""The operators of a training step. They are opaque to torch.compile, and choose Triton or plain torch inside."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from thinbit.compat.tensors import is_traced
from thinbit.formats.encoded import part_types
from thinbit.formats.schemes import Scheme
from thinbit.kernels.allocation import empty
from thinbit.kernels.attention.training_reference import Heads
from thinbit.kernels.elementwise.training_reference import HeadNorms, Quantizing
from thinbit.kernels.gemm import training as gemms
from thinbit.kernels.gemm.lora.training_reference import Dropout
from thinbit.kernels.gemm.sm90.bind import bind_dequantize
from thinbit.kernels.gemm.sm90.layout import TILED
from thinbit.kernels.quantize.training_operands import AmaxHistory, Operand, Operands, allocate, format_of
from thinbit.kernels.training_backend import kernels
from thinbit.nn.ops import header_of, register_operator
from thinbit.train.amax import history


class Wanted(NamedTuple):
    """How an operator is to quantize a matrix. These are its last arguments."""

    format: str = ""
    """Empty for not at all."""
    weight: Tensor | None = None
    """The one that the matrix will meet. It and the matrix's `role` only find the amax history."""
    role: str = ""
    rowwise: bool = False
    columnwise: bool = False
    stochastic: bool = False


def operator(name: str, fake: Callable[..., Any], mutates: Sequence[str] = ()) -> Callable[..., Callable[..., Any]]:
    """Registers a function whose first argument holds tensors. `fake` allocates its results."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        schema = torch.library.infer_schema(function, mutates_args=mutates)
        registered: Any = register_operator(f"train_{name}", schema, function, fake)

        @functools.wraps(function)
        def call(first: Any, *rest: Any) -> Any:
            # The dispatcher takes longer than launching the kernel.
            like = first if isinstance(first, Tensor) else first[0]
            if torch.compiler.is_compiling() or is_traced(like, parameters=True):
                return registered(first, *rest)
            return function(first, *rest)

        return call

    return register


def first_derivative_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a second derivative an error. Alone, torch's decorator does so only if a gradient requires one itself."""
    refusing = once_differentiable(lambda ctx, _, *grads: backward(ctx, *grads))

    @functools.wraps(backward)
    def checked(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():
            return refusing(ctx, torch.empty(0, requires_grad=True), *grads)
        return backward(ctx, *grads)

    return checked


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def _like_first(like: Tensor, *_: object) -> Tensor:
    return empty(like)


def _operands(inputs: Sequence[Tensor], prologue: str, save: bool, *fields: Any) -> list[Tensor]:
    """Room for `Operands.flat`. `fields` are those of `Wanted`."""
    wanted = Wanted(*fields)
    if not wanted.format:
        return []
    directions = {"rowwise": wanted.rowwise, "columnwise": wanted.columnwise}
    return allocate(prologue, inputs, format_of(wanted.format), **directions, save=save).flat()


def _into(operands: Sequence[Tensor], wanted: Wanted) -> Quantizing | None:
    if not any(each.numel() for each in operands):
        return None
    seed = torch.randint(1 << 31, (1,), device=operands[0].device) if wanted.stochastic else None
    amax = AmaxHistory() if wanted.weight is None else history(wanted.weight, wanted.role)
    return Quantizing(format_of(wanted.format), Operands.of(operands), seed, amax)


@operator("quantize", _operands)
def quantize(
    inputs: Sequence[Tensor], prologue: str, save: bool,
    format: str, weight: Tensor | None, role: str, rowwise: bool, columnwise: bool, stochastic: bool,
) -> list[Tensor]:  # fmt: skip
    """`Operands.flat`."""
    wanted = Wanted(format, weight, role, rowwise, columnwise, stochastic)
    operands = _operands(inputs, prologue, save, *wanted)
    if into := _into(operands, wanted):
        kernels("quantize", inputs[0].device).quantize(prologue, _dense(*inputs), *into)
    return operands


def _product(a: Sequence[Tensor], b: object, shape: Sequence[int], dtype: torch.dtype, *_: object) -> Tensor:
    return empty(a[0], shape, dtype)


@operator("gemm", _product)
def gemm(
    a: Sequence[Tensor], b: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, bias: Tensor | None, fast: bool
) -> Tensor:
    """a @ b.T + bias, for two `Operand`s. Unless it is `fast`, the sums are promoted to float32 as they grow."""
    return gemms.gemm(Operand(*a), Operand(*b), (shape[0], shape[1]), dtype, bias, fast_accum=fast)


def _gated_results(
    x: Sequence[Tensor], weight: Sequence[Tensor], rows: int, activation: str, *rest: Any
) -> list[Tensor]:
    return _operands([x[0][:1, :1].expand(rows, weight[0].shape[0])], activation, *rest)


@operator("gated_gemm", _gated_results)
def gated_gemm(
    x: Sequence[Tensor], gate_up: Sequence[Tensor], rows: int, activation: str, save: bool,
    format: str, weight: Tensor | None, role: str, rowwise: bool, columnwise: bool, stochastic: bool,
) -> list[Tensor]:  # fmt: skip
    """`gemm`, and then `quantize` with the activation as its prologue, in one kernel for an H100."""
    from thinbit.kernels.gemm.triton.training_gated import gated_product

    wanted = Wanted(format, weight, role, rowwise, columnwise, stochastic)
    operands = _gated_results(x, gate_up, rows, activation, save, *wanted)
    if into := _into(operands, wanted):
        gated_product(Operand(*x), Operand(*gate_up), rows, activation, into.format, into.out, into.amax)
    return operands


def _transposed(stack: Sequence[Tensor], scales: Sequence[Tensor]) -> list[Tensor]:
    shape = (stack[0].shape[1], sum(each.shape[0] for each in stack))
    return [empty(stack[0], shape), empty(stack[0], (int(bool(scales)),), torch.float32)]


@operator("transpose", _transposed)
def transpose(stack: Sequence[Tensor], scales: Sequence[Tensor]) -> list[Tensor]:
    """Of padded fp8 codes, one matrix above the other. If their rows have `scales`, the result has the largest."""
    codes, largest = _transposed(stack, scales)
    by_row = None
    if scales:
        by_row = torch.cat(list(scales)) if len(scales) > 1 else scales[0].contiguous()
        torch.amax(by_row, 0, keepdim=True, out=largest)
    if codes.numel():
        kernels("quantize", codes.device).transpose(
            _dense(*stack), None if by_row is None else (by_row, largest), codes
        )
    return [codes, largest]


@operator("dequantize", lambda parts, key, dtype: empty(parts[0], header_of(key).shape, dtype))
def dequantize(parts: Sequence[Tensor], key: str, dtype: torch.dtype) -> Tensor:
    """The weight of a layer that `thinbit.quantize` made."""
    header = header_of(key)
    if header.layout != TILED.name or dtype.itemsize != 2 or not parts[0].is_cuda:
        return header.unpack(parts).decode(dtype).contiguous()
    problem = replace(header.problem(dtype, parts[0].device), scheme=Scheme(header.scheme.weights))
    with torch.cuda.device_of(parts[0]):
        return bind_dequantize(problem)(parts).contiguous()


def _canonical_parts(parts: Sequence[Tensor], key: str) -> list[Tensor]:
    header = header_of(key)
    return [empty(parts[0], *each) for each in part_types(header.scheme.weights, header.shape).values()]


@operator("unpack", _canonical_parts)
def unpack(parts: Sequence[Tensor], key: str) -> list[Tensor]:
    """Its codes and scales, from a layout that is not the canonical one."""
    return [part.clone(memory_format=torch.contiguous_format) for part in header_of(key).unpack(parts).parts.values()]


def _shrunk(x: Sequence[Tensor], small: Tensor, over_rows: bool, transposed: bool, *_: object) -> Tensor:
    shape = (x[0].shape[int(over_rows)], small.shape[1])
    return empty(small, shape[::-1] if transposed else shape, torch.float32)


@operator("shrink", _shrunk)
def shrink(
    x: Sequence[Tensor], small: Tensor, over_rows: bool, transposed: bool, factor: float, dropout: float,
    seed: Tensor | None,
) -> Tensor:  # fmt: skip
    """factor * x @ small, or x.T @ small if `over_rows`. x is an `Operand`. The result may be stored `transposed`."""
    out = _shrunk(x, small, over_rows, transposed)
    arguments = (Operand(*x), small, factor, Dropout(dropout, seed), out.t() if transposed else out)
    kernels("gemm.lora", small.device).shrink(*arguments, over_rows=over_rows)
    return out


@operator("expand", lambda *_: None, ["y"])
def expand(
    y: Tensor, start: int, source: Tensor | None, low_rank: Tensor, small: Tensor, dropout: float, seed: Tensor | None
) -> None:
    """Adds low_rank @ small.T to the columns of y from `start` on. `source` first takes their place."""
    target = y[:, start : start + len(small)]
    source = target if source is None else source
    kernels("gemm.lora", y.device).expand(low_rank.contiguous(), small, Dropout(dropout, seed), source, target)


@operator("add", _like_first)
def add(hidden: Tensor, branch: Sequence[Tensor]) -> Tensor:
    """`branch` is a matrix, and perhaps a weight for its columns."""
    total = empty(hidden)
    kernels("elementwise", hidden.device).add(hidden.contiguous(), _dense(*branch), total)
    return total


def _norm_results(
    hidden: Tensor, branch: Sequence[Tensor], weight: Any, epsilon: float, dtype: torch.dtype, *wanted: Any
) -> list[Tensor]:
    total, normed = empty(hidden, hidden.shape if branch else (0,)), empty(hidden, dtype=dtype)
    return [total, normed, empty(hidden, hidden.shape[:1], torch.float32), *_operands([normed], "none", False, *wanted)]


@operator("rms_norm", _norm_results)
def rms_norm(
    hidden: Tensor, branch: Sequence[Tensor], norm: Tensor, epsilon: float, dtype: torch.dtype,
    format: str, weight: Tensor | None, role: str, rowwise: bool, columnwise: bool, stochastic: bool,
) -> list[Tensor]:  # fmt: skip
    """`add`'s result, which is empty without a branch; that over its rms; 1 / rms; and that times `norm`, quantized."""
    wanted = Wanted(format, weight, role, rowwise, columnwise, stochastic)
    results = _norm_results(hidden, branch, norm, epsilon, dtype, *wanted)
    (hidden, norm), into = _dense(hidden, norm), _into(results[3:], wanted)
    kernels("elementwise", hidden.device).rms_norm(hidden, _dense(*branch), results[:3], epsilon, norm, into)
    return results


def _norm_gradients(inputs: Sequence[Tensor], residual: Tensor | None, trained: bool, *wanted: Any) -> list[Tensor]:
    grad_hidden = empty(inputs[1] if residual is None else residual)
    grad_weight = empty(grad_hidden, (grad_hidden.shape[1] * trained,), torch.float32)
    return [grad_hidden, grad_weight, *_operands([grad_hidden], "none", False, *wanted)]


@operator("rms_norm_backward", _norm_gradients)
def rms_norm_backward(
    inputs: Sequence[Tensor], residual: Tensor | None, trained: bool,
    format: str, weight: Tensor | None, role: str, rowwise: bool, columnwise: bool, stochastic: bool,
) -> list[Tensor]:  # fmt: skip
    """The hidden state's gradient plus the `residual`'s; the norm weight's if `trained`; and the first, quantized.

    `inputs` are the result's gradient, the normed rows, 1 / rms and the norm weight.
    """
    wanted = Wanted(format, weight, role, rowwise, columnwise, stochastic)
    results = _norm_gradients(inputs, residual, trained, *wanted)
    residual, into = None if residual is None else residual.contiguous(), _into(results[2:], wanted)
    kernels("elementwise", inputs[0].device).rms_norm_backward(_dense(*inputs), residual, results[:2], into)
    return results


def _rope_results(qkv: Tensor, cos: Tensor, sin: Tensor, widths: Sequence[int], *_: object) -> list[Tensor]:
    return [empty(qkv, (qkv.shape[0], width)) for width in widths]


@operator("rope", _rope_results)
def rope(
    qkv: Tensor, cos: Tensor, sin: Tensor, widths: Sequence[int], norms: Sequence[Tensor], epsilon: float
) -> list[Tensor]:
    """Queries and keys after RoPE, and values. Given the weights of `norms`, each of their heads is normed first."""
    parts, head_norms = _rope_results(qkv, cos, sin, widths), HeadNorms(_dense(*norms), epsilon) if norms else None
    kernels("elementwise", qkv.device).rope(qkv.contiguous(), parts, *_dense(cos, sin), head_norms, backward=False)
    return parts


def _rope_gradients(
    grads: Sequence[Tensor], cos: Tensor, sin: Tensor, norms: Sequence[Tensor], *_: Any
) -> list[Tensor]:
    grad_qkv = empty(grads[0], (grads[0].shape[0], sum(grad.shape[1] for grad in grads)))
    return [grad_qkv, empty(cos, (2 * bool(norms), cos.shape[1]), torch.float32)]


@operator("rope_backward", _rope_gradients)
def rope_backward(
    grads: Sequence[Tensor], cos: Tensor, sin: Tensor, norms: Sequence[Tensor], epsilon: float, qkv: Tensor | None
) -> list[Tensor]:
    """The gradients of [q | k | v] and of the two norm weights. Only with those does it read `qkv`."""
    grad_qkv, grad_norms = _rope_gradients(grads, cos, sin, norms)
    head_norms = None if qkv is None else HeadNorms(_dense(*norms), epsilon, qkv.contiguous(), grad_norms)
    kernels("elementwise", cos.device).rope(grad_qkv, _dense(*grads), *_dense(cos, sin), head_norms, backward=True)
    return [grad_qkv, grad_norms]


def _attention_results(qkv: Tensor, cos: Tensor, sin: Tensor, count: int, *_: object) -> list[Tensor]:
    rows = qkv.shape[0]
    return [empty(qkv, (rows, count * cos.shape[1])), empty(qkv, (rows * count,), torch.float32)]


@operator("attention", _attention_results)
def attention(
    qkv: Tensor, cos: Tensor, sin: Tensor, count: int, kv_count: int, length: int, scale: float
) -> list[Tensor]:
    """Causal attention with RoPE, and its log-sum-exp. The numbers are the fields of `Heads`."""
    results = _attention_results(qkv, cos, sin, count)
    kernels("attention", qkv.device).attention(*_dense(qkv, cos, sin), Heads(count, kv_count, length, scale), *results)
    return results


@operator("attention_backward", lambda saved, *_: empty(saved[0]))
def attention_backward(
    saved: Sequence[Tensor], grad: Tensor, count: int, kv_count: int, length: int, scale: float
) -> Tensor:
    """`saved` is the tensors that `attention` took, and then those that it gave."""
    qkv, cos, sin, out, lse, grad = _dense(*saved, grad)
    heads = Heads(count, kv_count, length, scale)
    grad_qkv: Tensor = kernels("attention", grad.device).attention_backward(qkv, cos, sin, heads, out, lse, grad)
    return grad_qkv
