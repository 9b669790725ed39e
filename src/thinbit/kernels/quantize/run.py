"""The quantize and dequantize kernels: their formats, sources and launches. A CUDA graph can capture all of them."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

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
        if self.spec.cover == "tensor":
            own = {"FEEDS_GEMM": feeds_gemm, "INTERLEAVED": interleaved, "DEPTH": DEPTH["amax"]}
            return self._source("quantize_tensor", THREADS, own, cooperative=True)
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

    def _source(self, name: str, threads: int, own: dict[str, int], *, cooperative: bool = False) -> Source:
        form = self.spec.format
        constants = element_constants(self.dtype, self.spec) | own
        constants |= {"E8M0_SCALES": form.is_mx, "E4M3_SCALES": form.has_tensor_scale}
        file, feeds_gemm = f"quantize/{name}.cu", bool(own.get("FEEDS_GEMM"))
        return Source.of(file, constants, threads=threads, beside_gemms=feeds_gemm, cooperative=cooperative)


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
    """NaN and inf give a scale that is not finite."""
    shape, x = tuple(x.shape), aligned(x.detach())
    columns = matrix_shape(shape)[1]
    parts = {name: x.new_empty(size, dtype=dtype) for name, (size, dtype) in part_types(spec, shape).items()}
    conversion = Conversion(spec, columns, x.dtype)
    kernel = _kernel(Conversion.quantize, conversion, x.device)
    if spec.group is None:
        _run_ungrouped(kernel, spec, x, parts["codes"], parts["scales"])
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
            scales = x.new_empty(rows, dtype=torch.float32)
            _run_ungrouped(kernel, spec, x, codes, scales)
        return codes, scales

    return quantize


class ActivationLaunches:
    """What `activation_quantizer` does to one shape of x, as a launch that writes into one buffer of `nbytes`."""

    def __init__(self, conversion: Conversion, rows: int, device: torch.device, *, interleaved: bool) -> None:
        if rows == 1 and conversion.spec.cover == "tensor":  # the same scale, from a kernel that starts early
            conversion = replace(conversion, spec=replace(conversion.spec, cover="row"))
        self._conversion, self._rows = conversion, rows
        self._kernel = _gemm_quantizer(conversion, device, interleaved=interleaved)
        group = conversion.spec.group
        self._scales = (conversion.columns // group, round_up(rows, PADDED_ROWS)) if group else (rows,)
        self._scales_start = round_up(rows * conversion.columns, 256)
        self._scales_end = self._scales_start + 4 * math.prod(self._scales)
        by_tensor = conversion.spec.cover == "tensor"
        self._amax_blocks = _amax_blocks(self._kernel, rows * conversion.columns) if by_tensor else 0
        self.nbytes = round_up(self._scales_end + 4 * self._amax_blocks, 256)

    def bound(self, x: Tensor, buffer: Tensor) -> tuple[Tensor, Tensor, Callable[[], None]]:
        """The codes, their scales, and the launch. x is aligned."""
        rows, vectors = self._rows, x.numel() // 8
        codes = buffer[: x.numel()].view(rows, -1)
        scales = buffer[self._scales_start : self._scales_end].view(torch.float32).view(self._scales)
        outputs = {"values": x, "codes": codes, "scales": scales}
        if self._conversion.spec.group:
            blocks = cdiv(vectors, THREADS * DEPTH["quantize"])
            return codes, scales, self._kernel.bound(blocks, vectors=vectors, tensor_scale=None, **outputs)
        if not self._amax_blocks:
            return codes, scales, self._kernel.bound(rows, **outputs)
        fields = {"partials": buffer[self._scales_end :], "vectors": vectors, "scale_count": rows}
        return codes, scales, self._kernel.bound(self._amax_blocks, **outputs, **fields)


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


def _run_ungrouped(kernel: Function, spec: Spec, x: Tensor, codes: Tensor, scales: Tensor) -> None:
    if spec.cover != "tensor":
        kernel(scales.numel(), values=x, codes=codes, scales=scales)
        return
    partials = x.new_empty(_amax_blocks(kernel, x.numel()), dtype=torch.float32)
    sizes = {"vectors": x.numel() // 8, "scale_count": scales.numel()}
    kernel(len(partials), values=x, codes=codes, scales=scales, partials=partials, **sizes)


def _amax_blocks(kernel: Function, values: int) -> int:
    """As many as the GPU holds at once, at most. Each gives a partial result."""
    return min(kernel.resident_clusters, cdiv(values, 8 * THREADS * DEPTH["amax"]))


def _amax(conversion: Conversion, x: Tensor) -> Tensor:
    kernel = _kernel(Conversion.amax, conversion, x.device)
    partials = x.new_empty(_amax_blocks(kernel, x.numel()), dtype=torch.float32)
    kernel(len(partials), values=x, partials=partials, vectors=x.numel() // 8)
    return partials.amax()
