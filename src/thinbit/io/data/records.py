"""Streams the records of a file, a folder or a hub data set. No more than one chunk of a file is in memory."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from thinbit.errors import ThinbitError, explained

CHUNK = 1 << 15
HEAD_BYTES = 1 << 20
"""A file's encoding is detected from this much of it."""
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
ARROW_SUFFIXES = (".parquet", ".arrow")
SUFFIXES = (".txt", ".md", ".rst", *JSON_SUFFIXES, *TABLE_SUFFIXES, *ARROW_SUFFIXES)
"""Of the files that are read in a folder."""
METADATA = ("readme.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
"""What the hub and `datasets` keep beside the data."""
_BETWEEN_VALUES = re.compile(r"[\s\ufeff\x1a]*")
"""Joining files leaves a byte-order mark between them, and DOS ends a file with Ctrl-Z."""


class Plain(str):
    """Some whole lines of a plain text file, which the next record continues."""

    __slots__ = ()


class Record(NamedTuple):
    value: object
    source: str
    place: str
    """In the source, such as "line 3"."""


def _open_zstd(file: Any) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(file, "zstd")


DECOMPRESS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}


def read_path(path: Path) -> Iterator[Record]:
    for file in _files_in(path) if path.is_dir() else [path]:
        with explained(f"{file}: cannot be read", "Check the file.", OSError, EOFError, lzma.LZMAError, zlib.error):
            for place, value in _read_file(file):
                yield Record(value, str(file), place)


def read_dataset(name: str) -> Iterator[Record]:
    """`name` is NAME[:CONFIG[:SPLIT]]. Only the records that are asked for are downloaded."""
    with explained("`dataset`: needs the datasets package", "Run: pip install 'thinbit[datasets]'", ImportError):
        import datasets
    repository, config, split = [*name.split(":", 2), "", ""][:3]
    with explained(f"`dataset`: {name} cannot be read", "Give NAME, NAME:CONFIG or NAME:CONFIG:SPLIT."):
        splits = datasets.load_dataset(repository, config or None, streaming=True)
        split = split or min(splits, key=lambda each: not each.startswith("train"))
        if split not in splits:
            raise ThinbitError(f"`dataset`: {repository} has no split '{split}'. It has {', '.join(splits)}.")
        for number, row in enumerate(splits[split].decode(False), 1):
            yield Record(row, f"{name} ({split})", f"record {number}")


def _suffix(path: Path) -> str:
    """The one that names the format, under any compression."""
    return (Path(path.stem) if path.suffix.lower() in DECOMPRESS else path).suffix.lower()


def _files_in(folder: Path) -> list[Path]:
    visible = (path for path in folder.rglob("*") if not any(p.startswith(".") for p in path.relative_to(folder).parts))
    files = [path for path in visible if _suffix(path) in SUFFIXES and path.name.lower() not in METADATA]
    if not files:
        raise ThinbitError(f"{folder}: holds no file that ends in {', '.join(SUFFIXES)}. Name the files themselves.")
    return sorted(filter(Path.is_file, files))


def _read_file(path: Path) -> Iterator[tuple[str, object]]:
    import chardet

    suffix = _suffix(path)
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        if decompress := DECOMPRESS.get(path.suffix.lower()):
            file = stack.enter_context(decompress(file))
        if suffix in ARROW_SUFFIXES:
            yield from _arrow_rows(path, file)
            return
        file = io.BufferedReader(file, HEAD_BYTES)  # it can look ahead in a pipe too
        found = chardet.detect(file.peek(), max_bytes=HEAD_BYTES, exclude_encodings=("hz", "utf-7"))["encoding"]
        if found is None:
            raise ThinbitError(f"{path}: is not text. Give plain text, JSON, JSON Lines, CSV or Parquet.")
        encoding = found.replace("ascii", "utf-8")
        text = io.TextIOWrapper(file, encoding)
        try:
            yield from _table_rows(path, text) if suffix in TABLE_SUFFIXES else _json_or_plain(path, text)
        except UnicodeError as error:
            near = getattr(error, "object", b"")[max(0, getattr(error, "start", 0) - 30) :][:40]
            raise ThinbitError(f"{path}: starts as {encoding}, but is not at {near!r}. Save it as UTF-8.") from error


def _arrow_rows(path: Path, file: Any) -> Iterator[tuple[str, object]]:
    import pyarrow as pa
    from pyarrow import parquet

    with explained(f"{path}: cannot be read", "Check the file.", pa.ArrowException):
        if _suffix(path) == ".arrow":
            batches = pa.ipc.open_stream(file)
        else:
            batches = parquet.ParquetFile(file, buffer_size=HEAD_BYTES, pre_buffer=False).iter_batches(256)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"record {number}", row) for number, row in enumerate(rows, 1))


