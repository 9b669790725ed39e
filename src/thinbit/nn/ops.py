"""The operators that quantized layers call. They pick the kernel inside, by the count of rows."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from thinbit.compat.aten import current_device
from thinbit.compat.tensors import is_traced
from thinbit.errors import ThinbitError
from thinbit.formats.encoded import Encoded
from thinbit.formats.schemes import Scheme, parse
from thinbit.formats.stacked import Stacked, separable
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import CANONICAL, Problem, Run
from thinbit.kernels.gemm.registry import Route
from thinbit.kernels.gemm.sm90.layout import ROWS, TILED
from thinbit.kernels.gemm.sm90.prepared import Prepared, PreparingRun
from thinbit.measure.cache import source_digest

Operator = Callable[..., Tensor]


@dataclass(frozen=True)
class Header:
    """What the operators need to know about a weight, beyond its tensors. They receive it as the string `key`."""

    scheme: Scheme
    shape: tuple[int, int]
    route: Route
    layout: str
    experts: int = 0
    """Above 0, each part stacks those of this many weights."""

    @functools.cached_property
    def key(self) -> str:
        return json.dumps([str(self.scheme), self.shape, self.route, self.layout, self.experts])

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return (self.experts, *self.shape) if self.experts else self.shape

    def problem(self, dtype: torch.dtype, device: torch.device) -> Problem:
        return Problem(self.scheme, self.shape, dtype, device, self.experts)

    def pack(self, weight: Encoded) -> list[Tensor]:
        layout = registry.LAYOUTS[self.layout]
        if not isinstance(weight, Stacked) or layout == CANONICAL:
            return [part.contiguous() for part in layout.pack(weight)]
        if layout == TILED and self.shape[0] % ROWS == 0 and separable(weight.spec, self.shape[0]):
            tiles, scales, *spare = layout.pack(weight.tall())
            return [
                *(each.unflatten(0, (self.experts, -1)) for each in (tiles, scales)),
                *(each.repeat(self.experts, 1) for each in spare),
            ]
        stacks = [part.new_empty((self.experts, *part.shape)) for part in layout.pack(weight[0])]
        for index in range(self.experts):
            for stack, part in zip(stacks, layout.pack(weight[index]), strict=True):
                stack[index] = part
        return stacks

    def unpack(self, parts: Sequence[Tensor], rows: Tensor | None = None) -> Encoded:
        layout, spec = registry.LAYOUTS[self.layout], self.scheme.weights
        if not self.experts:
            return layout.unpack(parts, spec, self.shape, rows)
        if layout == CANONICAL:
            return Stacked(spec, self.whole_shape, layout.unpack(parts, spec, self.shape).parts)
        each = (layout.unpack([part[index] for part in parts], spec, self.shape) for index in range(self.experts))
        return Stacked.of(self.experts, each)


@functools.cache
def header_of(key: str) -> Header:
    scheme, (outputs, inputs), route, *rest = json.loads(key)
    return Header(parse(scheme), (outputs, inputs), registry.parse_route(route), *rest)


@functools.cache
def _runs(key: str, dtype: torch.dtype, device: torch.device) -> tuple[tuple[int, int], list[tuple[float, Run]]]:
    """The input's dtype can differ from the layer's, as under autocast, and then so can the kernels."""
    header = header_of(key)
    problem = header.problem(dtype, device)
    route = registry.choose_route(problem, header.route)
    runs = [(limit or float("inf"), registry.KERNELS[name].bind(problem)) for limit, name in route]
    layout = registry.layout_of(route)
    if layout.name != header.layout:  # an unpickled model, on a machine that lacks the kernel it was laid out for

        def repacking(run: Run) -> Run:
            return lambda x, parts, bias: run(x, layout.pack(header.unpack(parts)), bias)

        runs = [(limit, repacking(run)) for limit, run in runs]
    return header.shape, runs


@functools.lru_cache(256)
def _prepared(key: str, size: torch.Size, dtype: torch.dtype, index: int) -> Prepared | None:
    if not dtype.is_floating_point:
        return None
    (_, inputs), runs = _runs(key, dtype, torch.device("cuda", index))
    if size[-1:] != (inputs,) or not size.numel():
        return None
    kernel = next(kernel for limit, kernel in runs if size[:-1].numel() <= limit)
    return kernel.prepared(size) if isinstance(kernel, PreparingRun) else None


def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None, key: str, revision: str = "") -> Tensor:
    """`thinbit::linear`, without the dispatcher."""
    if x.is_cuda and x.is_contiguous() and (index := x.get_device()) == current_device():
        prepared = _prepared(key, x.shape, x.dtype, index)
        if prepared and (y := prepared(x, parts, bias)) is not None:
            return y
    device, size = x.device, x.shape
    (outputs, inputs), runs = _runs(key, x.dtype, device)
    if not size or size[-1] != inputs or parts[0].device != device or not x.is_floating_point():
        raise ThinbitError(
            f"a quantized layer takes floats of shape (..., {inputs}) on {parts[0].device}, but got {x.dtype} of "
            f"shape {tuple(size)} on {device}. Check the input."
        )
    rows = x.numel() // inputs
    if not rows:
        return x.new_empty((*size[:-1], outputs))
    for limit, kernel in runs:  # noqa: B007
        if rows <= limit:
            break
    if bias is not None and bias.shape != (outputs,):  # the kernels read one value for each output
        bias = bias.expand(1, outputs)[0]
    if bias is not None and not (bias.dtype == x.dtype and bias.device == device and bias.is_contiguous()):
        bias = bias.to(x).contiguous()
    if x.is_cuda and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current device
            return run(x, parts, bias, key)
    # A dimension of size 1 may have any stride in a contiguous tensor, which torch._int_mm misreads. `view` resets it.
    if x.stride() == (inputs, 1):
        return kernel(x.contiguous(), parts, bias)
    return kernel(x.contiguous().view(rows, inputs), parts, bias).view(*size[:-1], outputs)


def bound(parts: Sequence[Tensor], bias: Tensor | None, key: str, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """The GEMV kernel with nothing around it. The caller vouches for its input: contiguous, [1, in], of `dtype`."""
    kernel = _runs(key, dtype, parts[0].device)[1][0][1]
    bias = None if bias is None else bias.to(dtype).contiguous()
    return lambda x: kernel(x, parts, bias)


def _dequantize(parts: Sequence[Tensor], rows: Tensor | None, key: str, dtype: torch.dtype) -> Tensor:
    header = header_of(key)
    if rows is None:
        return header.unpack(parts).decode(dtype)
    # Refuses what nn.Embedding refuses. Plain indexing would wrap a negative id around, or read a layout's padding.
    checked = torch.arange(header.shape[0], device=rows.device).index_select(0, rows.flatten())
    return header.unpack(parts, checked).decode(dtype).view(*rows.shape, header.shape[1])


def _fake_linear(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None, key: str, revision: str = "") -> Tensor:
    return x.new_empty((*x.shape[:-1], header_of(key).shape[0]))


def _fake_dequantize(parts: Sequence[Tensor], rows: Tensor | None, key: str, dtype: torch.dtype) -> Tensor:
    shape = header_of(key).whole_shape
    return parts[0].new_empty(shape if rows is None else (*rows.shape, shape[1]), dtype=dtype)


# A plain Library costs a quarter of what torch.library.custom_op does on each call.
_LIBRARY = torch.library.Library("thinbit", "DEF")


def define(name: str, arguments: str, function: Operator, fake: Operator) -> Operator:
    return register_operator(name, f"({arguments}) -> Tensor", function, fake)


def register_operator(
    name: str, schema: str, function: Callable[..., Any], fake: Callable[..., Any], tags: Sequence[torch.Tag] = ()
) -> Operator:
    _LIBRARY.define(name + schema, tags=tuple(tags))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"thinbit::{name}", fake, lib=_LIBRARY)
    return cast(Operator, getattr(torch.ops.thinbit, name).default)


_linear_op = define("linear", "Tensor x, Tensor[] parts, Tensor? bias, str key, str revision=''", run, _fake_linear)
REVISION = source_digest("compilation/*.py", "compat/inductor.py", "kernels/gemm/sm90/epilogues/*.py")
"""Inductor caches its code under the graph as it was before `compilation.rewrite`. This keeps older results out."""
# Exported programs hold the operator's name.
dequantize = define("decode", "Tensor[] parts, Tensor? rows, str key, ScalarType dtype", _dequantize, _fake_dequantize)


class _WithGradient(torch.autograd.Function):
    """Gradients for the input and the bias. They pass straight through the quantization of activations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, key: str, *parts: Tensor) -> Tensor:
        ctx.key = key
        ctx.save_for_backward(*parts)
        # The result is a view of the kernel's matrix, and autograd would refuse to let callers change it in place.
        return _linear_op(x, parts, bias, key, REVISION).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts = ctx.saved_tensors
        grad_x = grad @ dequantize(parts, None, ctx.key, grad.dtype) if ctx.needs_input_grad[0] else None
        grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
        return grad_x, grad_bias, None, *(None for _ in parts)


def linear(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None, key: str) -> Tensor:
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        x = x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(device_type))
        with torch.autocast(device_type, enabled=False):
            return linear(x, parts, bias, key)
    # Autograd is attached here, not to the operator, where it would cost as much as a small GEMM on every call.
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return cast(Tensor, _WithGradient.apply(x, bias, key, *parts))
    if torch.compiler.is_compiling() or is_traced(x):
        return _linear_op(x, parts, bias, key, REVISION)
    return run(x, parts, bias, key)  # the dispatcher's trip to C++ and back takes as long as a small GEMM
