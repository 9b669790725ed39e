"""The one exception that thinbit raises on purpose."""

import difflib
from collections.abc import Iterable


class ThinbitError(Exception):
    """A refusal. The message names the layer, file or argument, and says what to do."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or nothing if none is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def first_line(error: BaseException) -> str:
    """Another library's error, cut to what fits inside a one-line message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
