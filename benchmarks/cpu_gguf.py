"""thinbit's GGUF files beside those of `llama-quantize` with an importance matrix, all measured by llama.cpp.

Both calibrate on the same tokens, from the first half of TEXT. KL is against the float model, on the second half.
llama.cpp's programs must be on PATH. Each step's result stays in WORK, so an interrupted run resumes.

Usage: python benchmarks/cpu_gguf.py MODEL TEXT WORK
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import thinbit
from thinbit.nn.plan import Layer, Plan
from thinbit.nn.sites import find_sites

CONTEXT, CALIBRATED_CHUNKS, MEASURED_CHUNKS = 512, 32, 12
RIVALS = {"Q4_0": "int4:g32:sym", "Q4_K_M": "int5:g32:sym"}
"""The scheme that is no larger, in a model whose rows are no multiple of 256. There Q4_K_M is mostly Q5_0."""
HEAD = "int8:g32"
"""As llama-quantize keeps it in such a model."""


def llama(program: str, *arguments: object) -> str:
    if program != "quantize":
        arguments += ("-c", CONTEXT, "-b", CONTEXT, "-t", torch.get_num_threads())
    command = [f"llama-{program}", *map(str, arguments)]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, errors="replace")


def prepare(name: str, calibration: str, held_out: str, work: Path) -> None:
    """The float model's file, importance matrix and logits."""
    file, text = work / "float.gguf", work / "text.txt"
    if not file.exists():
        thinbit.save(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16), file, format="gguf")
    if not (work / "imatrix.gguf").exists():
        text.write_text(calibration)
        llama("imatrix", "-m", file, "-f", text, "--chunks", CALIBRATED_CHUNKS, "--no-ppl", "-o", work / "imatrix.gguf")
    if not (logits := work / "logits.bin").exists():
        text.write_text(held_out)
        llama("perplexity", "-m", file, "-f", text, "--chunks", MEASURED_CHUNKS, "--kl-divergence-base", logits)


def calibrated(name: str, scheme: str, text: str, folder: Path) -> torch.nn.Module:
    if not folder.exists():
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ids = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids[: CALIBRATED_CHUNKS * CONTEXT]
        layers = [
            Layer(name=each.name, scheme=HEAD if each.name == "lm_head" else scheme) for each in find_sites(model)
        ]
        batches = [{"input_ids": batch} for batch in torch.tensor(ids).view(-1, 2, CONTEXT)]
        thinbit.quantize(model, Plan(tuple(layers)), calibration=batches)
        thinbit.save(model, folder)
    return thinbit.load(folder)


def measure(file: Path) -> tuple[float, float]:
    """KL and perplexity."""
    log, logits = file.with_suffix(".log"), file.with_name("logits.bin")
    if not log.exists():
        log.write_text(llama("perplexity", "-m", file, "--kl-divergence-base", logits, "--kl-divergence"))
    [kl], [perplexity] = (re.findall(rf"Mean +{key} *: +([\d.]+)", log.read_text()) for key in ("KLD", r"PPL\(Q\)"))
    return float(kl), float(perplexity)


@torch.no_grad()
def own_perplexity(model: torch.nn.Module, logits: Path) -> float:
    """On the tokens in llama.cpp's file of logits. Like llama.cpp, it scores the second half of each chunk."""
    chunks = torch.tensor(np.fromfile(logits, np.int32, MEASURED_CHUNKS * CONTEXT, offset=20)).long().view(-1, CONTEXT)
    half, losses = CONTEXT // 2, []
    for ids in chunks:
        scores = model(ids[None], logits_to_keep=half).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(scores.float(), ids[half + 1 :]))
    return float(torch.stack(losses).mean().exp())


def main(name: str, text: str, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    calibration, held_out = text[: len(text) // 2], text[len(text) // 2 :]
    prepare(name, calibration, held_out, work)
    for kind, scheme in RIVALS.items():
        short = scheme.partition(":")[0]
        theirs, ours = work / f"{kind}.gguf", work / f"{short}.gguf"
        if not theirs.exists():
            llama("quantize", "--imatrix", work / "imatrix.gguf", work / "float.gguf", theirs, kind)
        model = calibrated(name, scheme, calibration, work / short)
        thinbit.save(model, ours, format="gguf")
        (their_kl, their_perplexity), (kl, perplexity) = measure(theirs), measure(ours)
        print(f"{kind}: {theirs.stat().st_size / 1e6:.1f} MB, KL {their_kl:.4f}, perplexity {their_perplexity:.3f}")
        print(
            f"{scheme}: {ours.stat().st_size / 1e6:.1f} MB, KL {kl:.4f} ({kl / their_kl:.2f}x), perplexity "
            f"{perplexity:.3f}, and in thinbit {own_perplexity(model, work / 'logits.bin'):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).read_text(), Path(sys.argv[3]))
