"""What transformers does differently while a CUDA graph is captured, and the hooks that it records outputs with."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

HOOKS_HOME = "transformers.utils.output_capturing"


@contextlib.contextmanager
def told_of_capture(*, capturing: bool) -> Iterator[None]:
    """Fixes what transformers believes in this thread, so that a warm-up and its capture take the same path.

    Believing in a capture, it reads no value from the GPU, and so keeps a mask that hides nothing. Hold DEVICE_LOCK.
    """
    home: Any = sys.modules.get("transformers.utils.import_utils")
    stock, thread = getattr(home, "is_cuda_stream_capturing", None), threading.get_ident()
    if stock is None:
        yield
        return
    _BELIEF.update(stock=stock, thread=thread, capturing=capturing)
    home.is_cuda_stream_capturing = _believed
    try:
        yield
    finally:
        home.is_cuda_stream_capturing = stock


_BELIEF: dict[str, Any] = {}


def _believed() -> bool:
    if sys.modules["torch"].compiler.is_compiling():
        return False
    return bool(_BELIEF["capturing"] if threading.get_ident() == _BELIEF["thread"] else _BELIEF["stock"]())


def recorded_output(hook: Callable[..., Any]) -> str | None:
    """For one of the hooks that transformers leaves behind: which output it records, such as "attentions"."""
    if getattr(hook, "__module__", None) != HOOKS_HOME or not inspect.isfunction(hook):
        return None
    key = inspect.getclosurevars(hook).nonlocals.get("key")
    return key if isinstance(key, str) else None


def is_recording(outputs: set[str]) -> bool:
    """Whether the running call has asked for any of these."""
    wanted = sys.modules[HOOKS_HOME]._active_collector.get()
    return wanted is not None and not outputs.isdisjoint(wanted)
