"""Launching the quantize and dequantize kernels. Nothing here synchronizes, so a CUDA graph can capture all of it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, round_up
from thinbit.formats.encoded import Encoded, matrix_shape, part_types
from thinbit.formats.scales import tensor_scale
from thinbit.formats.schemes import Spec
from thinbit.kernels.jit.launch import Function, address, aligned, load
from thinbit.kernels.quantize.sources import DEPTH, THREADS, Cast

PADDED_ROWS = 256


def quantize(x: Tensor, spec: Spec) -> Encoded:
    """NaN and inf give a scale that is not finite. A per-tensor scale needs an amax pass first."""
    shape, x = tuple(x.shape), aligned(x.detach())
    rows, columns = matrix_shape(shape)
    parts = {name: x.new_empty(size, dtype=dtype) for name, (size, dtype) in part_types(spec, shape).items()}
    cast = Cast(spec, columns, x.dtype)
    function = _quantize_kernel(cast, x.device)
    if spec.group is None:
        amax = _amax(cast, x) if spec.cover == "tensor" else None
        scales = x.new_empty((rows, 1), dtype=torch.int32)
        function(rows, x.data_ptr(), parts["codes"].data_ptr(), scales.data_ptr(), address(amax), 0)
        parts["scales"] = scales if amax is None else scales[:1].clone()
        return Encoded(spec, shape, parts)
    if spec.format.has_tensor_scale:
        parts["tensor_scale"] = tensor_scale(_amax(cast, x), spec.element).view(torch.int32)
    _run_flat(function, "quantize", x, parts)
    return Encoded(spec, shape, parts)


def dequantize(encoded: Encoded, dtype: torch.dtype) -> Tensor:
    parts = {name: aligned(part) for name, part in encoded.parts.items()}
    out = parts["codes"].new_empty(encoded.shape, dtype=dtype)
    function = _dequantize_kernel(Cast(encoded.spec, matrix_shape(encoded.shape)[1], dtype), out.device)
    _run_flat(function, "dequantize", out, parts)
    return out


def product_input(
    cast: Cast, device: torch.device, *, interleaved: bool = False
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """A function that quantizes a GEMM's activations: 8-bit codes, and float32 scales as [rows] or [groups, rows].

    Group scales have their rows padded to a multiple of `PADDED_ROWS`.
    """
    spec, columns = cast.spec, cast.columns
    if spec.group is None:
        function = load(cast.quantize_rows(feeds_product=True, interleaved=interleaved), device)
    else:
        function = load(cast.quantize_groups(feeds_product=True), device)

    def by_row(x: Tensor) -> tuple[Tensor, Tensor]:
        rows, x = x.shape[0], aligned(x)
        amax = _amax(cast, x) if rows > 1 and spec.cover == "tensor" else None
        codes, scales = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(rows, dtype=torch.float32)
        function(rows, x.data_ptr(), codes.data_ptr(), scales.data_ptr(), address(amax), 0)
        return codes, scales

    def by_group(x: Tensor) -> tuple[Tensor, Tensor]:
        size = (columns // (spec.group or 1), round_up(x.shape[0], PADDED_ROWS))
        codes, scales = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(size, dtype=torch.float32)
        _run_flat(function, "quantize", aligned(x), {"codes": codes, "scales": scales})
        return codes, scales

    return by_group if spec.group else by_row


@functools.cache
def _quantize_kernel(cast: Cast, device: torch.device) -> Function:
    return load(cast.quantize_groups() if cast.spec.group else cast.quantize_rows(), device)


@functools.cache
def _dequantize_kernel(cast: Cast, device: torch.device) -> Function:
    return load(cast.dequantize(), device)


@functools.cache
def _amax_kernel(cast: Cast, device: torch.device) -> Function:
    return load(cast.amax(), device)


def _run_flat(function: Function, direction: str, floats: Tensor, parts: dict[str, Tensor]) -> None:
    vectors = floats.numel() // 8
    addresses = (address(parts.get(name)) for name in ("codes", "scales", "tensor_scale"))
    function(cdiv(vectors, THREADS * DEPTH[direction]), floats.data_ptr(), *addresses, vectors)


def _amax(cast: Cast, x: Tensor) -> Tensor:
    amax, vectors = x.new_zeros((), dtype=torch.float32), x.numel() // 8
    blocks = cdiv(vectors, THREADS * DEPTH["amax"])
    _amax_kernel(cast, x.device)(blocks, x.data_ptr(), amax.data_ptr(), vectors, 0, 0)
    return amax
