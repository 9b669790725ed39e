"""A benchmark's rows as JSON, CSV and a plot."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from thinbit.files import json_bytes, json_safe, write_together

FORMULA = ("=", "+", "-", "@")
Bars = Mapping[str, Mapping[str, float]]
"""{group: {series: height}}."""


def write(
    stem: Path, facts: Mapping[str, Any], rows: Sequence[Mapping[str, Any]], bars: Bars, label: str, baseline: float
) -> None:
    """Writes `stem` with .json, .csv and .png. A tuple holds sentences, which share a cell. Raises OSError."""
    table = io.StringIO()
    writer = csv.DictWriter(table, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    contents = {
        ".json": json_bytes(json_safe({**facts, "results": rows})),
        ".csv": table.getvalue().encode(),
        ".png": plot(bars, label, facts["device"], baseline),
    }
    write_together({stem.with_suffix(suffix): content for suffix, content in contents.items()})


def _cell(value: object) -> object:
    """A spreadsheet would run a name such as =A1 as a formula, unless an apostrophe comes first."""
    value = " ".join(value) if isinstance(value, tuple) else value
    if not isinstance(value, str):
        return value
    return f"'{value}" if value.lstrip().startswith(FORMULA) or value.startswith(("\t", "\r")) else value


def plot(bars: Bars, label: str, title: str, baseline: float) -> bytes:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    series = list(dict.fromkeys(name for group in bars.values() for name in group))
    width, colors = 0.8 / len(series), colormaps["tab10" if len(series) <= 10 else "tab20"]
    figure = Figure(figsize=(min(40, max(8, 3 + len(bars) * max(1.2, len(series) / 7))), 4), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(series):
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(bars))]
        heights = [group.get(name, 0) for group in bars.values()]
        axes.bar(places, heights, width, label=name, color=colors(index % colors.N))
    axes.axhline(baseline, color="black", linewidth=0.8)
    axes.set_xticks(range(len(bars)), list(bars), parse_math=False)
    axes.set(ylabel=label, title=title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
