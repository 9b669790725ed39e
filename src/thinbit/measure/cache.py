"""Timings on disk: one JSON file per environment and shape, updated after every measurement."""

import contextlib
import functools
import hashlib
import json
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock

from thinbit.errors import ThinbitError, explained, first_line
from thinbit.files import read_json, write_bytes, write_json

VERSION = 1
PATTERN, CALIBRATIONS = "timings-*.json", "calibration-*.bin"
CHECKSUM_BYTES = hashlib.sha256().digest_size
QUIET_SECONDS = 20.0
"""A longer wait for another process is announced."""


@dataclass(frozen=True, order=True)
class Shape:
    """One GEMM: `rows` x `in_features` activations against a weight of `out_features` rows."""

    in_features: int
    out_features: int
    rows: int
    dtype: str
    bias: bool
    transposed: bool = False
    """The float weight is stored as [in, out], as in GPT-2, which changes its speed."""
    experts: int = 0
    """Above 0, this is a whole layer of experts, and the sizes are those of its first GEMM."""
    chosen: int = 0
    """Experts for each row."""
    implementation: str = ""
    """The epilogue of a fused GEMM. Or the experts' class, and what transformers runs their float weights with."""


@dataclass(frozen=True)
class Timing:
    """A candidate's time, or why it has none."""

    scheme: str
    kernel: str
    microseconds: float | None = None
    refusal: str | None = None
    retry: bool = False
    """The refusal is an error that may pass, such as a lack of memory. It is kept to be shown, not to be trusted."""


@dataclass(frozen=True)
class Entry:
    environment: dict[str, str]
    shape: Shape
    timings: list[Timing]


def folder() -> Path:
    if chosen := os.environ.get("THINBIT_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "thinbit"


def read_checked(path: Path) -> bytes | None:
    """What `write_checked` wrote. None if the file is missing or damaged."""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content[:CHECKSUM_BYTES] == hashlib.sha256(memoryview(content)[CHECKSUM_BYTES:]).digest():
            return content[CHECKSUM_BYTES:]
    return None


def write_checked(path: Path, content: bytes) -> None:
    """The file starts with the checksum of the rest. A cache that cannot be written costs only time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, hashlib.sha256(content).digest() + content)


@functools.cache
def source_digest(*patterns: str) -> str:
    """Changes with any of thinbit's own files that match, so that what older code cached is not trusted."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in package.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


class Cache:
    """The timings of one environment. Several processes may share it: they take turns to measure."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = dict(environment)
        self.folder = folder()
        self.write_error: str | None = None
        """Why timings could not be kept, if they could not."""

    def find(self, shape: Shape, scheme: str, kernel: str) -> Timing | None:
        trusted = (timing for timing in self._timings(shape) if not timing.retry)
        return next((timing for timing in trusted if (timing.scheme, timing.kernel) == (scheme, kernel)), None)

    def fill(
        self, shape: Shape, scheme: str, kernel: str, measure: Callable[[], Timing], patience: float = math.inf
    ) -> Timing | None:
        """Calls `measure` and stores its result, unless another process gets there first.

        None if another process kept its turn for `patience` seconds.
        """
        with self._turn(patience) as ours:
            if not ours:
                return None
            if found := self.find(shape, scheme, kernel):
                return found
            timing = measure()
            others = [other for other in self._timings(shape) if (other.scheme, other.kernel) != (scheme, kernel)]
            content = asdict(Entry(self.environment, shape, [*others, timing]))
            try:
                write_json(self._path(shape), {"version": VERSION, "checksum": _digest(content), **content})
            except OSError as error:
                self.write_error = first_line(error)
            return timing

    @contextlib.contextmanager
    def _turn(self, patience: float) -> Iterator[bool]:
        """Held while measuring too, since two measurements at once would disturb each other."""
        with contextlib.ExitStack() as stack:
            lock, ours = filelock.FileLock(self.folder / f"{_digest(self.environment['device'])}.lock"), True
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_acquire(lock, patience))
            except filelock.Timeout:
                ours = False
            except OSError as error:
                self.write_error = first_line(error)
            yield ours

    def _path(self, shape: Shape) -> Path:
        return self.folder / PATTERN.replace("*", _digest([self.environment, asdict(shape)]))

    def _timings(self, shape: Shape) -> list[Timing]:
        entry = _read(self._path(shape))
        return entry.timings if entry and (entry.environment, entry.shape) == (self.environment, shape) else []


def entries() -> list[Entry]:
    """Every entry that is whole."""
    found = filter(None, map(_read, folder().glob(PATTERN)))
    return sorted(found, key=lambda entry: (sorted(entry.environment.items()), entry.shape))


def clear() -> int:
    """Deletes the entries and calibrations, and nothing else in their folder. Returns how many entries there were."""
    paths = list(folder().glob(PATTERN))
    for path in (*paths, *folder().glob(CALIBRATIONS)):
        with explained(f"{path}: cannot be deleted", "Check its permissions.", OSError):
            path.unlink(missing_ok=True)
    return len(paths)


def winner(timings: list[Timing]) -> Timing | None:
    timed = [timing for timing in timings if timing.microseconds is not None]
    return min(timed, key=lambda timing: timing.microseconds or math.inf, default=None)


def _acquire(lock: filelock.BaseFileLock, patience: float) -> contextlib.AbstractContextManager[object]:
    if patience > QUIET_SECONDS:
        with contextlib.suppress(filelock.Timeout):
            return lock.acquire(QUIET_SECONDS)
        logging.getLogger("thinbit").warning("Waiting for another process to finish measuring (%s).", lock.lock_file)
        patience -= QUIET_SECONDS
    return lock.acquire(patience)


def _read(path: Path) -> Entry | None:
    """None for a file that is missing or damaged, so that it gets measured again."""
    try:
        content = read_json(path)
        if content.pop("version") != VERSION or content.pop("checksum") != _digest(content):
            return None
        return Entry(content["environment"], Shape(**content["shape"]), [Timing(**t) for t in content["timings"]])
    except (ThinbitError, AttributeError, KeyError, TypeError):
        return None


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]
