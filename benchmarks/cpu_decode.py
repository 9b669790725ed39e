"""Decoding and prefill on a CPU, taking turns with llama.cpp and with a loop that only reads memory.

Usage: python benchmarks/cpu_decode.py MODEL WORK [--schemes ...] [--threads N ...] [--context TOKENS] [--text FILE]

llama.cpp's programs must be on PATH. THINBIT_CPU_ISA=avx2 holds thinbit to AVX2. Every scheme quantizes the head.
With a text, it also gives each one's KL from the float model, on the tokens that llama.cpp scores.
"""

import argparse
import copy
import ctypes
import json
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import cpu_gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM

import thinbit
from thinbit.bench.decode import step_bytes
from thinbit.kernels.jit import host
from thinbit.llm.rows import OnStep
from thinbit.nn.sites import model_bytes

NEW_TOKENS, PROMPT_TOKENS = 64, 512
RIVALS = ("Q8_0", "Q4_0")
Speeds = tuple[float, float]
"""Tokens a second of decoding and of prefill."""


def bandwidth_meter(work: Path) -> Callable[[], float]:
    """In bytes a second."""
    path, isa = work / "read_memory.so", host.available_isas()[0]
    path.write_bytes(host.build(str(Path(__file__).with_name("read_memory.c").resolve()), {}, isa, host.compiler(isa)))
    read = ctypes.CDLL(str(path.resolve())).read_memory
    read.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

    def measure() -> float:
        threads = torch.get_num_threads()
        parts = torch.ones(threads, 1 << 28, dtype=torch.uint8)
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            list(pool.map(lambda part: [read(part.data_ptr(), len(part)) for _ in range(8)], parts))
            return 8 * parts.nbytes / (time.perf_counter() - start)

    return measure


def in_llama_cpp(file: Path, context: int) -> Speeds:
    def speed(*sizes: object) -> float:
        command = ["llama-bench", "-m", file, "-t", torch.get_num_threads(), "-r", 1, "-o", "json", *sizes]
        return json.loads(subprocess.check_output([*map(str, command)], stderr=subprocess.DEVNULL))[0]["avg_ts"]

    return speed("-p", 0, "-n", NEW_TOKENS, "-d", context), speed("-p", PROMPT_TOKENS, "-n", 0)


def in_thinbit(generator: thinbit.Generator, context: int) -> Speeds:
    """As llama-bench does, it leaves out the time of the context."""
    times: list[float] = []
    streamer = OnStep(lambda _: times.append(time.perf_counter()))
    generator.generate(torch.randint(10000, (max(context, 1),)), NEW_TOKENS + 1, stop_tokens=(), streamer=streamer)
    start = time.perf_counter()
    generator.generate(torch.randint(10000, (PROMPT_TOKENS,)), 1)
    return NEW_TOKENS / (times[-1] - times[0]), PROMPT_TOKENS / (time.perf_counter() - start)


@torch.inference_mode()
def own_kl(model: Any, exact: Any, logits: Path) -> float:
    size, context = cpu_gguf.MEASURED_CHUNKS * cpu_gguf.CONTEXT, cpu_gguf.CONTEXT
    values = []
    for ids in torch.tensor(np.fromfile(logits, np.int32, size, offset=20)).long().view(-1, 1, context):
        p, q = (each(ids, logits_to_keep=context // 2).logits[0, :-1].log_softmax(-1) for each in (exact, model))
        values.append((p.exp() * (p - q)).sum(-1).mean())
    return float(torch.stack(values).mean())


def main(
    name: str, work: Path, schemes: list[str], threads: list[int], context: int, rounds: int, text: Path | None
) -> None:
    work.mkdir(parents=True, exist_ok=True)
    base, file, logits = AutoModelForCausalLM.from_pretrained(name), work / "float.gguf", work / "logits.bin"
    if not file.exists():
        thinbit.save(copy.deepcopy(base).half(), file, format="gguf")
    if text and not logits.exists():
        chunks = ("--chunks", cpu_gguf.MEASURED_CHUNKS)
        cpu_gguf.llama("perplexity", "-m", file, "-f", text, *chunks, "--kl-divergence-base", logits)
    runs, facts, read_bytes = {}, {}, {}
    for kind in RIVALS:
        if not (own := work / f"{kind}.gguf").exists():
            cpu_gguf.llama("quantize", file, own, kind)
        runs[kind] = partial(in_llama_cpp, own, context)
        facts[kind] = f"{own.stat().st_size / 1e6:.0f} MB" + (f", KL {cpu_gguf.measure(own)[0]:.4f}" if text else "")
    for scheme in schemes:
        model = copy.deepcopy(base)
        thinbit.quantize(model, scheme)
        facts[scheme], read_bytes[scheme] = f"{model_bytes(model) / 1e6:.0f} MB", step_bytes(model)
        if text:
            facts[scheme] += f", KL {own_kl(copy.deepcopy(model).float(), copy.deepcopy(base).float(), logits):.4f}"
        runs[scheme] = partial(in_thinbit, thinbit.Generator(model), context)
        runs[scheme]()

    meter = bandwidth_meter(work)
    for count in threads:
        torch.set_num_threads(count)
        results = [(meter(), {label: run() for label, run in runs.items()}) for _ in range(rounds)]
        bandwidth = median(each for each, _ in results)
        print(f"{name}, {count} threads, {host.isa().name}, context {context}: memory at {bandwidth / 1e9:.1f} GB/s")
        for label in runs:
            decode, prefill = (median(speeds[label][index] for _, speeds in results) for index in (0, 1))
            share = f" ({decode * read_bytes[label] / bandwidth:.0%} of the bandwidth)" if label in read_bytes else ""
            print(f"{label}: decode {decode:.1f}{share}, prefill {prefill:.0f}, {facts[label]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("name")
    parser.add_argument("work", type=Path)
    parser.add_argument("--schemes", nargs="+", default=["int8", "int8+int8", "int4:g32", "fp8", "mxfp4", "nvfp4"])
    parser.add_argument("--threads", type=int, nargs="+", default=[torch.get_num_threads()])
    parser.add_argument("--context", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--text", type=Path)
    main(**vars(parser.parse_args()))