def _table_rows(path: Path, text: io.TextIOWrapper) -> Iterator[tuple[str, object]]:
    """The first line that is not blank names the columns. Excel may put a line such as `sep=;` before it."""
    first, skipped = "", -1
    while not first.strip(" \n,;\t") or first.lower().startswith("sep="):
        first, skipped = text.readline(), skipped + 1
        if not first:
            return
    csv.field_size_limit(2**31 - 1)
    delimiter = "\t" if _suffix(path) == ".tsv" else max(",;\t|", key=first.count)
    rows = csv.reader(
        itertools.chain([first], text), delimiter=delimiter, skipinitialspace=delimiter in first, strict=True
    )
    line = skipped + 1
    try:
        names = next(rows)
        line = skipped + rows.line_num + 1
        for row in rows:
            cells = [delimiter.join(row)] if len(names) == 1 else row
            if any(cells[len(names) :]):
                raise csv.Error(f"it has {len(cells)} cells under {len(names)} headings")
            if row != names:  # joining files repeats the headings
                yield (
                    f"line {line} (under the headings of line {skipped + 1})",
                    dict(itertools.zip_longest(names, cells[: len(names)])),
                )
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        advice = 'Quote a cell that holds a delimiter, with "" for a quote inside it, or rename the file to .txt.'
        raise ThinbitError(f"{path}, line {line}: is not a valid row ({error}). {advice}") from error


def _json_or_plain(path: Path, text: io.TextIOWrapper) -> Iterator[tuple[str, object]]:
    head = text.read(CHUNK)
    if _suffix(path) in JSON_SUFFIXES or _looks_like_json(head):
        yield from _JsonValues(path, head, text)
        return
    while head:
        yield "", Plain((head + text.readline(CHUNK)).replace("\ufeff", "").rstrip("\x1a"))
        head = text.read(CHUNK)


def _looks_like_json(head: str) -> bool:
    """It is one array, or its first line is an object."""
    start = head.lstrip()
    try:
        value, end = json.JSONDecoder().raw_decode(start)
    except json.JSONDecodeError as error:
        return len(head) == CHUNK and start.startswith(("[", "{")) and _ends_early(error)
    except RecursionError:
        return False
    rest = start[end:].partition("\n")[0] if isinstance(value, dict) else start[end:]
    return isinstance(value, list | dict) and bool(_BETWEEN_VALUES.fullmatch(rest))


def _ends_early(error: json.JSONDecodeError) -> bool:
    """The error may be only that the text was cut, at worst inside an escaped surrogate pair."""
    return error.msg.startswith("Unterminated string") or len(error.doc) - error.pos <= len(r"\ud83d\ude00")


class _JsonValues:
    """The values of JSON Lines, or the items of an array, parsed one at a time."""

    def __init__(self, path: Path, head: str, text: io.TextIOWrapper) -> None:
        self.path, self.text = path, text
        self.buffer, self.position, self.line = head, 0, 1
        self.decode = json.JSONDecoder().raw_decode

    def __iter__(self) -> Iterator[tuple[str, object]]:
        while self._peek():
            if not self._take("["):
                yield self._value()
            elif not self._take("]"):
                yield self._value()
                while not self._take("]"):
                    comma_line = self.line
                    if not self._take(","):
                        raise self._invalid(self.line, "a comma or ] is missing")
                    if self._peek() == "]":
                        raise self._invalid(comma_line, "a comma follows the last item")
                    yield self._value()

    def _value(self) -> tuple[str, object]:
        self._peek()
        while True:
            try:
                value, end = self.decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                if not (_ends_early(error) and self._read_more()):
                    line = self.line + self.buffer.count("\n", self.position, error.pos)
                    raise self._invalid(line, error.msg.removesuffix(" at").removesuffix(" starting")) from error
            except (RecursionError, ValueError) as error:
                raise self._invalid(self.line, "it is nested too deeply, or has too long a number") from error
            else:
                place = f"line {self.line}"
                self._advance(end)
                return place, value

    def _peek(self) -> str:
        """The next character that is not white space. It is empty at the end of the file."""
        while True:
            gap = _BETWEEN_VALUES.match(self.buffer, self.position)
            self._advance(gap.end() if gap else self.position)
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self.position += found
        return found

    def _advance(self, end: int) -> None:
        self.line += self.buffer.count("\n", self.position, end)
        self.position = end

    def _read_more(self) -> bool:
        """At least doubles what is unparsed, so that a long record is parsed only a few times."""
        more = self.text.read(max(CHUNK, len(self.buffer) - self.position))
        if more:
            self.buffer, self.position = self.buffer[self.position :] + more, 0
        return bool(more)

    def _invalid(self, line: int, why: str) -> ThinbitError:
        return ThinbitError(f"{self.path}, line {line}: is not valid JSON ({why}). Correct it.")
