"""Progress on stderr: bars if it is a terminal, and otherwise lines, where a command asks for those."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_log: ContextVar[Callable[[str], None] | None] = ContextVar("log", default=None)


@contextmanager
def logging_stages(start: float) -> Iterator[None]:
    """Without a terminal, each stage prints a line when it begins, with the seconds since `start`."""
    last = ""

    def log(description: str) -> None:
        nonlocal last
        if description != last:
            print(f"[{time.monotonic() - start:4.0f} s] {description}", file=sys.stderr, flush=True)
        last = description

    with _logging(log if sys.stderr else None):
        yield


@contextmanager
def _logging(log: Callable[[str], None] | None) -> Iterator[None]:
    token = _log.set(log)
    try:
        yield
    finally:
        _log.reset(token)


@contextmanager
def bar(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Yields a function that advances the bar, by one or by an amount. Without a total, it only shows work."""
    if sys.stderr is None or not sys.stderr.isatty():
        if log := _log.get():
            log(description)
        with _logging(None):  # a stage's own parts get no lines
            yield lambda amount=1: None
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
    # The drawing thread competes with whatever is being timed, so it wakes rarely.
    with Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=1, redirect_stdout=False
    ) as display:
        task = display.add_task(description, total=total)
        yield lambda amount=1: display.advance(task, amount)
