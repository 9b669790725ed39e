"""A diffusion transformer under each setting of `optimize`'s switches: a step's time, its memory and its error."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from thinbit.autotune.capture import capture
from thinbit.bench import diffusion_models
from thinbit.bench.decode import copy_to, release_memory
from thinbit.diffusion import optimize
from thinbit.diffusion.attach import attention_timings, detach
from thinbit.diffusion.compare import Comparison
from thinbit.diffusion.drawing import Drawings, plan_drawings
from thinbit.diffusion.sparse import sparse_twin
from thinbit.diffusion.target import block_sites
from thinbit.diffusion.trials import step_seconds
from thinbit.formats.schemes import parse
from thinbit.measure.batches import Batch
from thinbit.measure.cache import Shape
from thinbit.measure.divergence import Relative
from thinbit.nn.plan import Plan
from thinbit.nn.sites import model_bytes

AUTO = "auto"


@dataclass(frozen=True, kw_only=True)
class Setting:
    quantization: str
    sparsify: bool
    fuse: bool
    compile: bool

    def __str__(self) -> str:
        return ", ".join(
            [self.quantization, *(name for name in ("sparsify", "fuse", "compile") if getattr(self, name))]
        )


@dataclass(frozen=True, kw_only=True)
class Measurement:
    seconds: float
    nbytes: int
    error: float
    psnr: float | None
    plan: Plan
    attention: list[dict[str, Any]]


def settings(
    schemes: Sequence[str], sparsify: Sequence[bool], fuse: Sequence[bool], compile: Sequence[bool]
) -> list[Setting]:
    """Those that share weights are neighbours, unfused first. A search takes long, so "auto" gets one setting."""
    result = []
    for scheme in schemes:
        if scheme == AUTO:
            result.append(Setting(quantization=scheme, sparsify=all(sparsify), fuse=any(fuse), compile=any(compile)))
            continue
        prunings = sorted(sparsify) if sparse_twin(parse(scheme)) else [False]
        for pruned, fused, compiled in itertools.product(prunings, sorted(fuse), sorted(compile)):
            result.append(Setting(quantization=scheme, sparsify=pruned, fuse=fused, compile=compiled))
    return result


class Source(ABC):
    """Where float transformers, and the steps of an image, come from."""

    device: torch.device
    comparison: Comparison | None = None

    @abstractmethod
    def fresh(self) -> Any:
        """An untouched transformer on the device."""

    @abstractmethod
    def steps(self, transformer: Any, batch_size: int) -> list[Batch]: ...

    @abstractmethod
    def search(self, transformer: Any, batch_size: int, **arguments: Any) -> Plan:
        """Runs "auto". It chooses on other inputs than `steps` gives."""

    def release(self) -> None:  # noqa: B027
        """Lets go of the last transformer."""


class RandomWeights(Source):
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype, size: int) -> None:
        self.name, self.device, self.dtype, self.size = name, device, dtype, size

    def fresh(self) -> Any:
        return diffusion_models.build(self.name, self.device, self.dtype)

    def steps(self, transformer: Any, batch_size: int) -> list[Batch]:
        return [Batch(kwargs=step) for step in diffusion_models.image_steps(transformer, batch_size, size=self.size)]

    def search(self, transformer: Any, batch_size: int, **arguments: Any) -> Plan:
        inputs = diffusion_models.image_steps(transformer, batch_size, size=self.size, seed=1)
        return optimize(transformer, AUTO, inputs=inputs, **arguments)


class RealWeights(Source):
    """The float transformer stays on the host, and the rest of the pipeline goes to the device."""

    def __init__(
        self, pipeline: Any, device: torch.device, prompts: Sequence[str] | None, options: dict[str, Any], images: bool
    ) -> None:
        self.pipeline, self.device, self.prompts, self.options, self.images = pipeline, device, prompts, options, images
        self.original, pipeline.transformer = pipeline.transformer, None
        pipeline.to(device)

    def fresh(self) -> Any:
        self.pipeline.transformer = copy_to(self.original, self.device)
        return self.pipeline.transformer

    def steps(self, transformer: Any, batch_size: int) -> list[Batch]:
        last = plan_drawings(self.pipeline, self.device, self.prompts, self._options(batch_size)).calls[-1:]
        drawings = Drawings(self.pipeline, self.device, last)
        self.comparison = Comparison(drawings, images=self.images)
        return drawings.record(transformer)[0]

    def search(self, transformer: Any, batch_size: int, **arguments: Any) -> Plan:
        return optimize(self.pipeline, AUTO, prompts=self.prompts, call_options=self._options(batch_size), **arguments)

    def release(self) -> None:
        self.pipeline.transformer = None

    def _options(self, batch_size: int) -> dict[str, Any]:
        return self.options | ({"num_images_per_prompt": batch_size} if batch_size > 1 else {})


class Sweep:
    """One batch size. It holds one transformer at a time, and keeps it while only `fuse` and `compile` change."""

    def __init__(self, source: Source, batch_size: int, *, attention: str, budget: float | None) -> None:
        self.source, self.batch_size, self.attention, self.budget = source, batch_size, attention, budget
        self._transformer: Any = None
        self._weights: tuple[str, bool] | None = None
        self._run_untouched(source.fresh())
        self.release()

    def measure(self, setting: Setting, image: Path | None) -> Measurement:
        plan, transformer = self._optimized(setting), self._transformer
        device, metric, comparison = self.source.device, Relative(), self.source.comparison
        release_memory(device)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        with torch.no_grad():
            seconds = step_seconds(transformer, self.steps)
            on_gpu = device.type == "cuda"
            nbytes = torch.cuda.max_memory_allocated(device) - self._others if on_gpu else model_bytes(transformer)
            samples = [
                metric.samples(reference, metric.select(step.run(transformer)), None)
                for reference, step in zip(self.references, self.steps, strict=True)
            ]
        psnr = comparison.psnr() if comparison else None
        if comparison and image:
            comparison.write(image)
        return Measurement(
            seconds=seconds,
            nbytes=nbytes,
            error=metric.estimate(samples).value,
            psnr=psnr,
            plan=plan,
            attention=attention_timings(transformer),
        )

    def release(self) -> None:
        if self._transformer is not None:
            detach(self._transformer)
        self._transformer = self._weights = None
        self.source.release()
        release_memory(self.source.device)

    def _optimized(self, setting: Setting) -> Plan:
        # thinbit's own attention is part of the fused step.
        attention = self.attention if setting.fuse or self.attention == "torch" else "auto"
        switches: dict[str, Any] = {"fuse": setting.fuse, "compile": setting.compile, "attention": attention}
        if self._weights == (setting.quantization, setting.sparsify):
            return optimize(self._transformer, **switches)
        self._start_over()
        switches["sparsify"] = setting.sparsify
        if setting.quantization == AUTO:
            return self.source.search(self._transformer, self.batch_size, budget=self.budget, **switches)
        plan = optimize(self._transformer, setting.quantization, **switches)
        self._weights = (setting.quantization, setting.sparsify)
        return plan

    def _start_over(self) -> None:
        self.release()
        device = self.source.device
        self._others = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
        self._transformer = self.source.fresh()

    def _run_untouched(self, transformer: Any) -> None:
        sites = [site for site in block_sites(transformer, ()) if site.reason is None]
        with torch.no_grad():
            self.steps = self.source.steps(transformer, self.batch_size)
            self.references = [Relative().select(step.run(transformer)) for step in self.steps]
            usage = capture(partial(self.steps[0].run, transformer), sites)
        self.shapes: set[Shape] = {shape for calls in usage.values() for shape in calls}
