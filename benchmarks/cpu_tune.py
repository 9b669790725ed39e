"""`thinbit tune` on a CPU: its time and memory, then the result's speed and error beside the float models.

Usage: python benchmarks/cpu_tune.py MODEL UNSEEN_TEXT
"""

import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import thinbit

WINDOWS, WINDOW = 8, 512
PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 16, 64, 5


def tune(name: str, work: Path) -> None:
    command = [sys.executable, "-m", "thinbit", "tune", name, "--out", str(work / "tuned"), "--json"]
    for run in ("first", "second"):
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
def compare(name: str, tuned: Path, text: str) -> None:
    models = {
        "float32": AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        "as loaded": AutoModelForCausalLM.from_pretrained(name),
        "tuned": thinbit.load(tuned),
    }
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = ids.unfold(0, WINDOW, len(ids) // WINDOWS)[:WINDOWS]
    prompt, cases = windows[:1, :PROMPT_TOKENS], list(itertools.product(LOOPS, models))
    rounds = [
        {(loop, label): tokens_per_second(loop, models[label], prompt) for loop, label in cases}
        for _ in range(ROUNDS + 1)
    ][1:]
    for loop, label in cases:
        speed, gain = median(r[loop, label] for r in rounds), median(r[loop, "tuned"] / r[loop, label] for r in rounds)
        print(f"{loop}, {label} ({models[label].dtype}): {speed:.1f} tokens/s; tuned is {gain:.2f}x", flush=True)
    print(f"KL against float32 on unseen text: {mean_kl(models['float32'], models['tuned'], windows):.4f}")


if __name__ == "__main__":
    model_name, text_file = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        tune(model_name, Path(folder))
        compare(model_name, Path(folder) / "tuned", Path(text_file).read_text(encoding="utf-8"))
