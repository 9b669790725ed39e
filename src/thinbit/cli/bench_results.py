"""What the benchmarks share: their device, their folder, and their table."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from thinbit.bench import presets
from thinbit.errors import ThinbitError, first_line
from thinbit.files import as_path, check_writable
from thinbit.measure.device import checked_device
from thinbit.nn.plan import format_table
from thinbit.report import results, tables

Rows = Sequence[Mapping[str, Any]]
Columns = Mapping[str, tuple[str, str]]
"""{key: (heading, style)}. A style is one of `format`'s, "bytes", or "ms" for a value in seconds."""


def bench_device(name: str | None) -> torch.device:
    device = checked_device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type not in presets.ROWS:
        raise ThinbitError(f"--device: bench runs on cpu or cuda, not on {device.type}.")
    return device


def writable(folder: Path) -> Path:
    folder = as_path(folder)
    check_writable(folder)
    return folder


def write(
    stem: Path, about: Mapping[str, Any], rows: Rows, bars: results.Bars, label: str, baseline: float = 1
) -> None:
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        results.write(stem, about, rows, bars, label, baseline)
    except OSError as error:
        raise ThinbitError(f"{stem.parent}: cannot be written ({first_line(error)}). Choose another --out.") from error


def written(stem: Path, about: Mapping[str, Any]) -> str:
    return f"{about['device']}. Written: {stem}.json, .csv and .png"


def table(rows: Rows, columns: Columns) -> list[str]:
    cells = [[_cell(row[key], style) for key, (_, style) in columns.items()] for row in rows]
    numbers = [index for index, (_, style) in enumerate(columns.values()) if style != "s"]
    return format_table([[heading for heading, _ in columns.values()], *cells], right=numbers)


def grouped(remarks: Iterable[tuple[str, str]]) -> list[str]:
    """Each remark once, after the rows that it applies to."""
    rows = defaultdict(list)
    for row, remark in remarks:
        rows[remark].append(row)
    return [f"{', '.join(names)}: {remark}" for remark, names in rows.items()]


def _cell(value: Any, style: str) -> str:
    if value is None:
        return ""
    if style == "ms":
        return f"{value * 1e3:,.1f}"
    return tables.size(value) if style == "bytes" else format(value, style)
