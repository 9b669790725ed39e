"""Unmerged LoRA adapters for the few rows of a decoding step, in two kernels for all the layers that share an input."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source

THREADS = 512


class Adapter(NamedTuple):
    """It adds scaling * x @ a.T @ b.T. Both matrices may be of a wider type than the model."""

    a: Tensor
    b: Tensor
    scaling: float


def takes(adapters: Sequence[Adapter], dtype: torch.dtype) -> bool:
    matrices = [matrix for adapter in adapters for matrix in adapter[:2]]
    dense = all(each.is_contiguous() and each.data_ptr() % 8 == 0 for each in matrices)
    return dense and {each.dtype for each in matrices} in ({dtype}, {torch.float32})


@functools.cache
def sources(count: int, inputs: int, dtype: torch.dtype, *, wide: bool) -> list[Source]:
    constants = {"COUNT": count, "TURNS": cdiv(inputs, 2 * THREADS), "FLOAT16": dtype == torch.float16, "WIDE": wide}
    files = ("gemm/lora/shrink.cu", "gemm/lora/expand.cu")
    return [Source.of(file, constants, threads=THREADS, beside_gemms=True) for file in files]


def add(adapters: Sequence[tuple[int, Adapter]], x: Tensor, y: Tensor) -> None:
    """Each adapter comes with its first column of y."""
    starts = [*itertools.accumulate((len(adapter.a) for _, adapter in adapters), initial=0)]
    fields = [
        {"a": a, "b": b, "first_rank": start, "rank": len(a), "first_column": column, "outputs": len(b), "scaling": by}
        for start, (column, (a, b, by)) in zip(starts, adapters, strict=False)
    ]
    (rows, inputs), outputs, ranks = x.shape, y.shape[1], starts[-1]
    tensors = {"x": x, "low_rank": x.new_empty((rows, ranks), dtype=torch.float32), "y": y}
    sizes = {"inputs": inputs, "outputs": outputs, "ranks": ranks, "y_stride": y.stride(0)}
    kernels = sources(len(adapters), inputs, x.dtype, wide=adapters[0][1].a.dtype == torch.float32)
    for source, blocks in zip(kernels, (ranks, cdiv(outputs, THREADS // 4)), strict=True):
        load(source, x.device)(rows * blocks, adapters=fields, **tensors, **sizes)
