"""The quantize and dequantize kernels: their formats, sources and launches. A CUDA graph can capture all of them."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, round_up
from thinbit.formats.elements import E2M1, E2M3, E3M2, FP8_ELEMENTS, INT8
from thinbit.formats.encoded import Encoded, matrix_shape, part_types
from thinbit.formats.scales import tensor_scale
from thinbit.formats.schemes import BLOCK, Spec
from thinbit.kernels.jit.launch import Function, aligned, load
from thinbit.kernels.jit.source import Source

SUPPORTED = {
    *((element, "float32") for element in (INT8, *FP8_ELEMENTS)),
    *((element, "e8m0") for element in (*FP8_ELEMENTS, E2M3, E3M2, E2M1)),
    (E2M1, "e4m3"),
}
"""The element types and kinds of scale that elements.cuh and the kernels implement."""
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_ROW = 1 << 16
"""A block holds its row in registers."""
THREADS = 256
DEPTH = {"quantize": 2, "dequantize": 1, "amax": 8}
"""How many loads a thread has in flight."""
MOST_AMAX_BLOCKS = 256
"""Enough to keep the memory busy. Each gives a partial result, which every row of the quantize kernel reads."""
GPTQ_TILE = 32
"""How many columns one step of GPTQ's inner loop quantizes."""


@dataclass(frozen=True)
class Conversion:
    """Between `spec` and a float tensor with this many `columns` and this `dtype`, in either direction."""

    spec: Spec
    columns: int
    dtype: torch.dtype

    def refusal(self, *, quantizing: bool) -> str | None:
        spec, form = self.spec, self.spec.format
        if (form.element, form.scale) not in SUPPORTED or spec.sparse or (quantizing and spec.cover == "block"):
            return f"no quantization kernel stores {spec}"
        if self.dtype not in DTYPES:
            return f"no quantization kernel takes {self.dtype}"
        if not self.columns or self.columns % (spec.group or 8):
            return f"the last dimension must be a multiple of {spec.group or 8}"
        if quantizing and spec.group is None and self.columns > MAX_ROW:
            return f"the last dimension must be at most {MAX_ROW}"
        return None

    def quantize(self, *, feeds_gemm: bool = False, interleaved: bool = False) -> Source:
        if self.spec.group:
            own = {"GROUP": self.spec.group, "COLUMNS": self.columns if feeds_gemm else 0, "FEEDS_GEMM": feeds_gemm}
            own |= {"CEIL": self.spec.rule == "ceil", "DEPTH": DEPTH["quantize"], "INTERLEAVED": interleaved}
            return self._source("quantize_groups", THREADS, own)
        # A thread holds two vectors of eight values. Past 16 warps it holds up to eight, before more warps are added.
        vectors = self.columns // 8
        threads = 32 * max(min(16, cdiv(vectors, 64)), cdiv(vectors, 256))
        own = {"COLUMNS": self.columns, "FEEDS_GEMM": feeds_gemm, "INTERLEAVED": interleaved}
        return self._source("quantize_rows", threads, own)

    def amax(self) -> Source:
        return self._source("amax", THREADS, {"DEPTH": DEPTH["amax"]})

    def dequantize(self) -> Source:
        cover = self.spec.cover
        own = {
            "GROUP": 8 if cover == "tensor" else self.spec.group or self.columns,
            "COLUMNS": self.columns if cover == "block" else 8,
            "SCALE_ROWS": {"tensor": 0, "block": BLOCK}.get(cover, 1),
            "DEPTH": DEPTH["dequantize"],
        }
        return self._source("dequantize", THREADS, own)

    def _source(self, name: str, threads: int, own: dict[str, int]) -> Source:
        form = self.spec.format
        constants = element_constants(self.dtype, self.spec) | own
        constants |= {"E8M0_SCALES": form.is_mx, "E4M3_SCALES": form.has_tensor_scale}
        return Source.of(f"quantize/{name}.cu", constants, threads=threads, beside_gemms=bool(own.get("FEEDS_GEMM")))


def element_constants(dtype: torch.dtype, spec: Spec | None = None) -> dict[str, bool | int | float]:
    """What elements.cuh needs."""
    element = spec.element if spec else INT8
    return {
        "FLOAT32": dtype == torch.float32,
        "FLOAT16": dtype == torch.float16,
        "BITS": element.bits,
        "EXPONENT_BITS": element.exponent_bits,
        "LARGEST": float(element.largest),
        "MAX_EXPONENT": element.max_exponent,
    }


PADDED_ROWS = 256


