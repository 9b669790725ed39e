"""Which formats the quantize and dequantize kernels support, and each kernel's source."""

from dataclasses import dataclass

import torch

from thinbit.arithmetic import cdiv
from thinbit.formats.elements import E2M1, E2M3, E3M2, FP8_ELEMENTS, INT8
from thinbit.formats.schemes import BLOCK, Spec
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

    @property
    def oldest_gpu(self) -> tuple[int, int]:
        """Converting to and from fp8 came with compute capability 8.9."""
        form = self.spec.format
        return (8, 9) if form.element in FP8_ELEMENTS or form.has_tensor_scale else (8, 0)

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
            own |= {"CEIL": self.spec.rule == "ceil", "DEPTH": DEPTH["quantize"]}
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
