"""Capturing CUDA graphs, so that the GPU does not wait for Python when work is repeated."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator

import torch

from thinbit.measure.device import DEVICE_LOCK

IDLE_BYTES = 2 << 30
"""More unused memory than this in the allocator's cache is released before a capture."""


def run_and_capture(
    call: Callable[[], object], device: torch.device, beside: torch.cuda.CUDAGraph | None = None
) -> torch.cuda.CUDAGraph:
    """`call` takes effect once. That run also compiles its kernels, which Triton cannot do during a capture.

    The graph shares its memory pool with `beside`, so the two must not run at once.
    """
    with on_capture_stream(device):
        call()
        return capture_graph(call, beside)


@contextlib.contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """Runs the block on the stream that graphs are captured on, in order with the current stream's work."""
    with DEVICE_LOCK:
        stream, current = _capture_stream(device), torch.cuda.current_stream(device)
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            current.wait_stream(stream)


def capture_graph(
    call: Callable[[], object], beside: torch.cuda.CUDAGraph | None = None, *, release: bool = True
) -> torch.cuda.CUDAGraph:
    """Call it inside `on_capture_stream`. Without `release`, the caller sees to `release_idle_memory`."""
    if release:
        release_idle_memory()
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    graph.capture_begin(pool=beside.pool() if beside else None, capture_error_mode="thread_local")
    gc.disable()  # destroying another graph would break the capture
    try:
        call()
    finally:
        if collecting:
            gc.enable()
        graph.capture_end()
    return graph


def release_idle_memory(limit: float = IDLE_BYTES) -> None:
    """Each earlier graph left its memory behind, and during a capture the allocator cannot take that back."""
    idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if idle > min(limit, torch.cuda.mem_get_info()[0]):
        torch.cuda.empty_cache()


@contextlib.contextmanager
def waiting_refused() -> Iterator[None]:
    """Raises where the host would sync with the GPU. Finding that out by a failed capture breaks torch's generator."""
    with DEVICE_LOCK:  # the mode holds for all threads
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
