"""Launches swiglu.cu. Rows must start on 16 bytes."""

import functools
import struct

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.jit.launch import address, load
from thinbit.kernels.jit.source import Source

ARGUMENTS = struct.Struct("3Q3I4x")
THREADS = 256


@functools.cache
def source(dtype: torch.dtype) -> Source:
    constants = {"FLOAT16": dtype == torch.float16}
    return Source.of("elementwise/swiglu.cu", constants, threads=THREADS, beside_products=True)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Both have the same strides."""
    out = gate.new_empty(gate.shape)
    vectors = out.numel() // 8
    sizes = (vectors, out.shape[1] // 8, gate.stride(0) // 8)
    kernel = load(source(out.dtype), out.device, ARGUMENTS)
    kernel(cdiv(vectors, THREADS), *map(address, (gate, up, out)), *sizes)
    return out
