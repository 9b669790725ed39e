"""Lists of the CPU's kernels, each of which runs as one native call. One that is kept is a CPU's CUDA graph."""

import collections
import ctypes
import functools
import math
import mmap
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinbit.arithmetic import round_up
from thinbit.kernels.jit import host, threads

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.uint8: 3}
"""As simd.h numbers them. Bytes are E4M3."""
HUGE_PAGE = 2 << 20
NO_ARRAY = {"data": None, "stride": 0, "type": 0}


def with_huge_pages(tensor: Tensor) -> Tensor:
    """For a new tensor. A large one is fresh from the system, and small pages' faults cost as much as a short GEMM."""
    if tensor.nbytes >= 2 * HUGE_PAGE and sys.platform == "linux":
        start = round_up(tensor.data_ptr(), mmap.PAGESIZE)
        size = tensor.data_ptr() + tensor.nbytes - start
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


_libc = functools.cache(functools.partial(ctypes.CDLL, None))


def array(tensor: Tensor | None) -> dict[str, Any]:
    """simd.h's `Array`. A vector is the same for every row."""
    if tensor is None:
        return NO_ARRAY
    return {"data": tensor, "stride": tensor.stride(-2) if tensor.dim() > 1 else 0, "type": TYPES[tensor.dtype]}


class Program:
    """It keeps no tensor alive, except those from `empty`."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], object]] = []
        self._operations: list[bytes] = []
        self._arguments = bytearray()
        self._buffers: list[Tensor] = []
        self._free: dict[int, list[Tensor]] = collections.defaultdict(list)
        self._released: list[Tensor] = []
        """Operations that run beside the next one may still use these."""

    def add(
        self, function: host.Function, tasks: int, /, *, joins: bool = False, reads: Tensor | None = None, **fields: Any
    ) -> None:
        """One that `joins` may run beside the operation before it. Idle threads prefetch what the next one `reads`."""
        header = {"function": function.address, "arguments": len(self._arguments), "tasks": tasks, "joins": joins}
        header |= (
            {"weights": 0, "weight_bytes": 0}
            if reads is None
            else {"weights": reads.data_ptr(), "weight_bytes": reads.nbytes}
        )
        self._operations.append(threads.operation().pack(header))
        self._arguments += function.arguments.pack(fields)
        while self._released and not joins:
            buffer = self._released.pop()
            self._free[len(buffer)].append(buffer)

    def add_python(self, call: Callable[..., object], *tensors: Tensor) -> None:
        """Adds `call(*tensors)` between two native calls."""
        self.split()
        self._calls.append(functools.partial(call, *map(_alias, tensors)))

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Once the tensor is gone, later operations get its memory. So a whole pass stays in the cache."""
        size = math.prod(shape) * dtype.itemsize
        free = self._free[round_up(size, 64)]
        if not free:
            self._buffers.append(torch.empty(round_up(size, 64), dtype=torch.uint8, device="cpu"))
        buffer = free.pop() if free else self._buffers[-1]
        view = buffer.numpy()[:size]
        weakref.finalize(view, self._released.append, buffer)
        return torch.from_numpy(view).view(dtype).view(shape)

    def run(self) -> None:
        self.split()
        for call in self._calls:
            call()

    def as_function(self, *tensors: Tensor) -> Callable[..., None]:
        """For one native call: a function that runs it on other tensors of the same shapes, at little cost to the host.

        Every tensor that the operations use is among `tensors`, at an address of its own, or comes from `empty`.
        """
        count, operations = len(self._operations), b"".join(self._operations)
        words = np.frombuffer(operations + self._arguments, np.uint64)
        sizes = [len(buffer) for buffer in self._buffers]
        addresses = np.array([each.data_ptr() for each in (*tensors, *self._buffers)], np.uint64)
        places, sources = (each.tolist() for each in np.nonzero(words[:, None] == addresses))

        def run(*others: Tensor) -> None:
            buffers = [with_huge_pages(torch.empty(size, dtype=torch.uint8, device="cpu")) for size in sizes]
            new, own = [each.data_ptr() for each in (*others, *buffers)], words.copy()
            own[places] = [new[source] for source in sources]
            packed = own.tobytes()
            threads.run(packed, count, packed[len(operations) :])

        return run

    def split(self) -> None:
        """Ends a native call. Python handles Ctrl-C only between those."""
        if self._operations:
            native = functools.partial(
                threads.run, b"".join(self._operations), len(self._operations), bytes(self._arguments)
            )
            self._calls.append(native)
            self._operations, self._arguments = [], bytearray()


def _alias(tensor: Tensor) -> Tensor:
    """It does not hold on to the memory, so `empty` can give that out again."""
    items = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = (ctypes.c_char * (items * tensor.itemsize)).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())
