"""The one exception that thinbit raises on purpose."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

QUOTED_CHARACTERS = 240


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
    line = lines[0].rstrip(".") if lines else type(error).__name__
    return line if len(line) <= QUOTED_CHARACTERS else f"{line[:QUOTED_CHARACTERS]}..."


@contextmanager
def explained(fault: str, advice: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns another library's errors of these kinds, or else of any kind, into a refusal that quotes them."""
    caught = kinds or (Exception,)
    try:
        yield
    except ThinbitError:
        raise
    except caught as error:
        raise ThinbitError(f"{fault} ({first_line(error)}). {advice}") from error


@contextmanager
def located(place: object) -> Iterator[None]:
    """Puts the file, argument or component in front of a refusal."""
    try:
        yield
    except ThinbitError as error:
        raise ThinbitError(f"{place}: {error}") from error


@contextmanager
def refusing(fault: str, advice: str) -> Iterator[None]:
    """Turns a failure of the user's own code, such as a model or a chat template, into a refusal."""
    try:
        yield
    except (ThinbitError, OSError, MemoryError):
        raise
    except Exception as error:
        raise ThinbitError(f"{fault} ({type(error).__name__}: {first_line(error)}). {advice}") from error


def is_out_of_memory(error: BaseException | None) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or "CPUAllocator" in str(error)


def check_version(place: object, found: object, known: int) -> None:
    """Refuses something stored in another version of its format."""
    if found != known:
        newer = isinstance(found, int) and found > known
        advice = "Upgrade thinbit to read it." if newer else f"It must be the number {known}."
        raise ThinbitError(f"{place}: has format version {found!r}. {advice}")


def some(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def listing(faults: Mapping[str, Sequence[str]]) -> str:
    """Some of the names that have each fault."""
    return "; ".join(f"{some(names)} ({fault})" for fault, names in faults.items())
