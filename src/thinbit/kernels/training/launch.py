"""Launching a training kernel, compiled once for each set of dtypes and constants."""

import functools
from typing import Any

import torch
from torch import Tensor

from thinbit.kernels.cuda.common import Launcher

RESIDENT_PROGRAMS = 1056
"""Eight for each of an H100's multiprocessors: the grid of kernels whose programs take several jobs."""


def launch(kernel: Any, grid: tuple[int, int], *arguments: Tensor | int | None, **constants: object) -> None:
    """An empty tensor counts as absent, and fp8 codes arrive as bytes."""
    given = [_argument(each) if isinstance(each, Tensor) else each for each in arguments]
    tensors = [each for each in given if isinstance(each, Tensor)]
    dtypes = tuple([each.dtype if isinstance(each, Tensor) else None for each in given])
    with torch.cuda.device_of(tensors[0]):
        _launcher(kernel, tensors[0].device, dtypes, **constants)(grid, *given)


def _argument(tensor: Tensor) -> Tensor | None:
    if not tensor.numel():
        return None
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


@functools.cache
def _launcher(kernel: Any, device: torch.device, dtypes: object, **constants: object) -> Launcher:
    return Launcher(kernel, **constants)
