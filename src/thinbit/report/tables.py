"""Plans, scores and the timing cache as short plain-text tables."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from thinbit.measure.cache import Entry, Timing, winner
from thinbit.nn.plan import Result, format_size, format_table, plan_summary

__all__ = ["cache_entries", "cell", "fastest_first", "float_beside_tuned", "plan_summary", "scores", "size", "table"]

size = format_size
SCORES = {
    "tokens": ("tokens", ","),
    "perplexity": ("perplexity", ".3f"),
    "reference_perplexity": ("reference perplexity", ".3f"),
    "kl": ("KL, nats per token", ".5f"),
    "top1_agreement": ("top-1 agreement", ".2%"),
    "cosine": ("mean cosine", ".5f"),
    "min_cosine": ("least cosine", ".5f"),
    "relative_error": ("relative error", ".5f"),
}


def table(rows: Sequence[Mapping[str, Any]], columns: Mapping[str, Any]) -> list[str]:
    """`columns` maps a key to its style, or to a heading and a style. See `cell`."""
    columns = {key: (key, column) if isinstance(column, str) else column for key, column in columns.items()}
    cells = [[cell(row[key], style) for key, (_, style) in columns.items()] for row in rows]
    numbers = [index for index, (_, style) in enumerate(columns.values()) if style != "s"]
    return format_table([[heading for heading, _ in columns.values()], *cells], right=numbers)


def cell(value: Any, style: str) -> str:
    """A style is one of `format`'s, "bytes", or "ms" for a value in seconds."""
    if value is None:
        return ""
    if style == "ms":
        return f"{value * 1e3:,.1f}"
    return size(value) if style == "bytes" else format(value, style)


def fastest_first(timings: Sequence[Timing]) -> list[Timing]:
    return sorted(timings, key=lambda timing: (timing.microseconds is None, timing.microseconds))


def float_beside_tuned(result: Result, dtype: str, amount: int, unit: str) -> list[str]:
    """`amount` is how many `unit`s one run of the workload handles."""
    budget = "budget lifted" if result.budget is None else f"budget {result.budget:g}"
    rows = [
        ("", f"float ({dtype})", "tuned", ""),
        ("size", size(result.float_bytes), size(result.bytes), f"{result.bytes / result.float_bytes:.2f}x"),
        (result.metric, "0", "not finite" if result.error is None else f"{result.error:.4f}", budget),
    ]
    if result.seconds and result.float_seconds:
        float_speed, speed = amount / result.float_seconds, amount / result.seconds
        rows.insert(1, (f"speed, {unit}/s", f"{float_speed:,.1f}", f"{speed:,.1f}", f"{speed / float_speed:.2f}x"))
    return format_table(rows, right=(1, 2))


def scores(values: Mapping[str, float]) -> list[str]:
    rows = [(SCORES[name][0], format(value, SCORES[name][1])) for name, value in values.items()]
    return format_table([("", ""), *rows], right=(1,))[1:]


def cache_entries(entries: Sequence[Entry]) -> list[str]:
    lines = []
    for environment, group in groupby(entries, key=lambda entry: entry.environment):
        details = ", ".join(f"{key} {value}" for key, value in environment.items() if key != "device")
        lines += [f"{environment['device']}: {details}", ""]
        for entry in group:
            shape, best = entry.shape, winner(entry.timings)
            traits = [shape.dtype, *(["bias"] if shape.bias else []), *(["transposed"] if shape.transposed else [])]
            if shape.implementation:
                kind = f"{shape.chosen} of {shape.experts}" if shape.experts else "epilogue"
                traits.append(f"{kind} {shape.implementation}")
            lines.append(f"{shape.rows} x {shape.in_features} -> {shape.out_features}, {', '.join(traits)}")
            rows = [("scheme", "kernel", "us", "")]
            for timing in fastest_first(entry.timings):
                time = cell(timing.microseconds, ",.1f")
                rows.append((timing.scheme, timing.kernel, time, "winner" if timing is best else timing.refusal or ""))
            lines += [*(f"  {line}" for line in format_table(rows, right=(2,))), ""]
    return lines
