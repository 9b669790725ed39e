"""Running the casts. Nothing here waits for the GPU, so all of it can be captured in a graph."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from thinbit.formats import scales as scale_formats
from thinbit.formats.encoded import Encoded, matrix_shape, part_types
from thinbit.formats.schemes import Spec
from thinbit.kernels.jit.launch import Function, address, aligned, load
from thinbit.kernels.quantize.sources import DEPTH, THREADS, Cast

PADDED_ROWS = 256


def quantize(x: Tensor, spec: Spec) -> Encoded:
    """NaN and inf give a scale that is not finite. A scale of the whole tensor takes a pass of its own, first."""
    shape, x = tuple(x.shape), aligned(x.detach())
    rows, columns = matrix_shape(shape)
    parts = {name: x.new_empty(size, dtype=dtype) for name, (size, dtype) in part_types(spec, shape).items()}
    cast = Cast(spec, columns, x.dtype)
    function = _quantizer(cast, x.device)
    if spec.group is None:
        peak = _peak(cast, x) if spec.cover == "tensor" else None
        scales = x.new_empty((rows, 1), dtype=torch.int32)
        function(rows, x.data_ptr(), parts["codes"].data_ptr(), scales.data_ptr(), address(peak), 0)
        parts["scales"] = scales if peak is None else scales[:1].clone()
        return Encoded(spec, shape, parts)
    if "tensor_scale" in parts:
        assert spec.format.element is not None
        parts["tensor_scale"] = scale_formats.tensor_scale(_peak(cast, x), spec.format.element).view(torch.int32)
    _run_flat(function, "quantize", x, parts)
    return Encoded(spec, shape, parts)


def dequantize(encoded: Encoded, dtype: torch.dtype) -> Tensor:
    parts = {name: aligned(part) for name, part in encoded.parts.items()}
    out = parts["codes"].new_empty(encoded.shape, dtype=dtype)
    function = _dequantizer(Cast(encoded.spec, matrix_shape(encoded.shape)[1], dtype), out.device)
    _run_flat(function, "dequantize", out, parts)
    return out


def product_input(
    cast: Cast, device: torch.device, *, interleaved: bool = False
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """A function from a matrix to 8-bit codes and float32 scales: one a row, or [group, padded rows]."""
    spec, columns = cast.spec, cast.columns
    if spec.group is None:
        function = load(cast.quantize_rows(feeds_product=True, interleaved=interleaved), device)
    else:
        function = load(cast.quantize_groups(feeds_product=True), device)

    def by_row(x: Tensor) -> tuple[Tensor, Tensor]:
        rows, x = x.shape[0], aligned(x)
        peak = _peak(cast, x) if rows > 1 and spec.cover == "tensor" else None
        codes, scales = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(rows, dtype=torch.float32)
        function(rows, x.data_ptr(), codes.data_ptr(), scales.data_ptr(), address(peak), 0)
        return codes, scales

    def by_group(x: Tensor) -> tuple[Tensor, Tensor]:
        size = (columns // (spec.group or 1), -(-x.shape[0] // PADDED_ROWS) * PADDED_ROWS)
        codes, scales = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(size, dtype=torch.float32)
        _run_flat(function, "quantize", aligned(x), {"codes": codes, "scales": scales})
        return codes, scales

    return by_group if spec.group else by_row


@functools.cache
def _quantizer(cast: Cast, device: torch.device) -> Function:
    return load(cast.quantize_groups() if cast.spec.group else cast.quantize_rows(), device)


@functools.cache
def _dequantizer(cast: Cast, device: torch.device) -> Function:
    return load(cast.dequantize(), device)


@functools.cache
def _peak_finder(cast: Cast, device: torch.device) -> Function:
    return load(cast.amax(), device)


def _run_flat(function: Function, direction: str, floats: Tensor, parts: dict[str, Tensor]) -> None:
    eights = floats.numel() // 8
    addresses = (address(parts.get(name)) for name in ("codes", "scales", "tensor_scale"))
    function(-(-eights // (THREADS * DEPTH[direction])), floats.data_ptr(), *addresses, eights)


def _peak(cast: Cast, x: Tensor) -> Tensor:
    peak, eights = x.new_zeros((), dtype=torch.float32), x.numel() // 8
    blocks = -(-eights // (THREADS * DEPTH["amax"]))
    _peak_finder(cast, x.device)(blocks, x.data_ptr(), peak.data_ptr(), eights, 0, 0)
    return peak
