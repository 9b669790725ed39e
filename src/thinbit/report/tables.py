"""Plans, scores and the timing cache as short plain-text tables."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby

from thinbit.kernels.gemm.registry import describe
from thinbit.measure.cache import Entry, winner
from thinbit.nn.plan import Layer, Plan, Result, format_table

SCORES = {
    "tokens": ("tokens", ","),
    "perplexity": ("perplexity", ".3f"),
    "reference_perplexity": ("reference perplexity", ".3f"),
    "kl": ("KL, nats per token", ".5f"),
    "top1_agreement": ("top-1 agreement", ".2%"),
    "relative_error": ("relative error", ".5f"),
}


def size(nbytes: float) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if nbytes >= pair[1]), ("kB", 1e3))
    return f"{nbytes / scale:.{2 if unit == 'GB' else 1}f} {unit}"


def plan_summary(plan: Plan) -> list[str]:
    """One row for all the layers that got the same treatment."""
    groups: dict[tuple[str, str, str], list[Layer]] = defaultdict(list)
    for layer in plan:
        groups[layer.scheme, describe(layer.kernels), layer.reason or ""].append(layer)
    rows = [("scheme", "layers", "size", "kernel", "note")]
    for (scheme, kernels, reason), layers in sorted(groups.items(), key=lambda item: -len(item[1])):
        rows.append((scheme, str(len(layers)), size(sum(layer.bytes or 0 for layer in layers)), kernels, reason))
    return [*format_table(rows, right=(1, 2)), *plan.notes]


def float_beside_tuned(result: Result, dtype: str, amount: int, unit: str) -> list[str]:
    """`amount` is how many `unit`s one run of the workload handles."""
    assert result.seconds and result.float_seconds
    budget = "budget lifted" if result.budget is None else f"budget {result.budget:g}"
    rows = [
        ("", f"float ({dtype})", "tuned", ""),
        (
            f"speed, {unit}/s",
            f"{amount / result.float_seconds:,.1f}",
            f"{amount / result.seconds:,.1f}",
            f"{result.float_seconds / result.seconds:.2f}x",
        ),
        ("size", size(result.float_bytes), size(result.bytes), f"{result.bytes / result.float_bytes:.2f}x"),
        (result.metric, "0", "not finite" if result.error is None else f"{result.error:.4f}", budget),
    ]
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
            traits += [f"{shape.chosen} of {shape.experts} {shape.implementation}"] if shape.experts else []
            lines.append(f"{shape.rows} x {shape.in_features} -> {shape.out_features}, {', '.join(traits)}")
            rows = [("scheme", "kernel", "us", "")]
            for timing in sorted(entry.timings, key=lambda t: (t.microseconds is None, t.microseconds)):
                time = "" if timing.microseconds is None else f"{timing.microseconds:,.1f}"
                rows.append((timing.scheme, timing.kernel, time, "winner" if timing is best else timing.refusal or ""))
            lines += [*(f"  {line}" for line in format_table(rows, right=(2,))), ""]
    return lines
