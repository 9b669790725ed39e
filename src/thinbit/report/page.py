"""A tuning as one HTML page that loads nothing and runs nothing. The template escapes every value."""

import io
import math
from collections.abc import Callable, Sequence
from importlib import resources

import jinja2

from thinbit.autotune.curve import Findings, Point
from thinbit.kernels.gemm.titles import in_words, title
from thinbit.measure.cache import winner
from thinbit.nn.plan import Plan
from thinbit.report import tables
from thinbit.report.sensitivity import overview

MARKERS = "s^Dv<>PXph"
SHADED_DECADES = 3


def render(name: str, plan: Plan, findings: Findings, about: Sequence[str]) -> bytes:
    """`about` says what was timed and evaluated."""
    assert plan.result is not None
    errors = [error for row in findings.errors.values() for error in row.values() if 0 < error < math.inf]
    worst = max(errors, default=1.0)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "size": lambda nbytes: tables.cell(nbytes, "bytes"),
        "number": tables.cell,
        "route": in_words,
        "kernel": title,
        "flags": lambda arguments: " ".join(f"--{name.replace('_', '-')} {value}" for name, value in arguments.items()),
        "winner": winner,
        "fastest_first": tables.fastest_first,
        "shade": lambda error: 0.6 * min(1, max(0, 1 + math.log10(error / worst) / SHADED_DECADES)) if error else 0,
    }
    template = environment.from_string(resources.files("thinbit.report").joinpath("page.html").read_text("utf-8"))
    metric, budget = plan.result.metric, plan.result.budget
    page = template.render(
        name=name,
        plan=plan,
        result=plan.result,
        findings=findings,
        about=about,
        sensitivity=overview(findings.errors, findings.power),
        schemes=list(dict.fromkeys(scheme for row in findings.errors.values() for scheme in row)),
        plots=[
            _plot(findings.points, lambda point: point.speed, "speed, times float's", metric, budget),
            _plot(findings.points, lambda point: point.bytes / 1e6, "size, MB", metric, budget),
        ],
    )
    return page.encode(errors="replace")


def _plot(points: Sequence[Point], x: Callable[[Point], float], label: str, metric: str, budget: float | None) -> str:
    """SVG. The error's axis is logarithmic, so float, which has none, is a line."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4.4), layout="constrained")
    axes = figure.subplots()
    shown = [point for point in points if 0 < point.error < math.inf]
    if curve := sorted((p for p in shown if p.role in ("mixed", "chosen")), key=lambda point: point.error):
        axes.plot(list(map(x, curve)), [point.error for point in curve], "o-", color="0.3", label="mixed plans")
    for index, point in enumerate(point for point in shown if point.role == "uniform"):
        axes.scatter(x(point), point.error, 55, marker=MARKERS[index % len(MARKERS)], label=point.label, zorder=3)
    for point in (point for point in shown if point.role == "chosen"):
        axes.scatter(x(point), point.error, 260, facecolors="none", edgecolors="crimson", linewidths=2, label="chosen")
    axes.axvline(x(points[0]), color="0.5", linestyle=":", label="float")
    if budget:
        axes.axhline(budget, color="crimson", linestyle="--", linewidth=1, label="budget")
    axes.set(xlabel=label, yscale="log" if shown else "linear")
    axes.set_ylabel(metric, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    image = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": label}):
        figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return image.getvalue()[image.getvalue().index("<svg") :]
