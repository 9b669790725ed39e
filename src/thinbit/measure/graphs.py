"""Capturing GPU work, so that the GPU does not wait for Python when it is repeated."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator

import torch

from thinbit.measure.timing import capture_stream, make_room_for_capture

_CAPTURING = threading.Lock()


def run_and_capture(
    call: Callable[[], object], device: torch.device, beside: torch.cuda.CUDAGraph | None = None
) -> torch.cuda.CUDAGraph:
    """`call` takes effect once. That run also compiles its kernels, which Triton cannot do during a capture.

    The graph shares the memory of its temporaries with `beside`, so the two must not run at once.
    """
    with _CAPTURING:
        stream, current, graph = capture_stream(device), torch.cuda.current_stream(device), torch.cuda.CUDAGraph()
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                call()
                make_room_for_capture()
                graph.capture_begin(pool=beside.pool() if beside else None, capture_error_mode="thread_local")
                try:
                    call()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(stream)
    return graph


@contextlib.contextmanager
def waiting_refused() -> Iterator[None]:
    """Raises where the host would wait for the GPU. Finding that out by a failed capture breaks torch's generator."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
