"""Running a function of pooled tensors as a CUDA graph, with its results in the pool too.

A graph is kept under the addresses of all that it reads and writes, so it is right whenever those recur. The first run
for some shapes is not captured. It compiles the kernels, and shows which allocations become results, so that a capture
can place those in the pool and copy nothing.
"""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinbit.arithmetic import round_up
from thinbit.compat.aten import raw_stream
from thinbit.kernels.allocation import allocating_with
from thinbit.measure.graphs import IDLE_BYTES, capture_graph, on_capture_stream, release_idle_memory
from thinbit.train.pool import ALIGNMENT, Layout, Lease, Place, Pool

Results = list[tuple[Hashable, Sequence[Tensor | None]]]
"""Groups of tensors that live equally long, each after its role in the pool."""
Function = Callable[..., Results]
MAX_GRAPHS, MAX_RECORDINGS = 128, 1024
"""For one block, and for one pool. The oldest makes room."""
_POOLS: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()


class Recording(NamedTuple):
    layouts: tuple[Layout, ...]
    placed: dict[int, tuple[int, int]]
    """By an allocation's turn: its group, and its first byte there."""


class Graphs:
    """Those of one block. Blocks on one stream share a pool, which goes when the last of them does."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, Any] = {}
        self._pools: dict[Hashable, Pool] = {}

    def pool_of(self, like: Tensor) -> Pool:
        key = (like.device, like.is_cuda and raw_stream(like.device.index))
        if key not in self._pools:
            self._pools[key] = _POOLS.setdefault(key, Pool(like.device))
        return self._pools[key]

    def make_room(self) -> None:
        """For work that does not replay."""
        for pool in self._pools.values():
            pool.make_room()

    def run(
        self, pool: Pool, name: Hashable, function: Function, inputs: Sequence[Any], weights: Sequence[Tensor]
    ) -> list[Lease]:
        """`name` stands for all that the function depends on, but for tensors. It reads `weights` where they are."""
        kinds = (*[each is None or (each.shape, each.dtype) for each in inputs], *[each.dtype for each in weights])
        signature = (name, kinds, threading.get_ident())  # cuBLAS and cuDNN start anew in each thread
        with pool.lock:
            recording = pool.recordings.get(signature)
            if recording is None:
                return _first_run(pool, signature, function, inputs)
            leases = [pool.lease(layout) for layout in recording.layouts]
            read = [each.data_ptr() for each in (*inputs, *weights) if each is not None]
            key = (recording.layouts, *read, *[lease.buffer.address for lease in leases])
            graph = self._graphs.pop(key, None) or capture(pool, _in_place(pool, function, inputs, recording, leases))
            self._graphs[key] = graph
            if len(self._graphs) > MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            graph.replay()
            return leases


def capture(pool: Pool, call: Callable[[], None]) -> Any:
    with on_capture_stream(pool.device):
        graph = capture_graph(call, pool.first_graph, release=False)
    pool.first_graph = pool.first_graph or graph
    return graph


def warm_up(pool: Pool, call: Callable[[], Results]) -> Results:
    with on_capture_stream(pool.device):
        release_idle_memory(math.inf if pool.first_graph else IDLE_BYTES)
        return call()


def _first_run(pool: Pool, signature: Hashable, function: Function, inputs: Sequence[Any]) -> list[Lease]:
    allocations: list[Tensor] = []

    def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        allocations.append(like.new_empty(shape, dtype=dtype))
        return allocations[-1]

    with allocating_with(allocate):
        results = warm_up(pool, lambda: function(*inputs))
    recording = _lay_out(results, allocations)
    allocations.clear()
    leases = [pool.lease(layout) for layout in recording.layouts]
    _copy_missing(results, recording, [lease.bytes for lease in leases])
    pool.recordings[signature] = recording
    if len(pool.recordings) > MAX_RECORDINGS:
        del pool.recordings[next(iter(pool.recordings))]
    return leases


def _lay_out(results: Results, allocations: list[Tensor]) -> Recording:
    turns = {each.data_ptr(): turn for turn, each in enumerate(allocations) if each.numel()}
    layouts, placed = [], dict[int, tuple[int, int]]()
    for group, (role, tensors) in enumerate(results):
        places, end = list[Place | None](), 0
        for tensor in tensors:
            if tensor is None:
                places.append(None)
                continue
            turn, size = turns.get(tensor.untyped_storage().data_ptr()), tensor.element_size()
            if turn is not None and turn not in placed:
                placed[turn] = (group, end)
                end += round_up(allocations[turn].nbytes, ALIGNMENT)
            if turn is not None and placed[turn][0] == group:
                offset = placed[turn][1] // size + int(tensor.storage_offset())
                places.append(Place(tensor.dtype, tensor.shape, tensor.stride(), offset))
            else:  # a library allocated it, or another group holds it
                places.append(
                    Place(tensor.dtype, tensor.shape, torch.empty(tensor.shape, device="meta").stride(), end // size)
                )
                end += round_up(tensor.nbytes, ALIGNMENT)
        layouts.append(Layout(role, tuple(places), max(end, ALIGNMENT)))
    return Recording(tuple(layouts), placed)


def _in_place(
    pool: Pool, function: Function, inputs: Sequence[Any], recording: Recording, leases: list[Lease]
) -> Callable[[], None]:
    """The work to capture. It refers to buffers and not to tensors, and so keeps none of them from being free."""
    sources = [
        None if each is None else (pool.by_address[each.data_ptr()], Place(each.dtype, each.shape, each.stride(), 0))
        for each in inputs
    ]
    targets = [lease.buffer for lease in leases]

    def call() -> None:
        turns = itertools.count()

        def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            if (where := recording.placed.get(next(turns))) is None:
                return like.new_empty(shape, dtype=dtype)
            return targets[where[0]].bytes[where[1] :].view(dtype)[: torch.Size(shape).numel()].view(shape)

        with allocating_with(allocate):
            results = function(*[None if each is None else each[1].view(each[0].bytes) for each in sources])
        _copy_missing(results, recording, [buffer.bytes for buffer in targets])

    return call


def _copy_missing(results: Results, recording: Recording, buffers: list[Tensor]) -> None:
    for (_, tensors), layout, bytes in zip(results, recording.layouts, buffers, strict=True):
        for tensor, view in zip(tensors, layout.views(bytes), strict=True):
            if tensor is not None and tensor.data_ptr() != view.data_ptr():
                view.copy_(tensor)
