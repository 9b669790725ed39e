"""Saving as GGUF: one file, or a folder that also has the plan, a model card and the source's other files."""

import tempfile
from pathlib import Path

from gguf import GGUFReader, Keys

from thinbit.errors import ThinbitError, explained
from thinbit.files import STAGING_PREFIX, check_writable, flush
from thinbit.io.gguf import FILE, GgufExport


def names_file(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def check_file(path: Path) -> None:
    """Only a new file, or one that thinbit wrote, may be written."""
    check_writable(path.parent)
    if path.exists():
        advice = "Choose another name."
        with explained(f"{path}: exists, and is not a GGUF file", advice):
            writer = GGUFReader(path).get_field(Keys.General.QUANTIZED_BY)
        if writer is None or writer.contents() != "thinbit":
            raise ThinbitError(f"{path}: exists, and thinbit did not write it. {advice}")


def write_file(export: GgufExport, path: Path) -> None:
    """Readers see the old file or the new one, never a part."""
    path = path.resolve()
    with explained(f"{path}: cannot be written", "Nothing was changed. Free some space, or choose another.", OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=path.parent) as staged:
            export.write(Path(staged))
            flush(Path(staged, FILE))
            Path(staged, FILE).replace(path)
