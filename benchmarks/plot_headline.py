"""Draws the README's plot from the figures in docs/benchmarks.md.

Usage: python benchmarks/plot_headline.py docs/headline.png
"""

import sys

from matplotlib.figure import Figure

OURS, PEER = "#1b6ca8", "#e08a3c"
PANELS = {
    ("Decoding at batch 1 on an H100, random weights\ntokens/s, more is better", "vLLM", "{:,.0f}"): {
        "gpt-oss-20b, mxfp4": (890, 331),
        "Qwen3-30B-A3B, FP8": (595, 236),
        "Gemma 3 12B, int4": (377, 153),
        "Qwen3.5-9B, FP8": (330, 206),
        "Phi-4, FP8": (201, 147),
    },
    ("Decoding on two Zen 5 cores\ntokens/s, more is better", "llama.cpp", "{:,.0f}"): {
        "SmolLM2-135M, 4 bits": (422, 178),
        "SmolLM2-135M, 8 bits": (236, 130),
        "SmolLM2-360M, 4 bits": (149, 72),
        "Granite 1B MoE, 4 bits": (114, 54),
        "SmolLM2-1.7B, 4 bits": (31.2, 21.3),
    },
    ("Training in FP8 on an H100, random weights\nthousand tokens/s, more is better", "compiled bf16", "{:,.0f}"): {
        "500M Llama, 48 x 1024": (202.2, 135.3),
        "500M Llama, 8 x 1024": (165.4, 119.9),
        "Qwen3-0.6B, 4 x 2048": (109.6, 90.1),
        "Qwen3-1.7B, 4 x 2048": (56.4, 41.4),
        "Llama 8B LoRA, 2 x 1024": (21.5, 15.4),
    },
    ("Calibrated to four bits\nKL from float32, less is better", "GPTQ", "{:.3f}"): {
        "SmolLM2-135M, mxfp4": (0.122, 0.155),
        "SmolLM2-135M, int4": (0.075, 0.115),
        "SmolLM2-135M, nvfp4": (0.057, 0.098),
        "SmolLM2-360M, int4": (0.071, 0.088),
        "gpt2, int4": (0.025, 0.035),
    },
}
"""By title, peer and the labels' format: thinbit's figure and the peer's, for each case."""

if __name__ == "__main__":
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    for axes, ((title, peer, style), rows) in zip(figure.subplots(2, 2).flat, PANELS.items(), strict=True):
        for index, (name, color) in enumerate((("thinbit", OURS), (peer, PEER))):
            places = [row + 0.38 * (index - 0.5) for row in range(len(rows))]
            bars = axes.barh(places, [pair[index] for pair in rows.values()], 0.38, color=color, label=name)
            axes.bar_label(bars, fmt=style, padding=3, fontsize=9)
        axes.set(xticks=[], yticks=range(len(rows)), yticklabels=list(rows))
        axes.margins(x=0.12)
        axes.invert_yaxis()
        axes.set_title(title, fontsize=10, loc="left")
        axes.legend(loc="lower right", frameon=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(sys.argv[1], dpi=100)
