"""A denoising step of one preset of `bench diffusion` on an H100, beside bf16 with compiled blocks, in one process.

The baseline is the faster of calling that plainly and replaying it as a CUDA graph.

Usage: python benchmarks/h100_diffusion_presets.py PRESET [CASE...]

A case is a scheme, then optionally /ATTENTION. With /general, PixArt and FLUX.1 run without their fused step. The
model has its full depth, but the blocks of each list share one set of random weights, so that it is built in seconds
and takes little memory. Each block's weights are larger than the L2 cache, or its activations are.
"""

import sys
import time
from collections import Counter
from statistics import median
from unittest import mock

import torch
from h100_diffusion import as_graph, compile_blocks, kernel_milliseconds, kind_of

import thinbit.diffusion
from thinbit.bench.diffusion_models import build, image_steps
from thinbit.diffusion import attach
from thinbit.diffusion.target import block_lists
from thinbit.measure.timing import seconds

CASES = ("fp8+fp8", "fp8+fp8/fp8")
DEPTHS = ("num_layers", "num_single_layers", "n_layers")
CUDA = torch.device("cuda", 0)


def with_shared_blocks(name: str, depth: float) -> torch.nn.Module:
    """SD3's last block differs from the others, and stays."""
    whole = build(name, "meta", torch.bfloat16)
    model = build(name, CUDA, torch.bfloat16, **{key: 2 for key in DEPTHS if key in whole.config})
    for stack in block_lists(model):
        first, *_, last = model.get_submodule(stack)
        count = max(2, round(depth * len(whole.get_submodule(stack))))
        last = last if getattr(last, "context_pre_only", False) else first
        setattr(model, stack, torch.nn.ModuleList([*[first] * (count - 1), last]))
    return model.eval()


class Case:
    def __init__(self, name: str, case: str, steps: int, depth: float = 1.0) -> None:
        self.name, self.model = case, with_shared_blocks(name, depth)
        self.steps = image_steps(self.model, 1, steps=steps)
        scheme, *options = case.split("/")
        attention = next((each for each in options if each != "general"), "auto")
        start = time.perf_counter()
        if scheme == "bf16":
            compile_blocks(self.model, scheme)
        else:
            with mock.patch.dict(attach.STEPS, clear="general" in options):
                thinbit.diffusion.optimize(self.model, scheme, attention=attention)
        self.output = self.model(**self.steps[0])[0][0].float().cpu()
        self.first_seconds = time.perf_counter() - start
        for _ in range(4):  # a CUDA graph is captured at the second call, and those of single blocks at the fourth
            self.model(**self.steps[0])
        torch.cuda.empty_cache()

    def image(self) -> None:
        for step in self.steps:
            self.model(**step)

    def kernels(self) -> Counter:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            seconds(lambda: self.model(**self.steps[0]), CUDA)
        return kernel_milliseconds(profile)


class Replayed:
    """A bf16 case as a CUDA graph."""

    def __init__(self, case: Case) -> None:
        self.replay, whole = as_graph(case.model, case.steps[0])
        self.name = "bf16, graph" if whole else "bf16, graph of blocks"
        self.steps, self.output, self.first_seconds = case.steps, case.output, case.first_seconds

    def image(self) -> None:
        for _ in self.steps:
            self.replay()


def compare(name: str, cases: list[Case | Replayed], rounds: int = 3) -> None:
    """The first case gives the expected output."""
    samples = [[seconds(case.image, CUDA) / len(case.steps) * 1e3 for case in cases] for _ in range(rounds)]
    times = [median(each) for each in zip(*samples, strict=True)]
    baseline = min(time for case, time in zip(cases, times, strict=True) if case.name.startswith("bf16"))
    for case, milliseconds in zip(cases, times, strict=True):
        error = float((case.output - cases[0].output).norm() / cases[0].output.norm())
        print(
            f"{name:14}{case.name:22}{milliseconds:8.1f} ms, {baseline / milliseconds:.2f}x bf16, "
            f"error {error:.4f}, first result after {case.first_seconds:.0f} s",
            flush=True,
        )


def explain(case: Case, count: int = 0) -> None:
    kernels, kinds = case.kernels(), Counter()
    for kernel, milliseconds in kernels.items():
        kinds[kind_of(kernel)] += milliseconds
    print(f"  {case.name} kernels, ms:", ", ".join(f"{kind} {each:.1f}" for kind, each in sorted(kinds.items())))
    for kernel, milliseconds in kernels.most_common(count):
        print(f"    {milliseconds:8.2f} {kernel}")
    sys.stdout.flush()


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    built = [Case(sys.argv[1], case, steps=4) for case in ("bf16", *(sys.argv[2:] or CASES))]
    compare(sys.argv[1], [built[0], Replayed(built[0]), *built[1:]])
    for each in built:
        explain(each)
