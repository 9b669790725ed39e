"""Launches add_norm.cu. Rows must start on 16 bytes."""

import functools

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source

MAX_COLUMNS = 1 << 15


@functools.cache
def source(columns: int, dtype: torch.dtype) -> Source:
    threads = 32 * min(32, cdiv(columns, 512))
    constants = {"FLOAT16": dtype == torch.float16, "COLUMNS": columns}
    return Source.of("elementwise/add_norm.cu", constants, threads=threads, beside_gemms=True)


def add_norm(hidden: Tensor, y: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    """Adds `y` to `hidden` in place, and returns the RMSNorm of that."""
    x = torch.empty_like(hidden)
    kernel = load(source(x.shape[1], x.dtype), x.device)
    kernel(len(x), hidden=hidden, y=y, weight=weight, x=x, epsilon=epsilon)
    return x
