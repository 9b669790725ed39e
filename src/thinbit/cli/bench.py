"""`thinbit bench linear` and `thinbit bench cast`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from thinbit.bench import cast as casts
from thinbit.bench import linear as linears
from thinbit.bench import presets
from thinbit.cli.bench_results import bench_device, table, writable, write, written
from thinbit.cli.output import Output
from thinbit.errors import ThinbitError, suggestion
from thinbit.formats.schemes import parse
from thinbit.measure.device import facts
from thinbit.nn.plan import format_table
from thinbit.progress import bar
from thinbit.report import results

LINEAR_COLUMNS = {
    "rows": ("rows", "d"),
    "inputs": ("in", "d"),
    "outputs": ("out", "d"),
    "scheme": ("scheme", "s"),
    "kernel": ("kernel", "s"),
    "microseconds": ("us", ",.1f"),
    "terabytes_per_second": ("TB/s", ".3g"),
    "teraflops": ("TFLOP/s", ".4g"),
    "speedup": ("speed", ".2f"),
    "error": ("error", ".2e"),
    "arithmetic_error": ("of arithmetic", ".2e"),
    "note": ("note", "s"),
}
CAST_COLUMNS = {
    "rows": ("rows", "d"),
    "columns": ("columns", "d"),
    "format": ("format", "s"),
    "direction": ("direction", "s"),
    "microseconds": ("us", ",.1f"),
    "terabytes_per_second": ("TB/s", ".3g"),
    "share_of_copy": ("of a copy", ".0%"),
    "note": ("note", "s"),
}


def linear(
    preset: str | None,
    shapes: list[tuple[int, int]],
    rows: list[int],
    schemes: list[str],
    out: Path,
    device_name: str | None,
    dtype: str,
) -> Output:
    if preset and shapes:
        raise ThinbitError("give either --preset or --shape.")
    name = (preset or next(iter(presets.LINEAR))).lower()
    if name not in presets.LINEAR:
        hint = suggestion(name, presets.LINEAR)
        raise ThinbitError(f"--preset: '{preset}' is unknown.{hint} The presets are {', '.join(presets.LINEAR)}.")
    chosen, device = (
        presets.Preset(dict.fromkeys(shapes, ())) if shapes else presets.LINEAR[name],
        bench_device(device_name),
    )
    schemes = list(
        dict.fromkeys(str(parse(text)) for text in schemes or chosen.schemes or presets.SCHEMES[device.type])
    )
    cases = {shape: sorted({*(rows or own or presets.ROWS[device.type])}) for shape, own in chosen.cases.items()}
    out = writable(out)

    measured: list[linears.Row] = []
    with bar("Timing layers", sum(map(len, cases.values()))) as advance:
        for shape, counts in cases.items():
            for group in linears.measure(shape, counts, schemes, getattr(torch, dtype), device):
                measured += group
                advance()
    measured.sort(key=lambda row: row.rows)

    totals: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for row in measured:
        totals[row.rows][row.scheme] += row.microseconds
    bars = {
        f"{count} row{'s' * (count > 1)}": {scheme: times[dtype] / times[scheme] for scheme in schemes}
        for count, times in totals.items()
    }
    sums = [("us, all shapes", *bars), *((s, *(f"{t[s]:,.1f}" for t in totals.values())) for s in (dtype, *schemes))]
    summary = ["", *format_table(sums, right=range(1, len(bars) + 1))] if len(cases) > 1 else []
    return _finish(out / "linear", device, dtype, measured, LINEAR_COLUMNS, summary, bars, f"speed over {dtype}")


def cast(shapes: list[tuple[int, int]], formats: list[str], out: Path, device_name: str | None, dtype: str) -> Output:
    formats = list(dict.fromkeys(str(parse(text)) for text in formats or presets.CAST_FORMATS))
    if both := [text for text in formats if parse(text).dynamic]:
        raise ThinbitError(f"--format: a cast stores one tensor, so '{both[0]}' has a side too many.")
    shapes, device, out = list(dict.fromkeys(shapes)) or [presets.CAST_SHAPE], bench_device(device_name), writable(out)
    measured: list[casts.Row] = []
    with bar("Timing casts", len(shapes) * len(formats)) as advance:
        for shape in shapes:
            for text in formats:
                measured += casts.measure(shape, text, getattr(torch, dtype), device)
                advance()
    bars: dict[str, dict[str, float]] = defaultdict(dict)
    for row in measured:
        bars[row.format + f"\n{row.rows}x{row.columns}" * (len(shapes) > 1)][row.direction] = row.share_of_copy
    return _finish(out / "cast", device, dtype, measured, CAST_COLUMNS, [], bars, "share of a copy's bandwidth")


def _finish(
    stem: Path,
    device: torch.device,
    dtype: str,
    measured: Sequence[Any],
    columns: dict[str, tuple[str, str]],
    summary: list[str],
    bars: results.Bars,
    label: str,
) -> Output:
    about, rows = facts(device) | {"dtype": dtype}, [asdict(row) for row in measured]
    write(stem, about, rows, bars, label)
    return Output([*table(rows, columns), *summary, "", written(stem, about)], about | {"results": rows})
