"""Launches sort_rows.cu."""

import functools

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, round_up
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source

BAND = 4
"""The count of groups is a multiple of this."""
BLOCK_ROWS, MAX_BLOCKS = 2048, 64


@functools.cache
def sort_source(experts: int) -> Source:
    return Source.of("gemm/sm90/grouped/sort_rows.cu", {"EXPERTS": experts}, threads=1024, beside_gemms=True)


def sorted_rows(ids: Tensor, experts: int, slots: int) -> tuple[Tensor, Tensor]:
    """The rows by expert, and as many groups as any routing could need."""
    rows = len(ids)
    count = round_up(min(rows, rows // slots + experts + 1), BAND)
    order, groups = ids.new_empty(rows, dtype=torch.int32), ids.new_empty((count, 4), dtype=torch.int32)
    kernel = load(sort_source(experts), ids.device)
    blocks = min(cdiv(rows, BLOCK_ROWS), MAX_BLOCKS)
    kernel(blocks, ids=ids, order=order, groups=groups, rows=rows, slots=slots, group_count=count)
    return order, groups
