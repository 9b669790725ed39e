"""A sweep's results as a picture: speed and peak memory against the micro-batch, with a column for each context."""

import io
import textwrap
from typing import Any

from thinbit.train.sweep.results import Results, Trial
from thinbit.train.sweep.summary import title


def plot(results: Results) -> bytes:
    from matplotlib.figure import Figure

    settings = results.settings
    figure = Figure(figsize=(min(40, 4 + 3.5 * len(settings.contexts)), 6.5), layout="constrained")
    grid = figure.subplots(2, len(settings.contexts), sharex=True, sharey="row", squeeze=False, height_ratios=(3, 2))
    for context, (speed, memory) in zip(settings.contexts, grid.T, strict=True):
        missing = []
        for index, setup in enumerate(dict.fromkeys(trial.setup for trial in results.trials)):
            if trials := [trial for trial in results.trials if (trial.context, trial.setup) == (context, setup)]:
                _series(speed, memory, trials, index)
                missing += _missing(trials)
        if (best := results.best) and best.context == context:
            label = f"winner, {best.speed:,.0f} tok/s"
            speed.plot(best.micro_batch, best.speed, "o", ms=14, mfc="none", color="black", label=label)
        room = results.survey["available_bytes"] / 1e9
        if room < 3e-9 * max(trial.peak_bytes or 0 for trial in results.trials):
            memory.axhline(room, color="black", linewidth=0.8, label="memory available")
        speed.set_title(f"context {context}")
        memory.set_xscale("log", base=2)
        memory.set_xticks(settings.micro_batches, list(map(str, settings.micro_batches)))
        memory.set_xlabel("\n".join(["micro-batch", *missing]))
        memory.minorticks_off()
    for axes, label in zip(grid[:, 0], ("tok/s", "peak memory, GB"), strict=True):
        axes.set(ylabel=label, ylim=(0, 1.1 * max(axes.get_ylim())))
    grid[0, 0].yaxis.set_major_formatter("{x:,.0f}")
    legend: dict[str, Any] = {}
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", linewidth=0.3)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(title(results), wrap=True, parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


def _series(speed: Any, memory: Any, trials: list[Trial], index: int) -> None:
    color, name = f"C{index}", trials[0].setup
    if any(trial.converted_layers == 0 for trial in trials):
        name += " (converts no layer)"
    if any(trial.emulated for trial in trials):
        name += " (emulated)"
    for checkpointing, style in ((False, "o-"), (True, "s--")):
        if shown := [trial for trial in trials if trial.ok and trial.checkpointing == checkpointing]:
            batches, label = [trial.micro_batch for trial in shown], name + ", checkpointing" * checkpointing
            speed.plot(batches, [trial.speed for trial in shown], style, color=color, label=label)
            memory.plot(batches, [(trial.peak_bytes or 0) / 1e9 for trial in shown], style, color=color)


def _missing(trials: list[Trial]) -> list[str]:
    """In words, since any mark on the axes would read as a speed."""
    batches = sorted({trial.micro_batch for trial in trials} - {trial.micro_batch for trial in trials if trial.ok})
    return textwrap.wrap(f"{trials[0].setup}: no result at {', '.join(map(str, batches))}", 45) if batches else []
