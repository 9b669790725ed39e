"""The memory that the CUDA graphs of training read and write: buffers at fixed addresses, lent out as tensors.

A buffer is free once no tensor refers to it. So autograd, activation checkpointing, `p.grad` and the caller keep
results for as long as they like, and nothing that they hold is overwritten. The first free buffer of a role is always
taken, so each step finds the addresses of the last, and with them its graphs.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinbit.arithmetic import round_up
from thinbit.compat.tensors import storage_handle, storage_users

ALIGNMENT = 512


def unused_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class Place(NamedTuple):
    """Where a tensor lies in a buffer. The offset counts its own elements."""

    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    def view(self, bytes: Tensor) -> Tensor:
        return bytes.view(self.dtype).as_strided(self.shape, self.strides, self.offset)


@dataclass(frozen=True, eq=False)
class Layout:
    """Tensors that live equally long, and so share a buffer."""

    role: Hashable
    """Buffers of one role are of about one size."""
    places: tuple[Place | None, ...]
    nbytes: int

    def views(self, bytes: Tensor) -> list[Any]:
        typed = {dtype: bytes.view(dtype) for dtype in {place.dtype for place in self.places if place}}
        return [place and typed[place.dtype].as_strided(*place[1:]) for place in self.places]


class Buffer:
    def __init__(self, nbytes: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.bytes = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.address, self.nbytes, self.handle = self.bytes.data_ptr(), nbytes, storage_handle(self.bytes)
        self.holds: tuple[torch.dtype, int, int] | None = None
        """The type of its values, their count, and the count with the padding."""

    def lend(self, nbytes: int) -> Tensor:
        """With a version counter of its own, so that a change to one lease is not held against another."""
        return (self.bytes if nbytes == self.nbytes else self.bytes[:nbytes]).data


class Lease(NamedTuple):
    buffer: Buffer
    bytes: Tensor
    layout: Layout

    def tokens(self, shape: Sequence[int]) -> Tensor:
        """The first rows of the one matrix that it holds, with `shape` in place of their count."""
        (place,) = self.layout.places
        assert place is not None
        rows, width = place.shape
        strides = [math.prod(shape[index + 1 :]) * width for index in range(len(shape))]
        self.buffer.holds = (place.dtype, math.prod(shape) * width, rows * width)
        return self.bytes.view(place.dtype).as_strided((*shape, width), (*strides, 1), place.offset)


class Pool:
    """For one stream, on which its graphs run in turn."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.by_address: dict[int, Buffer] = {}
        self._by_role: dict[Hashable, dict[int, Buffer]] = defaultdict(dict)
        """By their handles."""
        self._lent_since_check = False
        unused = Buffer(1, torch.device("cpu"))
        self._users_when_free = storage_users(unused.handle)
        self.recordings: dict[Hashable, Any] = {}
        self.first_graph: Any = None
        """All graphs keep their temporaries in its memory pool."""

    def lease(self, layout: Layout) -> Lease:
        with self.lock:
            buffers = self._by_role[layout.role]
            index = [*map(storage_users, buffers), self._users_when_free].index(self._users_when_free)
            if index == len(buffers) or (buffer := [*buffers.values()][index]).nbytes < layout.nbytes:
                buffer = self._allocate(layout, index)
            self._lent_since_check = True
            buffer.holds = (torch.uint8, layout.nbytes, layout.nbytes)
            return Lease(buffer, buffer.lend(layout.nbytes), layout)

    def _allocate(self, layout: Layout, index: int) -> Buffer:
        """A new address means new graphs, so a buffer that has to grow takes room for the next size too."""
        others, nbytes = [*self._by_role[layout.role].values()], layout.nbytes
        self._by_role[layout.role].clear()
        try:
            if index < len(others):
                del self.by_address[others.pop(index).address]
                nbytes = round_up(nbytes * 9 // 8, ALIGNMENT)
            others.insert(index, buffer := Buffer(nbytes, self.device))
        finally:
            self._by_role[layout.role] = {each.handle: each for each in others}
        self.by_address[buffer.address] = buffer
        return buffer

    def make_room(self) -> None:
        """Lets the free buffers go if they hold more than the device has left. Their graphs are then captured again."""
        with self.lock:
            if not self._lent_since_check:
                return
            self._lent_since_check = False
            free = [each for each in self.by_address.values() if storage_users(each.handle) == self._users_when_free]
            if sum(each.nbytes for each in free) > unused_bytes(self.device):
                for each in free:
                    del self.by_address[each.address]
                for buffers in self._by_role.values():
                    for each in free:
                        buffers.pop(each.handle, None)

    def settle(self, x: Tensor) -> Tensor:
        """Makes the padding of a matrix that `adopt` gave count as part of it."""
        self.by_address[x.data_ptr()].holds = (x.dtype, x.numel(), x.numel())
        return x

    def adopt(self, x: Tensor, rows: int = 0) -> Tensor:
        """x at the start of a buffer. It is copied unless it is there.

        Given `rows`, the result is a matrix of that many. A copy is padded with zeros, and otherwise the padding is
        what the graph that wrote x made of zeros.
        """
        shape = (rows, x.shape[-1]) if rows else x.shape
        holds = (x.dtype, x.numel(), math.prod(shape))
        buffer = self.by_address.get(x.data_ptr())
        if buffer and buffer.holds == holds and x.is_contiguous():
            return x.as_strided(shape, (shape[1], 1)) if rows else x
        role = (x.shape[-1] if x.dim() > 1 else "vector", x.dtype)
        lease = self.lease(Layout(role, (), round_up(max(1, holds[2] * x.element_size()), ALIGNMENT)))
        lease.buffer.holds, flat = holds, lease.bytes.view(x.dtype)[: holds[2]]
        flat[: holds[1]].view(x.shape).copy_(x)
        if holds[1] < holds[2]:
            flat[holds[1] :].zero_()
        return flat.view(shape)
