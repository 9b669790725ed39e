"""A denoising step at 1024 x 1024 on an H100, with random weights: each scheme beside compiled bf16 and torchao.

Usage: python benchmarks/h100_diffusion.py RESULTS.json pixart-sigma|flux-dev IMAGES[,IMAGES...] [CASE...]

A case is bf16, bf16/graph, torchao, a scheme, or SCHEME/ATTENTION. Each has a process of its own, and they take turns
to run. A step's time is a whole image's, by the wall clock, over its steps. thinbit's first case starts from an empty
cache.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch

import thinbit.diffusion
from thinbit.bench.diffusion_models import build, image_steps
from thinbit.diffusion.attach import attention_timings
from thinbit.diffusion.target import block_lists
from thinbit.measure.graphs import run_and_capture, waiting_refused
from thinbit.measure.timing import seconds

CASES = ("bf16", "bf16/graph", "torchao", "fp8+fp8", "float", "fp8+fp8:fast", "int8+int8", "fp8+fp8/8bit")
PEERS = ("bf16", "bf16/graph", "torchao")
STEPS, ROUNDS = {"pixart-sigma": 20, "flux-dev": 8}, 3
CUDA = torch.device("cuda", 0)


def compile_blocks(model: torch.nn.Module, case: str) -> None:
    for stack in (child for child in model.children() if isinstance(child, torch.nn.ModuleList)):
        if case == "torchao":
            from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

            quantize_(stack, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
        for block in stack:
            block.compile(dynamic=False)


def as_graph(model: torch.nn.Module, step: dict) -> tuple[Callable[[], None], bool]:
    """One step as a bare CUDA graph, and whether that is all of it.

    A forward that waits for the GPU cannot be captured. The graph then has only its blocks, which flatters it.
    """
    whole = partial(model, **step)
    whole()
    try:
        with waiting_refused():
            whole()
    except RuntimeError:
        calls = []
        blocks = {block for name in block_lists(model) for block in model.get_submodule(name)}
        hooks = [
            block.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True) for block in blocks
        ]
        with torch.compiler.set_stance("force_eager"):
            whole()
        for hook in hooks:
            hook.remove()

        def only_blocks() -> None:
            for block, args, kwargs in calls:
                block(*args, **kwargs)

        graph = run_and_capture(only_blocks, CUDA)
        graph.inputs = calls  # keeps them allocated
        return graph.replay, False
    return run_and_capture(whole, CUDA).replay, True


def kind_of(kernel: str) -> str:
    name = kernel.lower()
    if not name.startswith("triton") and any(
        word in name
        for word in ("flash", "sdpa", "fmha", "diffusion_attention", "quantize_qk", "quantize_kv", "head_statistics")
    ):
        return "attention"
    return "GEMMs" if any(word in name for word in ("nvjet", "gemm", "cutlass", "eight_bit", "promoting")) else "other"


def serve(pipe, name: str, case: str, batches: list[int]) -> None:
    """Answers the parent after building, after warming up, and after each turn."""
    torch.set_grad_enabled(False)
    pipe.recv()
    model = build(name, CUDA, torch.bfloat16)
    inputs = {images: image_steps(model, images, steps=STEPS[name]) for images in batches}

    def denoise(images: int) -> list[torch.Tensor]:
        return [model(**step)[0] for step in inputs[images]]

    def replay(images: int) -> None:
        for _ in inputs[images]:
            graphs[images]()

    start = time.perf_counter()
    if case in PEERS:
        compile_blocks(model, case)
        torch.cuda.empty_cache()
        pipe.send(None)  # the next case may build while this one compiles
    else:
        scheme, _, attention = case.partition("/")
        thinbit.diffusion.optimize(model, scheme, attention=attention or "auto")
    outputs = {batches[0]: denoise(batches[0])[-1].float().cpu().numpy()}
    first = time.perf_counter() - start
    outputs |= {images: model(**inputs[images][-1])[0].float().cpu().numpy() for images in batches[1:]}
    graphs = {images: as_graph(model, inputs[images][0])[0] for images in batches if case == "bf16/graph"}
    torch.cuda.empty_cache()
    if case not in PEERS:
        pipe.send(None)
    pipe.send((first, outputs, attention_timings(model)))
    while request := pipe.recv():
        images, profiled = request
        if not profiled:
            pipe.send(seconds(partial(replay if graphs else denoise, images), CUDA) / STEPS[name] * 1e3)
            continue
        for step in inputs[images][:2]:
            model(**step)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            seconds(lambda images=images: model(**inputs[images][2]), CUDA)
        pipe.send(kernel_milliseconds(profile))


def kernel_milliseconds(profile: torch.profiler.profile) -> Counter:
    """A kernel that starts early waits for the one before it, so each is charged from that one's end."""
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels, clock = Counter(), 0.0
    for event in sorted(events, key=lambda event: event.time_range.end):
        kernels[event.name[:70]] += (event.time_range.end - max(clock, event.time_range.start)) / 1e3
        clock = event.time_range.end
    return kernels


def warm_up(name: str, batches: list[int], cases: list[str]) -> tuple[dict, dict]:
    """A pipe to each case, and what it found in its first image."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    for case in cases:
        pipes[case], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, name, case, batches)).start()
        theirs.close()
    for case, pipe in pipes.items():
        pipe.send("build")
        pipe.recv()
        print("built", case, flush=True)
    return pipes, {case: pipe.recv() for case, pipe in pipes.items()}


def compare(pipes: dict, warm: dict, results: Path, name: str, batches: list[int]) -> None:
    cases, rows = list(pipes), []

    def ask(case: str, request: object) -> object:
        pipes[case].send(request)
        return pipes[case].recv()

    for images in batches:
        rounds = [{case: ask(case, (images, False)) for case in cases} for _ in range(ROUNDS)]
        times = {case: median(each[case] for each in rounds) for case in cases}
        for case, (first, outputs, attention) in warm.items():
            kernels, kinds = ask(case, (images, True)), Counter()
            for kernel, milliseconds in kernels.items():
                kinds[kind_of(kernel)] += milliseconds
            found, expected = (torch.from_numpy(each[images]) for each in (outputs, warm[cases[0]][1]))
            error = float((found - expected).norm() / expected.norm())
            rows.append({"case": case, "images": images, "step_milliseconds": times[case], "error": error})
            rows[-1] |= {"first_image_seconds": first, "attention": attention, "kernels": dict(kernels.most_common(20))}
            print(
                f"{images} x {case:16}{times[case]:7.1f} ms, {times[cases[0]] / times[case]:.2f}x {cases[0]}, "
                f"error {error:.4f}, first image {first:.0f} s; kernels:",
                ", ".join(f"{kind} {milliseconds:.1f}" for kind, milliseconds in sorted(kinds.items())),
                flush=True,
            )
            results.write_text(json.dumps({"model": name, "results": rows}, indent=1))


def main(results: Path, name: str, batches: list[int], cases: list[str]) -> None:
    try:
        compare(*warm_up(name, batches, cases), results, name, batches)
    finally:
        for child in multiprocessing.active_children():
            child.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["THINBIT_CACHE_DIR"]:
        main(Path(sys.argv[1]), sys.argv[2], [*map(int, sys.argv[3].split(","))], sys.argv[4:] or list(CASES))
