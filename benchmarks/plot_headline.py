"""Draws the README's plot from the figures in docs/benchmarks.md.

Usage: python benchmarks/plot_headline.py docs/headline.png
"""

import sys

from matplotlib.figure import Figure

OURS, PEER, FLOAT = "#1b6ca8", "#e08a3c", "#a9a9a9"
PANELS = {
    "Llama-3.1-8B's linear layers, 1 row\nµs, less is better": [
        ("cuBLAS bf16", 162.7, FLOAT),
        ("Humming fp8", 94.4, PEER),
        ("thinbit fp8", 76.5, OURS),
        ("Humming int4", 60.6, PEER),
        ("thinbit int4:sym", 50.0, OURS),
    ],
    "The same, 128 rows\nµs, less is better": [
        ("cuBLAS bf16", 177.0, FLOAT),
        ("torchao FP8", 132.6, PEER),
        ("thinbit fp8+fp8", 99.4, OURS),
    ],
    "Training a 500M Llama\nthousand tokens/s, more is better": [
        ("Compiled bf16", 136.0, FLOAT),
        ("torchao FP8", 143.7, PEER),
        ("thinbit fp8", 184.0, OURS),
    ],
}

if __name__ == "__main__":
    figure = Figure(figsize=(11, 2.4), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        names, values, colors = zip(*reversed(rows), strict=True)
        axes.bar_label(axes.barh(names, values, color=colors), fmt="%.0f", padding=3)
        axes.set(xticks=[], xlim=(0, 1.15 * max(values)))
        axes.set_title(title, fontsize=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(sys.argv[1], dpi=100)
