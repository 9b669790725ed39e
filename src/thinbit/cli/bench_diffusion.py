"""`thinbit bench diffusion`."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from thinbit.autotune.stopwatch import environment
from thinbit.bench import diffusion_models
from thinbit.bench.diffusion import AUTO, RandomWeights, RealWeights, Setting, Source, Sweep, settings
from thinbit.cli.bench_results import bench_device, grouped, table, writable, write, written
from thinbit.cli.convert_pipeline import BINNING, Drawing
from thinbit.cli.flags import with_flags
from thinbit.cli.output import Output
from thinbit.cli.workload import check_fits
from thinbit.diffusion import auto
from thinbit.diffusion.drawing import STEPS
from thinbit.diffusion.sparse import sparsified
from thinbit.diffusion.target import open_target
from thinbit.errors import ThinbitError, first_line, is_out_of_memory, suggestion
from thinbit.formats.schemes import parse
from thinbit.io.pipeline_source import names_pipeline, open_pipeline
from thinbit.measure import cache
from thinbit.measure.device import facts
from thinbit.nn.record import dtype_name
from thinbit.nn.sites import find_sites, model_bytes
from thinbit.progress import bar
from thinbit.report.tables import cache_entries

SCHEMES = {"cpu": ("float", "int8+int8", AUTO), "cuda": ("float", "fp8+fp8", "int8+int8", AUTO)}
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
PSNR = "psnr: dB, of one image's final latents against the untouched pipeline at the same seed."
COLUMNS = {
    "ckpt_id": "s",
    "batch_size": "d",
    "fuse": "",
    "compile": "",
    "quantization": "s",
    "sparsify": "",
    "memory": ".3f",
    "time": ".5f",
    "error": ".4f",
    "psnr": ".1f",
    "attention": "s",
}
ATTENTION_COLUMNS = {
    "batch_size": ("batch_size", "d"),
    "shape": ("attention", "s"),
    "backend": ("backend", "s"),
    "microseconds": ("us", ",.1f"),
}


@dataclass(frozen=True, kw_only=True)
class Request:
    """None where the user left it to the command: a switch is then tried both ways."""

    schemes: list[str]
    batch_sizes: list[int]
    fuse: bool | None
    compile: bool | None
    sparsify: bool | None
    attention: str
    budget: float | None
    size: int | None
    steps: int | None
    prompts: list[str] | None
    options: list[str]
    images: bool


def diffusion(name: str, request: Request, out: Path, device_name: str | None, dtype: str) -> Output:
    device, stem = bench_device(device_name), writable(out) / "diffusion"
    chosen, batch_sizes = _settings(request, device), list(dict.fromkeys(request.batch_sizes or [1]))
    source = _source(name, request, device, dtype)
    real, searches = isinstance(source, RealWeights), any(setting.quantization == AUTO for setting in chosen)
    legend = [TIME, MEMORY[device.type], ERROR, *([PSNR] if real else [])]
    about: dict[str, Any] = facts(device) | {"dtype": dtype, "model": name, "weights": "real" if real else "random"}
    about |= {"size": request.size or (None if real else diffusion_models.SIZE), "columns": legend}
    about |= {"budget": _finite(auto.BUDGET if request.budget is None else request.budget) if searches else None}

    rows: list[dict[str, Any]] = []
    labels: list[str] = []
    attention: dict[tuple[int, str, str], dict[str, Any]] = {}
    bars: dict[str, dict[str, float]] = {}
    entries: list[cache.Entry] = []
    with bar("Timing each setting", len(batch_sizes) * len(chosen)) as advance:
        for batch_size in batch_sizes:
            sweep = Sweep(source, batch_size, attention=request.attention, budget=request.budget)
            for setting in chosen:
                image = stem.with_name(_image_name(setting, batch_size)) if request.images else None
                row, timings = _row(name, sweep, setting, image)
                rows.append(row)
                labels.append(f"[{setting}]" if len(batch_sizes) == 1 else f"[{setting}, batch {batch_size}]")
                for timing in timings:
                    key = (batch_size, timing["shape"], timing["backend"])
                    attention.setdefault(key, {"batch_size": batch_size} | timing)
                if row["time"]:
                    bars.setdefault(f"batch {batch_size}", {})[str(setting)] = row["time"] * 1e3
                if setting.quantization == AUTO:
                    ours = environment(device)
                    entries += [e for e in cache.entries() if e.environment == ours and e.shape in sweep.shapes]
                about |= {"attention": list(attention.values()), "candidates": list(map(asdict, entries))}
                if bars:  # after every row, since the system may end a process that runs out of memory
                    first = next(row["time"] for row in rows if row["time"])
                    write(stem, about, rows, bars, "ms for a step", baseline=first * 1e3)
                advance()
            sweep.release()
    labelled = list(zip(labels, rows, strict=True))
    failure = " ".join(grouped((label, row["failure"]) for label, row in labelled if row["failure"]))
    if not bars:
        raise ThinbitError(failure)

    pixels = f", {about['size']} x {about['size']} pixels" if about["size"] else ""
    lines = [f"{name} with {about['weights']} weights, floats in {dtype}{pixels}", ""]
    lines += [*table(rows, {key: (key, style) for key, style in COLUMNS.items()}), "", *legend]
    lines += [*grouped((label, note) for label, row in labelled for note in row["notes"]), ""]
    if attention:
        lines += [*table(about["attention"], ATTENTION_COLUMNS), ""]
    if entries:
        lines += [
            "The candidates that 'auto' timed for each shape, with the cast of their input:",
            *cache_entries(entries),
        ]
    return Output([*lines, written(stem, about)], about | {"results": rows}, failure or None)


def _settings(request: Request, device: torch.device) -> list[Setting]:
    def both(given: bool | None, *, useful: bool = True) -> Sequence[bool]:
        return [given] if given is not None else [False, True] if useful else [False]

    names = [name.strip().lower() for name in request.schemes]
    schemes = [name if name == AUTO else str(parse("float" if name == "bf16" else name)) for name in names]
    if request.sparsify:
        for scheme in set(schemes) - {AUTO, "float"}:
            sparsified(parse(scheme))
    if request.budget is not None and schemes and AUTO not in schemes:
        raise ThinbitError("--budget: is for --scheme auto. Add that, or leave it out.")
    on_gpu = device.type == "cuda"
    return settings(
        list(dict.fromkeys(schemes or SCHEMES[device.type])),
        both(request.sparsify, useful=on_gpu),
        both(request.fuse),
        both(request.compile, useful=on_gpu),
    )


def _source(name: str, request: Request, device: torch.device, dtype: str) -> Source:
    """Finds every mistake that can be found before the long work."""
    size, floats = request.size, getattr(torch, dtype)
    if name.lower() in diffusion_models.BUILT_IN and not (Path(name).is_dir() and names_pipeline(name)):
        return _random(name.lower(), request, device, floats)
    if not names_pipeline(name):
        raise ThinbitError(
            f"{name}: no diffusers pipeline was found there.{suggestion(name.lower(), diffusion_models.BUILT_IN)} Give "
            f"a folder or hub name with a model_index.json, or one of {', '.join(diffusion_models.BUILT_IN)}."
        )
    drawing = Drawing(prompts=None, steps=request.steps, height=size, width=size, options=request.options, images=None)
    options = drawing.call_options()
    if "num_images_per_prompt" in options:
        raise ThinbitError("--call-option: num_images_per_prompt is the table's batch_size. Give it as --batch.")
    pipeline = open_pipeline(name, "cpu", dtype)
    if any(site.quantized for site in find_sites(open_target(pipeline).transformer)):
        raise ThinbitError(f"{name}: is already quantized. Give the float pipeline.")
    if size and BINNING in inspect.signature(pipeline.__call__).parameters:
        options.setdefault(BINNING, False)  # PixArt would draw at its trained size, and resize the image
    return RealWeights(pipeline, device, request.prompts, options, request.images)


def _random(name: str, request: Request, device: torch.device, dtype: torch.dtype) -> Source:
    drawing = {"--images": request.images, "--prompt": request.prompts, "--steps": request.steps}
    for flag, value in (drawing | {"--call-option": request.options}).items():
        if value:
            raise ThinbitError(f"{flag}: {name} gets random weights, and draws nothing. Give a real pipeline.")
    size = request.size or diffusion_models.SIZE
    if size % diffusion_models.TOKEN_PIXELS:
        raise ThinbitError(f"--size: must be a multiple of {diffusion_models.TOKEN_PIXELS}, such as 512 or 1024.")
    outline = diffusion_models.build(name, "meta", dtype)
    check_fits(
        f"{name}: in {dtype_name(dtype)} it", model_bytes(outline), device, "Every row starts from that float model."
    )
    return RandomWeights(name, device, dtype, size)


def _row(name: str, sweep: Sweep, setting: Setting, image: Path | None) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The row, and its attention timings. A setting that fails does not stop the others."""
    row: dict[str, Any] = dict.fromkeys(COLUMNS) | {"notes": (), "failure": None}
    row |= {"ckpt_id": name, "batch_size": sweep.batch_size, **asdict(setting)}
    try:
        found = sweep.measure(setting, image)
    except ThinbitError as error:
        row["failure"] = with_flags(str(error), "bench")
    except Exception as error:
        if is_out_of_memory(error):
            row["failure"] = f"out of memory on {sweep.source.device}. Free some, or lower --size or --batch."
        else:
            row["failure"] = f"the model fails ({type(error).__name__}: {first_line(error)})."
    if row["failure"]:
        sweep.release()
        return row, []
    notes = [*found.plan.notes, *dict.fromkeys(f"Slow: {x.reason}." for x in found.plan if x.kernels and x.reason)]
    if not math.isfinite(found.error):
        notes.append("Its output is not finite.")
    if found.psnr == math.inf:
        notes.append("Its final latents equal the untouched pipeline's.")
    backends = dict.fromkeys(timing["backend"] for timing in found.attention if timing["chosen"])
    row |= {"memory": found.nbytes / 1e9, "time": found.seconds, "attention": ", ".join(backends) or None}
    row |= {"error": _finite(found.error), "psnr": _finite(found.psnr), "notes": tuple(notes)}
    return row, found.attention


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _image_name(setting: Setting, batch_size: int) -> str:
    return f"diffusion-{setting}-batch{batch_size}.png".replace(", ", "-").replace(":", "_")
