"""Launching a training kernel, compiled once for each set of dtypes and constants."""

import functools
from typing import Any

import torch
from torch import Tensor

from thinbit.kernels.gemm.triton.common import Launcher

RESIDENT_PROGRAMS = 1056
"""Eight for each of an H100's multiprocessors: the grid of kernels whose programs take several jobs."""


def launch(kernel: Any, grid: tuple[int, int], *arguments: Tensor | int | None, **constants: object) -> None:
    """An empty tensor counts as absent, and fp8 codes arrive as bytes."""
    given: list[Tensor | int | None] = []
    dtypes: list[torch.dtype | None] = []
    for each in arguments:
        dtype = None
        if isinstance(each, Tensor):
            if not each.numel():
                each = None
            elif (dtype := each.dtype).itemsize == 1:
                each = each.view(torch.uint8)
        given.append(each)
        dtypes.append(dtype)
    first = given[0]
    assert isinstance(first, Tensor)
    with torch.cuda.device_of(first):
        _launcher(kernel, first.device, tuple(dtypes), **constants)(grid, *given)


@functools.cache
def _launcher(kernel: Any, device: torch.device, dtypes: object, **constants: object) -> Launcher:
    return Launcher(kernel, **constants)
