"""Progress bars, drawn on stderr when it is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def bar(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Yields a function that advances the bar, by one or by an amount. Without a total, it only shows work."""
    if sys.stderr is None or not sys.stderr.isatty():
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
