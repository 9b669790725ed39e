"""A diffusion transformer under each setting of `optimize`'s switches: a step's time, its memory and its error."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from thinbit.autotune.capture import capture
from thinbit.autotune.stopwatch import environment
from thinbit.bench import diffusion_models, presets
from thinbit.bench.common import Results, copy_to, release_memory
from thinbit.diffusion import auto, optimize
from thinbit.diffusion.attach import attention_timings, detach
from thinbit.diffusion.attention import OWN_CHOICES
from thinbit.diffusion.images import STEPS, Comparison, ImageRequests, call_options, disable_binning, plan_images
from thinbit.diffusion.target import block_sites, open_target, sparse_twin, sparsified
from thinbit.diffusion.trials import step_seconds
from thinbit.errors import ThinbitError, suggestion
from thinbit.formats.schemes import parse
from thinbit.io.pipeline_source import names_pipeline, open_pipeline
from thinbit.measure import cache
from thinbit.measure.batches import Batch
from thinbit.measure.divergence import Relative
from thinbit.nn.plan import Plan
from thinbit.nn.sites import find_sites, model_bytes
from thinbit.progress import bar
from thinbit.recipes.workload import check_fits

AUTO = "auto"
TIME = (
    f"time: seconds for one call of the transformer, by the wall clock. It is the mean of up to {STEPS} steps of one "
    "image, with falling timesteps and that image's prompt-only work. It leaves out the text encoders, the scheduler, "
    "the VAE and compiling."
)
MEMORY = {
    "cpu": "memory: GB of the transformer's weights.",
    "cuda": "memory: the most GB allocated on the GPU for the transformer, weights included.",
}
ERROR = "error: relative, of the transformer's output over those steps, against the untouched transformer."
PSNR = "psnr: dB, of one image's final latents against the untouched pipeline at the same seed. inf means identical."
KEYS = ("ckpt_id", "batch_size", "fuse", "compile", "quantization", "sparsify", "memory", "time", "error", "psnr")


@dataclass(frozen=True, kw_only=True)
class Job:
    """A switch that is None is tried both ways."""

    model: str
    schemes: Sequence[str] = ()
    batch_sizes: Sequence[int] = (1,)
    fuse: bool | None = None
    compile: bool | None = None
    sparsify: bool | None = None
    attention: str = "auto"
    budget: float | None = None
    size: int | None = None
    # For real weights
    steps: int | None = None
    prompts: Sequence[str] | None = None
    call_options: Mapping[str, Any] | None = None
    images: bool = False


@dataclass(frozen=True, kw_only=True)
class Setting:
    quantization: str
    sparsify: bool
    fuse: bool
    compile: bool

    def __str__(self) -> str:
        switches = [name for name in ("sparsify", "fuse", "compile") if getattr(self, name)]
        return ", ".join([self.quantization, *switches])


def run(results: Results, **options: Any) -> None:
    """`options` are the fields of `Job`."""
    job, device = Job(**options), results.device
    settings, batch_sizes = _settings(job, device), list(dict.fromkeys(job.batch_sizes))
    built_in = job.model.lower() in diffusion_models.BUILT_IN
    real = not built_in or (Path(job.model).is_dir() and names_pipeline(job.model))
    source = RealWeights(job, results) if real else RandomWeights(job, results)
    about = results.about
    about |= {"model": job.model, "weights": "real" if real else "random", "size": source.size, "budget": None}
    about |= {"columns": [TIME, MEMORY[device.type], ERROR, *([PSNR] if real else [])], "candidates": []}
    if any(setting.quantization == AUTO for setting in settings):
        about["budget"] = auto.BUDGET if job.budget is None else job.budget

    attention: dict[tuple[int, str, str], dict[str, Any]] = {}
    bars: dict[str, dict[str, float]] = {}
    with bar("Timing each setting", len(batch_sizes) * len(settings)) as advance:
        for batch_size in batch_sizes:
            sweep = Sweep(source, job, batch_size)
            for setting in settings:
                label = f"[{setting}]" if len(batch_sizes) == 1 else f"[{setting}, batch {batch_size}]"
                image = f"diffusion-{setting}-batch{batch_size}.png".replace(", ", "-").replace(":", "_")
                row: dict[str, Any] = dict.fromkeys(KEYS) | {"attention": None, "notes": (), "failure": None}
                row |= {"ckpt_id": job.model, "batch_size": batch_size, **asdict(setting)}
                with results.adding(row, label, failure_key="failure"):
                    row |= sweep.measure(setting, results.stem.with_name(image))
                    bars.setdefault(f"batch {batch_size}", {})[str(setting)] = row["time"] * 1e3
                    for timing in attention_timings(sweep.transformer):
                        key = (batch_size, timing["shape"], timing["backend"])
                        attention.setdefault(key, {"batch_size": batch_size} | timing)
                if row["failure"]:
                    sweep.release()
                if setting.quantization == AUTO:
                    about["candidates"] += sweep.candidates()
                about["attention"] = list(attention.values())
                if bars:
                    first = next(row["time"] for row in results.rows if row["time"])
                    results.write(bars, "ms for a step", baseline=first * 1e3)
                advance()
            sweep.release()
    if not bars:
        raise ThinbitError(results.failure)


def _settings(job: Job, device: torch.device) -> list[Setting]:
    """Those that share weights are neighbours, unfused first. A search takes long, so "auto" gets one setting."""
    if job.attention in OWN_CHOICES and job.fuse is False:
        raise ThinbitError(f"`attention`: {job.attention} is part of the fused step or blocks. Leave `fuse` on.")
    names = [name.strip().lower() for name in job.schemes]
    schemes = [name if name == AUTO else str(presets.scheme_of(name)) for name in names]
    if job.sparsify:
        for scheme in set(schemes) - {AUTO, "float"}:
            sparsified(parse(scheme))  # refuses a scheme that has no 2:4 kernel
    if job.budget is not None and schemes and AUTO not in schemes:
        raise ThinbitError("`budget`: is for scheme='auto'. Add that, or leave it out.")

    both_on_gpu = [False, True] if device.type == "cuda" else [False]
    fuse = [False, True] if job.fuse is None else [job.fuse]
    compile = both_on_gpu if job.compile is None else [job.compile]
    sparsify = both_on_gpu if job.sparsify is None else [job.sparsify]
    settings = []
    for scheme in dict.fromkeys(schemes or presets.DIFFUSION_SCHEMES[device.type]):
        if scheme == AUTO:
            settings.append(Setting(quantization=scheme, sparsify=all(sparsify), fuse=any(fuse), compile=any(compile)))
            continue
        prunings = sparsify if sparse_twin(parse(scheme)) else [False]
        for pruned, fused, compiled in itertools.product(prunings, fuse, compile):
            settings.append(Setting(quantization=scheme, sparsify=pruned, fuse=fused, compile=compiled))
    return settings


class RandomWeights:
    comparison = None

    def __init__(self, job: Job, results: Results) -> None:
        self.name, self.device, self.dtype = job.model.lower(), results.device, results.dtype
        height, width = diffusion_models.BUILT_IN[self.name].size
        self.size = job.size or (height if height == width else None)
        for name in ("images", "prompts", "steps", "call_options"):
            if getattr(job, name):
                raise ThinbitError(f"`{name}`: {self.name} gets random weights, and makes no image. Give a pipeline.")
        if self.size and self.size % diffusion_models.TOKEN_PIXELS:
            raise ThinbitError(f"`size`: must be a multiple of {diffusion_models.TOKEN_PIXELS}, such as 512 or 1024.")
        nbytes = model_bytes(diffusion_models.build(self.name, "meta", self.dtype))
        check_fits(f"{self.name}: in float it", nbytes, self.device, "Every row starts from that float model.")

    def fresh(self) -> Any:
        return diffusion_models.build(self.name, self.device, self.dtype)

    def steps(self, transformer: Any, batch_size: int) -> list[Batch]:
        return [Batch(kwargs=step) for step in diffusion_models.image_steps(transformer, batch_size, size=self.size)]

    def search(self, transformer: Any, batch_size: int, **arguments: Any) -> Plan:
        inputs = diffusion_models.image_steps(transformer, batch_size, size=self.size, seed=1)  # not the timed ones
        return optimize(transformer, AUTO, inputs=inputs, **arguments)


class RealWeights:
    """The float transformer stays on the host, and the rest of the pipeline goes to the device."""

    def __init__(self, job: Job, results: Results) -> None:
        name, known = job.model, diffusion_models.BUILT_IN
        if not names_pipeline(name):
            raise ThinbitError(
                f"{name}: no diffusers pipeline was found there.{suggestion(name.lower(), known)} Give a folder or hub "
                f"name with a model_index.json, or one of {', '.join(known)}."
            )
        self.prompts, self.images, self.size, self.device = job.prompts, job.images, job.size, results.device
        self.options = call_options(job.call_options, steps=job.steps, height=job.size, width=job.size)
        if "num_images_per_prompt" in self.options:
            raise ThinbitError("`call_options`: num_images_per_prompt is the batch size. Give it as `batch_sizes`.")
        self.pipeline = open_pipeline(name, "cpu", results.about["dtype"])
        if any(site.quantized for site in find_sites(open_target(self.pipeline).transformer)):
            raise ThinbitError(f"{name}: is already quantized. Give the float pipeline.")
        if job.size:
            disable_binning(self.pipeline, self.options)
        self.original, self.pipeline.transformer = self.pipeline.transformer, None
        self.pipeline.to(self.device)

    def fresh(self) -> Any:
        self.pipeline.transformer = copy_to(self.original, self.device)
        return self.pipeline.transformer

    def steps(self, transformer: Any, batch_size: int) -> list[Batch]:
        last = plan_images(self.pipeline, self.device, self.prompts, self._options(batch_size)).calls[-1:]
        requests = ImageRequests(self.pipeline, self.device, last)
        self.comparison = Comparison(requests, images=self.images)
        return requests.record(transformer)[0]

    def search(self, transformer: Any, batch_size: int, **arguments: Any) -> Plan:
        return optimize(self.pipeline, AUTO, prompts=self.prompts, call_options=self._options(batch_size), **arguments)

    def _options(self, batch_size: int) -> dict[str, Any]:
        return self.options | ({"num_images_per_prompt": batch_size} if batch_size > 1 else {})


class Sweep:
    """One batch size. It holds one transformer at a time, and keeps it while only `fuse` and `compile` change."""

    def __init__(self, source: RandomWeights | RealWeights, job: Job, batch_size: int) -> None:
        self.source, self.job, self.batch_size = source, job, batch_size
        self.transformer: Any = None
        self._weights: tuple[str, bool] | None = None
        self._run_untouched(source.fresh())
        self.release()

    def measure(self, setting: Setting, image: Path) -> dict[str, Any]:
        plan = self._optimized(setting)
        transformer, device, comparison = self.transformer, self.source.device, self.source.comparison
        metric = Relative()
        release_memory(device)
        with torch.no_grad():
            seconds = step_seconds(transformer, self.steps)
            on_gpu = device.type == "cuda"
            nbytes = torch.cuda.max_memory_allocated(device) - self._other_bytes if on_gpu else model_bytes(transformer)
            samples = [
                metric.samples(reference, metric.select(step.run(transformer)), None)
                for reference, step in zip(self.references, self.steps, strict=True)
            ]
        psnr = comparison.psnr() if comparison else None
        if comparison and self.job.images:
            comparison.write(image)
        slow = dict.fromkeys(f"Slow: {layer.reason}." for layer in plan if layer.kernels and layer.reason)
        backends = dict.fromkeys(timing["backend"] for timing in attention_timings(transformer) if timing["chosen"])
        row = {"memory": nbytes / 1e9, "time": seconds, "error": metric.estimate(samples).value, "psnr": psnr}
        return row | {"attention": ", ".join(backends) or None, "notes": (*plan.notes, *slow)}

    def candidates(self) -> list[cache.Entry]:
        """What "auto" timed for this transformer's shapes."""
        here = environment(self.source.device)
        return [entry for entry in cache.entries() if entry.environment == here and entry.shape in self.shapes]

    def release(self) -> None:
        if self.transformer is not None:
            detach(self.transformer)
        self.transformer = self._weights = None
        if isinstance(self.source, RealWeights):
            self.source.pipeline.transformer = None
        release_memory(self.source.device)

    def _optimized(self, setting: Setting) -> Plan:
        # thinbit's own attention is part of the fused step.
        attention = self.job.attention if setting.fuse or self.job.attention == "torch" else "auto"
        switches: dict[str, Any] = {"fuse": setting.fuse, "compile": setting.compile, "attention": attention}
        if self._weights == (setting.quantization, setting.sparsify):
            return optimize(self.transformer, **switches)
        self.release()
        device = self.source.device
        self._other_bytes = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
        self.transformer = self.source.fresh()
        switches["sparsify"] = setting.sparsify
        if setting.quantization == AUTO:
            return self.source.search(self.transformer, self.batch_size, budget=self.job.budget, **switches)
        plan = optimize(self.transformer, setting.quantization, **switches)
        self._weights = (setting.quantization, setting.sparsify)
        return plan

    def _run_untouched(self, transformer: Any) -> None:
        sites = [site for site in block_sites(transformer, ()) if site.reason is None]
        with torch.no_grad():
            self.steps = self.source.steps(transformer, self.batch_size)
            self.references = [Relative().select(step.run(transformer)) for step in self.steps]
            usage = capture(partial(self.steps[0].run, transformer), sites)
        self.shapes = {shape for calls in usage.values() for shape in calls}
