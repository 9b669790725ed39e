"""Where the training kernels' results are allocated. A CUDA graph's capture can place them in memory of its own."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

Allocator = Callable[[Tensor, Sequence[int], torch.dtype], Tensor]


class _Current(threading.local):
    allocator: Allocator | None = None


_CURRENT = _Current()


def empty(like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor on the device of `like`, which also gives the defaults."""
    shape = like.shape if shape is None else shape
    if _CURRENT.allocator:
        return _CURRENT.allocator(like, shape, dtype or like.dtype)
    return like.new_empty(shape, dtype=dtype)


@contextlib.contextmanager
def allocating_with(allocator: Allocator) -> Iterator[None]:
    before, _CURRENT.allocator = _CURRENT.allocator, allocator
    try:
        yield
    finally:
        _CURRENT.allocator = before
