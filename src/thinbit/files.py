"""Reading JSON, and writing files so that a failure leaves what was there before."""

import json
import math
import os
import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from thinbit.errors import ThinbitError, explained

StrPath = str | os.PathLike[str]
STAGING_PREFIX = ".thinbit-partial-"


def as_path(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        raise ThinbitError(f"path: expected the name of a file or folder, got {path!r}.")
    # An unknown ~user, a loop of links, or a NUL.
    with explained(f"{path}: is not a usable path", "Give another.", RuntimeError, OSError, ValueError):
        expanded = Path(path).expanduser()
        expanded.resolve()
    return expanded


def check_writable(folder: Path) -> None:
    """Call it before any long work."""
    with explained(f"{folder}: cannot be written to", "Choose another output.", OSError):
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise ThinbitError(f"{nearest}: is a file, not a folder. Choose another output.")
        tempfile.TemporaryFile(dir=nearest).close()


def read_json(path: Path) -> Any:
    """Takes UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. A repeated key is an error."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise ValueError(f"the key '{key}' appears twice")
            result[key] = value
        return result

    with explained(f"{path}: cannot be read", "Check the path.", OSError):
        content = path.read_bytes()
    with explained(f"{path}: not valid JSON", "Repair or replace the file.", ValueError, RecursionError):
        return json.loads(content, object_pairs_hook=unique)


def json_safe(value: Any) -> Any:
    """Turns dataclasses and paths into JSON's types. JSON has no inf or NaN, so such a value becomes null, and its
    object gains a key that tells which it was: {"psnr": null, "not_finite": {"psnr": "inf"}}.
    """
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        safe = {key: json_safe(item) for key, item in value.items()}
        lost = {key: str(item) for key, item in value.items() if item is not None and safe[key] is None}
        return safe | {"not_finite": lost} if lost else safe
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


def json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=1, allow_nan=False) + "\n").encode()


def write_json(path: Path, content: object) -> None:
    write_bytes(path, json_bytes(content))


def write_bytes(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part. Raises OSError."""
    write_together({path: content})


def write_together(contents: Mapping[Path, bytes]) -> None:
    """No file is replaced until all are written. Raises OSError."""
    staged = {path: path.resolve().with_name(STAGING_PREFIX + uuid.uuid4().hex) for path in contents}
    try:
        for path, file in staged.items():
            file.write_bytes(contents[path])
            flush(file)
        for path, file in staged.items():
            file.replace(path.resolve())
    finally:
        for file in staged.values():
            file.unlink(missing_ok=True)


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