def quantize(x: Tensor, spec: Spec) -> Encoded:
    """NaN and inf give a scale that is not finite. A per-tensor scale needs an amax pass first."""
    shape, x = tuple(x.shape), aligned(x.detach())
    rows, columns = matrix_shape(shape)
    parts = {name: x.new_empty(size, dtype=dtype) for name, (size, dtype) in part_types(spec, shape).items()}
    conversion = Conversion(spec, columns, x.dtype)
    kernel = _kernel(Conversion.quantize, conversion, x.device)
    if spec.group is None:
        partials = _partial_amaxes(conversion, x) if spec.cover == "tensor" else None
        scales = x.new_empty((rows, 1), dtype=torch.int32)
        kernel(rows, values=x, codes=parts["codes"], scales=scales, **_partial_fields(partials))
        parts["scales"] = scales if partials is None else scales[:1].clone()
        return Encoded(spec, shape, parts)
    if spec.format.has_tensor_scale:
        parts["tensor_scale"] = tensor_scale(_partial_amaxes(conversion, x).amax(), spec.element).view(torch.int32)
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
            partials = _partial_amaxes(conversion, x) if rows > 1 and spec.cover == "tensor" else None
            scales = x.new_empty(rows, dtype=torch.float32)
            kernel(rows, values=x, codes=codes, scales=scales, **_partial_fields(partials))
        return codes, scales

    return quantize


class ActivationLaunches:
    """What `activation_quantizer` does to one shape of x, as launches that write into one buffer of `nbytes`."""

    def __init__(self, conversion: Conversion, rows: int, device: torch.device, *, interleaved: bool) -> None:
        self._conversion, self._rows = conversion, rows
        self._kernel = _gemm_quantizer(conversion, device, interleaved=interleaved)
        group = conversion.spec.group
        self._scales = (conversion.columns // group, round_up(rows, PADDED_ROWS)) if group else (rows,)
        self._scales_start = round_up(rows * conversion.columns, 256)
        self._scales_end = self._scales_start + 4 * math.prod(self._scales)
        has_amax = rows > 1 and conversion.spec.cover == "tensor"
        self._amax_blocks = _amax_blocks(rows * conversion.columns) if has_amax else 0
        self.nbytes = round_up(self._scales_end + 4 * self._amax_blocks, 256)

    def bound(self, x: Tensor, buffer: Tensor) -> tuple[Tensor, Tensor, list[Callable[[], None]]]:
        """The codes, their scales, and the launches. x is aligned."""
        rows, vectors = self._rows, x.numel() // 8
        codes = buffer[: x.numel()].view(rows, -1)
        scales = buffer[self._scales_start : self._scales_end].view(torch.float32).view(self._scales)
        outputs = {"values": x, "codes": codes, "scales": scales}
        if self._conversion.spec.group:
            blocks = cdiv(vectors, THREADS * DEPTH["quantize"])
            return codes, scales, [self._kernel.bound(blocks, vectors=vectors, tensor_scale=None, **outputs)]
        partials, launches = None, []
        if self._amax_blocks:
            partials = buffer[self._scales_end :][: 4 * self._amax_blocks].view(torch.float32)
            kernel = _kernel(Conversion.amax, self._conversion, x.device)
            launches.append(kernel.bound(len(partials), values=x, partials=partials, vectors=vectors))
        return codes, scales, [*launches, self._kernel.bound(rows, **outputs, **_partial_fields(partials))]


@functools.cache
def _gemm_quantizer(conversion: Conversion, device: torch.device, *, interleaved: bool) -> Function:
    return load(conversion.quantize(feeds_gemm=True, interleaved=interleaved), device)


@functools.cache
def _kernel(source: Callable[[Conversion], Source], conversion: Conversion, device: torch.device) -> Function:
    return load(source(conversion), device)


def _run_flat(kernel: Function, direction: str, values: Tensor, parts: dict[str, Tensor]) -> None:
    vectors = values.numel() // 8
    stored = {name: parts.get(name) for name in ("codes", "scales", "tensor_scale")}
    kernel(cdiv(vectors, THREADS * DEPTH[direction]), values=values, vectors=vectors, **stored)


def _amax_blocks(values: int) -> int:
    return min(MOST_AMAX_BLOCKS, cdiv(values, 8 * THREADS * DEPTH["amax"]))


def _partial_amaxes(conversion: Conversion, x: Tensor) -> Tensor:
    partials = x.new_empty(_amax_blocks(x.numel()), dtype=torch.float32)
    _kernel(Conversion.amax, conversion, x.device)(len(partials), values=x, partials=partials, vectors=x.numel() // 8)
    return partials


def _partial_fields(partials: Tensor | None) -> dict[str, Any]:
    return {"partials": partials, "partial_count": 0 if partials is None else len(partials)}
