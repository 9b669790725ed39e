"""Launching the quantize and dequantize kernels. Nothing here synchronizes, so a CUDA graph can capture all of it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, round_up
from thinbit.formats.encoded import Encoded, matrix_shape, part_types
from thinbit.formats.scales import tensor_scale
from thinbit.formats.schemes import Spec
from thinbit.kernels.jit.launch import Function, aligned, load
from thinbit.kernels.jit.source import Source
from thinbit.kernels.quantize.sources import DEPTH, THREADS, Conversion

PADDED_ROWS = 256


def quantize(x: Tensor, spec: Spec) -> Encoded:
    """NaN and inf give a scale that is not finite. A per-tensor scale needs an amax pass first."""
    shape, x = tuple(x.shape), aligned(x.detach())
    rows, columns = matrix_shape(shape)
    parts = {name: x.new_empty(size, dtype=dtype) for name, (size, dtype) in part_types(spec, shape).items()}
    conversion = Conversion(spec, columns, x.dtype)
    kernel = _kernel(Conversion.quantize, conversion, x.device)
    if spec.group is None:
        amax = _amax(conversion, x) if spec.cover == "tensor" else None
        scales = x.new_empty((rows, 1), dtype=torch.int32)
        kernel(rows, values=x, codes=parts["codes"], scales=scales, tensor_amax=amax)
        parts["scales"] = scales if amax is None else scales[:1].clone()
        return Encoded(spec, shape, parts)
    if spec.format.has_tensor_scale:
        parts["tensor_scale"] = tensor_scale(_amax(conversion, x), spec.element).view(torch.int32)
    _run_flat(kernel, "quantize", x, parts)
    return Encoded(spec, shape, parts)


def dequantize(encoded: Encoded, dtype: torch.dtype) -> Tensor:
    parts = {name: aligned(part) for name, part in encoded.parts.items()}
    out = parts["codes"].new_empty(encoded.shape, dtype=dtype)
    conversion = Conversion(encoded.spec, matrix_shape(encoded.shape)[1], dtype)
    _run_flat(_kernel(Conversion.dequantize, conversion, out.device), "dequantize", out, parts)
    return out


def activation_quantizer(
    conversion: Conversion, device: torch.device, *, interleaved: bool
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """For a GEMM's x: 8-bit codes, and float32 scales as [rows], or as [groups, rows rounded up to `PADDED_ROWS`]."""
    spec = conversion.spec
    kernel = load(conversion.quantize(feeds_gemm=True, interleaved=interleaved), device)

    def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
        x = aligned(x)
        rows, codes = x.shape[0], x.new_empty(x.shape, dtype=torch.uint8)
        if spec.group:
            scales = x.new_empty((conversion.columns // spec.group, round_up(rows, PADDED_ROWS)), dtype=torch.float32)
            _run_flat(kernel, "quantize", x, {"codes": codes, "scales": scales})
        else:
            amax = _amax(conversion, x) if rows > 1 and spec.cover == "tensor" else None
            scales = x.new_empty(rows, dtype=torch.float32)
            kernel(rows, values=x, codes=codes, scales=scales, tensor_amax=amax)
        return codes, scales

    return quantize


@functools.cache
def _kernel(source: Callable[[Conversion], Source], conversion: Conversion, device: torch.device) -> Function:
    return load(source(conversion), device)


def _run_flat(kernel: Function, direction: str, values: Tensor, parts: dict[str, Tensor]) -> None:
    vectors = values.numel() // 8
    stored = {name: parts.get(name) for name in ("codes", "scales", "tensor_scale")}
    kernel(cdiv(vectors, THREADS * DEPTH[direction]), values=values, vectors=vectors, **stored)


def _amax(conversion: Conversion, x: Tensor) -> Tensor:
    amax, vectors = x.new_zeros((), dtype=torch.float32), x.numel() // 8
    kernel = _kernel(Conversion.amax, conversion, x.device)
    kernel(cdiv(vectors, THREADS * DEPTH["amax"]), values=x, result=amax, vectors=vectors)
    return amax
