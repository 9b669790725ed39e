"""The grouped GEMM that a stack of quantized experts calls: each row of x times the weight of its own expert."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from thinbit.compat.tensors import is_traced
from thinbit.errors import ThinbitError
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import GroupedRun
from thinbit.nn import ops

ALIGNMENT = 64


@functools.cache
def _route(key: str, dtype: torch.dtype, device: torch.device) -> registry.Route:
    header = ops.header_of(key)
    return registry.choose_route(header.problem(dtype, device), header.route)


@functools.cache
def _runs(key: str, dtype: torch.dtype, device: torch.device) -> tuple[list[tuple[float, GroupedRun]], str]:
    """The route's grouped kernels with their limits, and the key of one expert as a linear layer."""
    header = ops.header_of(key)
    problem = header.problem(dtype, device)
    route = _route(key, dtype, device)
    usable = registry.layout_of(route).name == header.layout
    if not registry.KERNELS[route[0][1]].grouped:
        return [], replace(header, experts=0, route=route).key
    binds = [(limit or math.inf, registry.KERNELS[name].bind_grouped) for limit, name in route]
    runs = [(limit, bind(problem)) for limit, bind in binds if bind]
    return runs if usable else [], replace(header, experts=0, route=()).key


def is_direct(key: str, *tensors: Tensor) -> bool:
    """Whether a stack is on the grouped kernels, and nothing records what is done with these tensors."""
    if not tensors[0].is_cuda or torch.compiler.is_compiling() or not tensors[0].numel():
        return False
    if any(is_traced(each) or (each.requires_grad and torch.is_grad_enabled()) for each in tensors):
        return False
    return bool(_runs(key, tensors[0].dtype, tensors[0].device)[0])


def kernel_at(key: str, x: Tensor, rows: int) -> str:
    """The name of the kernel that runs this many rows of a stack."""
    return registry.kernel_at(_route(key, x.dtype, x.device), rows)


def rows_by_expert(ids: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each expert that has rows, and those. It waits for the device."""
    found, order = ids.sort(stable=True)
    experts, counts = found.unique_consecutive(return_counts=True)
    return zip(experts.tolist(), order.split(counts.tolist()), strict=True)


def _by_expert(ids: Tensor, parts: Sequence[Tensor]) -> Iterator[tuple[Tensor, list[Tensor]]]:
    for expert, rows in rows_by_expert(ids):
        if 0 <= expert < len(parts[0]):
            own = [part[expert] for part in parts]
            yield rows, [part.clone() if part.data_ptr() % ALIGNMENT else part for part in own]


def _gemm(x: Tensor, ids: Tensor, parts: Sequence[Tensor], key: str) -> Tensor:
    outputs, inputs = ops.header_of(key).shape
    repeats = len(ids) // max(len(x), 1) or 1
    fits = x.shape[1:] == (inputs,) and len(x) * repeats == len(ids)
    if not fits or not x.is_floating_point() or {x.device, ids.device} != {parts[0].device}:
        raise ThinbitError(
            f"quantized experts take floats of shape (tokens, {inputs}) on {parts[0].device}, and each token's "
            f"experts, but got {x.dtype} of shape {tuple(x.shape)} on {x.device}. Check the input."
        )
    runs, single = _runs(key, x.dtype, x.device)
    for limit, run in runs:
        if 0 < len(ids) <= limit:
            with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
                return run(x.contiguous(), parts, ids.long().contiguous())
    y = x.new_zeros((len(ids), outputs))
    for rows, own in _by_expert(ids, parts) if len(x) else ():
        y[rows] = ops.linear(x[rows // repeats], own, None, single)
    return y


def _gradient(grad: Tensor, ids: Tensor, parts: Sequence[Tensor], key: str) -> Tensor:
    single = _runs(key, grad.dtype, grad.device)[1]
    result = grad.new_zeros((len(grad), ops.header_of(key).shape[1]))
    for rows, own in _by_expert(ids, parts) if len(grad) else ():
        result[rows] = grad[rows] @ ops.dequantize(own, None, single, grad.dtype)
    return result


def _fake(side: int, x: Tensor, ids: Tensor, parts: Sequence[Tensor], key: str) -> Tensor:
    return x.new_empty((ids.shape[0], ops.header_of(key).shape[side]))


_ARGUMENTS = "Tensor x, Tensor ids, Tensor[] parts, str key"
_gemm_op = ops.define("grouped", _ARGUMENTS, _gemm, functools.partial(_fake, 0))
_gradient_op = ops.define("grouped_gradient", _ARGUMENTS, _gradient, functools.partial(_fake, 1))


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, key: str, *parts: Tensor) -> Tensor:
        ctx.key, ctx.tokens = key, x.shape[0]
        ctx.save_for_backward(ids, *parts)
        return _gemm_op(x.detach(), ids, parts, key)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids, *parts = ctx.saved_tensors
        rows = _gradient_op(grad, ids, parts, ctx.key)
        grad_x = rows.unflatten(0, (ctx.tokens, len(ids) // max(ctx.tokens, 1))).sum(1)
        return grad_x, None, None, *(None for _ in parts)


def gemm(x: Tensor, ids: Tensor, parts: Sequence[Tensor], key: str) -> Tensor:
    """A row for each id, of which each row of x has equally many. An id that names no expert gives zeros."""
    if torch.is_autocast_enabled(x.device.type):
        x = x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(x.device.type))
        with torch.autocast(x.device.type, enabled=False):
            return gemm(x, ids, parts, key)
    if torch.is_grad_enabled() and x.requires_grad:
        return cast(Tensor, _WithGradient.apply(x, ids, key, *parts))
    return (_gemm_op if torch.compiler.is_compiling() or is_traced(x) else _gemm)(x, ids, parts, key)
