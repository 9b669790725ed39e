"""Trains a small Llama on the bytes of a text in each recipe, and plots the loss on the text's last tenth.

Usage: python benchmarks/train_quality.py TEXT PLOT.png [SEEDS]

A seed fixes the initial weights and the order of batches, so the recipes differ only in their rounding.
"""

import math
import multiprocessing
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import torch
from matplotlib.figure import Figure
from transformers import LlamaConfig, LlamaForCausalLM

import thinbit
from thinbit.measure.device import name_of

RUNS = {name: (name, False) for name in ("bf16", "fp8", "fp8:row", "mxfp8", "mxfp6", "mxfp4")}
RUNS["mxfp4, stochastic"] = ("mxfp4", True)
POINTS = 10


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    batch: int
    context: int
    steps: int
    held_out_batches: int


DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZE = Size(256, 4, 32, 256, 500, 12) if DEVICE.type == "cuda" else Size(128, 2, 8, 64, 600, 32)


def loss_on(model: LlamaForCausalLM, ids: torch.Tensor) -> torch.Tensor:
    """Most CPUs multiply bfloat16 slowly, so there everything that a recipe does not round is float32."""
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
        return model(ids, labels=ids).loss


def curve(text_file: Path, recipe: str, stochastic: bool, seed: int) -> list[float]:
    text = torch.tensor(list(text_file.read_bytes()), device=DEVICE)
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=SIZE.width,
        intermediate_size=3 * SIZE.width,
        num_hidden_layers=SIZE.layers,
        num_attention_heads=SIZE.width // 32,
        num_key_value_heads=SIZE.width // 64,
        use_cache=False,
    )
    model, cut = LlamaForCausalLM(config).to(DEVICE), len(text) * 9 // 10
    thinbit.train.convert(model, recipe, min_features=0, stochastic_rounding=stochastic)
    windows, unseen = text[:cut].unfold(0, SIZE.context, 1), text[cut:].unfold(0, SIZE.context, 1)
    held_out = unseen[torch.linspace(0, len(unseen) - 1, SIZE.held_out_batches * SIZE.batch).long()].split(SIZE.batch)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 50, 0.55 + 0.45 * math.cos(math.pi * step / SIZE.steps))
    )
    losses = []
    for step, starts in enumerate(torch.randint(len(windows), (SIZE.steps, SIZE.batch)).to(DEVICE), 1):
        loss_on(model.train(), windows[starts]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % (SIZE.steps // POINTS) == 0:
            with torch.no_grad():
                losses.append(mean(loss_on(model.eval(), ids).item() for ids in held_out))
    return losses


def curves_of(job: tuple[Path, str, int]) -> list[list[float]]:
    text_file, name, seeds = job
    return [curve(text_file, *RUNS[name], seed) for seed in range(seeds)]


def plot(curves: dict[str, torch.Tensor], path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    (left, right), steps = figure.subplots(1, 2), torch.arange(1, POINTS + 1) * (SIZE.steps // POINTS)
    for name, losses in curves.items():
        left.plot(steps, losses.mean(0), label=name)
        right.plot(steps, (losses.mean(0) / curves["bf16"].mean(0) - 1) * 100)
    left.set(xlabel="step", ylabel="held-out loss, nats per byte", title=name_of(DEVICE))
    right.set(xlabel="step", ylabel="% above unrounded")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90)


def main(text_file: Path, image: Path, seeds: int) -> None:
    """A GPU waits for the host at this size, so there each recipe has a process."""
    jobs, curves = [(text_file, name, seeds) for name in RUNS], {}
    with multiprocessing.get_context("spawn").Pool(len(RUNS) if DEVICE.type == "cuda" else 1) as pool:
        for name, losses in zip(RUNS, pool.imap(curves_of, jobs), strict=True):
            curves[name] = torch.tensor(losses)
            last, base = curves[name][:, -1], curves["bf16"][:, -1].mean()
            spread = f"{last.min():.4f} to {last.max():.4f} over {seeds} seeds"
            print(f"{name:20}{last.mean():.4f} ({last.mean() / base - 1:+.2%}), {spread}", flush=True)
            plot(curves, image)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else 3)
