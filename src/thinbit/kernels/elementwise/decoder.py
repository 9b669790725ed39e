"""What a decoder does between its GEMMs: add_norm.cu and swiglu.cu. Rows must start on 16 bytes."""

import functools

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source

MAX_COLUMNS = 1 << 15


@functools.cache
def add_norm_source(columns: int, dtype: torch.dtype) -> Source:
    threads = 32 * min(32, cdiv(columns, 512))
    constants = {"FLOAT16": dtype == torch.float16, "COLUMNS": columns}
    return Source.of("elementwise/add_norm.cu", constants, threads=threads, beside_gemms=True)


def add_norm(hidden: Tensor, y: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    """Adds `y` to `hidden` in place, and returns the RMSNorm of that."""
    x = torch.empty_like(hidden)
    kernel = load(add_norm_source(x.shape[1], x.dtype), x.device)
    kernel(len(x), hidden=hidden, y=y, weight=weight, x=x, epsilon=epsilon)
    return x


THREADS = 256


@functools.cache
def swiglu_source(dtype: torch.dtype) -> Source:
    constants = {"FLOAT16": dtype == torch.float16}
    return Source.of("elementwise/swiglu.cu", constants, threads=THREADS, beside_gemms=True)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Both have the same strides."""
    out = gate.new_empty(gate.shape)
    vectors = out.numel() // 8
    sizes = {"vectors": vectors, "row_vectors": out.shape[1] // 8, "stride": gate.stride(0) // 8}
    kernel = load(swiglu_source(out.dtype), out.device)
    kernel(cdiv(vectors, THREADS), gate=gate, up=up, out=out, **sizes)
    return out
