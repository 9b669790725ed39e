"""Launches swiglu.cu. Rows must start on 16 bytes."""

import functools

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source

THREADS = 256


@functools.cache
def source(dtype: torch.dtype) -> Source:
    constants = {"FLOAT16": dtype == torch.float16}
    return Source.of("elementwise/swiglu.cu", constants, threads=THREADS, beside_gemms=True)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Both have the same strides."""
    out = gate.new_empty(gate.shape)
    vectors = out.numel() // 8
    sizes = {"vectors": vectors, "row_vectors": out.shape[1] // 8, "stride": gate.stride(0) // 8}
    kernel = load(source(out.dtype), out.device)
    kernel(cdiv(vectors, THREADS), gate=gate, up=up, out=out, **sizes)
    return out
