"""`thinbit tune` on a CPU: its time and memory, then the result's speed and error beside the float models.

Usage: python benchmarks/cpu_tune.py MODEL UNSEEN_TEXT [COLD_RUNS]

The results of several runs from an empty cache decode in turns, so that the machine's drift does not set them apart.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import thinbit
from thinbit.measure.timing import interleave

WINDOWS, WINDOW = 8, 512
PROMPT_TOKENS, NEW_TOKENS = 16, 64
ROUNDS = {"thinbit generate": 41, "transformers' generate": 5}


def tune(name: str, work: Path, runs: list[str]) -> None:
    for run in runs:
        command = [sys.executable, "-m", "thinbit", "tune", name, "--out", str(work / run), "--json"]
        start = time.monotonic()
        result = json.loads(subprocess.check_output(command, env=os.environ | {"THINBIT_CACHE_DIR": str(work)}))
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
        schemes = sorted(
            {
                (layer["scheme"], *(name for _, name in layer.get("kernels", [])[:1]))
                for layer in result["plan"]["layers"]
            }
        )
        print(
            f"{run} run on {result['device']}: {time.monotonic() - start:.0f} s, {peak:.2f} GB at most, "
            f"{result['kernels_timed']} kernels timed, {schemes}, held-out KL {result['error']:.4f}",
            flush=True,
        )


LOOPS = {
    "thinbit generate": lambda model, prompt: thinbit.Generator(model).generate(prompt, NEW_TOKENS, stop_tokens=()),
    "transformers' generate": lambda model, prompt: model.generate(
        prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0
    ),
}


def tokens_per_second(loop: str, model: AutoModelForCausalLM, prompt: torch.Tensor) -> float:
    start = time.perf_counter()
    LOOPS[loop](model, prompt)
    return NEW_TOKENS / (time.perf_counter() - start)


def mean_kl(reference: AutoModelForCausalLM, model: AutoModelForCausalLM, windows: torch.Tensor) -> float:
    total = 0.0
    for window in windows:
        p, q = (each(window[None]).logits.float().log_softmax(-1) for each in (reference, model))
        total += float((p.exp() * (p - q)).sum(-1).mean())
    return total / len(windows)


@torch.inference_mode()
def compare(name: str, tuned: dict[str, Path], text: str) -> None:
    models = {
        "float32": AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        "as loaded": AutoModelForCausalLM.from_pretrained(name),
    } | {label: thinbit.load(path) for label, path in tuned.items()}
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = ids.unfold(0, WINDOW, len(ids) // WINDOWS)[:WINDOWS]
    for loop in LOOPS:
        timers = {
            label: partial(tokens_per_second, loop, models[label], windows[:1, :PROMPT_TOKENS]) for label in models
        }
        speeds = {label: samples[1:] for label, samples in interleave(timers, rounds=ROUNDS[loop] + 1).items()}
        for label, own in speeds.items():
            gain = median(first / each for first, each in zip(speeds["tuned 1"], own, strict=True))
            print(f"{loop}, {label} ({models[label].dtype}): {median(own):.1f} tokens/s; tuned 1 is {gain:.2f}x")
    for label in tuned:
        print(f"{label}: KL against float32 on unseen text: {mean_kl(models['float32'], models[label], windows):.4f}")


if __name__ == "__main__":
    model_name, text_file, *cold_runs = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        works = [Path(folder) / str(run + 1) for run in range(int(cold_runs[0]) if cold_runs else 1)]
        for work in works:
            tune(model_name, work, ["cold", "warm"] if work == works[-1] else ["cold"])
        tuned = {f"tuned {work.name}": work / "cold" for work in works}
        compare(model_name, tuned, Path(text_file).read_text(encoding="utf-8"))
