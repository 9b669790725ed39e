"""`thinbit tune` and `thinbit quantize` for a diffusers pipeline."""

import inspect
import json
import math
import re
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from thinbit.cli.convert import check_out
from thinbit.cli.output import Output
from thinbit.diffusion import optimize
from thinbit.diffusion.compare import image_path
from thinbit.errors import ThinbitError
from thinbit.files import as_path
from thinbit.formats.schemes import parse
from thinbit.io.checkpoint.api import save
from thinbit.io.folder import MANIFEST, PLAN
from thinbit.io.pipeline_source import models_of, open_pipeline
from thinbit.nn.plan import Plan
from thinbit.nn.record import dtype_name
from thinbit.nn.sites import model_bytes
from thinbit.report import tables

PSNR_NOTE = re.compile(r"^PSNR of .*: (-?[\d.]+) dB")
BINNING = "use_resolution_binning"


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """What `tune` draws. None where the user left it to the pipeline."""

    prompts: list[str] | None
    steps: int | None
    height: int | None
    width: int | None
    options: list[str]
    """Each is NAME=VALUE."""
    images: Path | None

    def call_options(self) -> dict[str, Any]:
        named = {"num_inference_steps": self.steps, "height": self.height, "width": self.width}
        options: dict[str, Any] = {name: value for name, value in named.items() if value is not None}
        for option in self.options:
            name, equals, value = option.partition("=")
            if not name or not equals:
                raise ThinbitError(f"--call-option: '{option}' is not NAME=VALUE, such as guidance_scale=3.5.")
            if name in options:
                raise ThinbitError(f"--call-option: {name} is given twice. Keep one.")
            options[name] = _value(value)
        return options


def tune(
    name: str,
    out: Path,
    budget: float | None,
    time_limit: float | None,
    schemes: list[str] | None,
    skip: list[str],
    text_encoder: str | None,
    drawing: Drawing,
    device: str | None,
    dtype: str | None,
) -> Output:
    start = time.monotonic()
    # Every mistake that can be found before the long work is.
    _check(name, out, text_encoder)
    for scheme in schemes or ():
        parse(scheme)
    options = drawing.call_options()
    if drawing.images and image_path(drawing.images).resolve().is_relative_to(as_path(out).resolve()):
        raise ThinbitError("--images: is inside --out, which holds only the checkpoint. Choose a file outside it.")
    pipeline = open_pipeline(name, device, dtype)
    if (drawing.height or drawing.width) and BINNING in inspect.signature(pipeline.__call__).parameters:
        options.setdefault(BINNING, False)  # PixArt would draw at its trained size, and resize the image

    before = _bytes(pipeline)
    plan = optimize(
        pipeline,
        "auto",
        text_encoder=text_encoder,
        skip=skip,
        budget=budget,
        schemes=schemes,
        time_limit=None if time_limit is None else max(0.0, time_limit - (time.monotonic() - start)),
        prompts=drawing.prompts,
        call_options=options,
        images=drawing.images,
    )
    save(pipeline, out)

    result, elapsed, (sizes, data) = plan.result, time.monotonic() - start, _saved(pipeline, plan, out, before)
    assert result is not None and result.seconds and result.float_seconds
    lines = [
        *_summary(plan),
        "",
        f"{result.device}; {result.kernels_timed} kernels timed; {elapsed:.0f} s. "
        f"Each layer is in {out / 'transformer' / PLAN}.",
        "Speed and size are the transformer's. Float runs the optimized step too.",
        "",
        *tables.float_beside_tuned(result, dtype_name(pipeline.transformer.dtype), 1, "steps"),
        "",
        *sizes,
    ]
    psnr = next((float(found[1]) for note in plan.notes if (found := PSNR_NOTE.match(note))), math.nan)
    speeds = {"unit": "steps/s", "speed": 1 / result.seconds, "float_speed": 1 / result.float_seconds}
    drawn = {"psnr": psnr, "images": str(drawing.images) if drawing.images else None, "call_options": options}
    return Output(lines, speeds | drawn | {"elapsed": elapsed} | asdict(result) | data)


def quantize(
    name: str,
    out: Path,
    scheme: str | None,
    plan_file: Path | None,
    skip: list[str],
    text_encoder: str | None,
    device: str | None,
    dtype: str | None,
) -> Output:
    _check(name, out, text_encoder)
    wanted = Plan.load(plan_file) if plan_file else str(parse(scheme or ""))
    pipeline = open_pipeline(name, device, dtype)
    before = _bytes(pipeline)
    plan = optimize(pipeline, wanted, text_encoder=text_encoder, skip=skip, compile=False)
    save(pipeline, out)
    lines, data = _saved(pipeline, plan, out, before)
    transformer = {"bytes": _bytes(pipeline)["transformer"], "float_bytes": before["transformer"]}
    return Output([*_summary(plan), "", *lines], transformer | data)


def _check(name: str, out: Path, text_encoder: str | None) -> None:
    check_out(name, out)
    folder = as_path(out).resolve()
    if folder.parent == as_path(name).resolve() and (folder.parent / MANIFEST).is_file():
        raise ThinbitError(f"--out: {out} is inside the checkpoint {name}, which would be damaged. Choose another.")
    if text_encoder is not None:
        try:
            parse(text_encoder)
        except ThinbitError as error:
            raise ThinbitError(f"--text-encoder: {error}") from None


def _value(text: str) -> object:
    """Python's spelling of a constant is taken too: as a string, "False" would be true."""
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
    if isinstance(value, float) and not math.isfinite(value):
        raise ThinbitError(f"--call-option: {text} is not a finite number. Give one.")
    return value


def _bytes(pipeline: Any) -> dict[str, int]:
    return {key: model_bytes(model) for key, model in models_of(pipeline).items()}


def _summary(plan: Plan) -> list[str]:
    return [*tables.plan_summary(plan), *([f"Attention: {plan.attention}."] if plan.attention else [])]


def _saved(pipeline: Any, plan: Plan, out: Path, before: dict[str, int]) -> tuple[list[str], dict[str, Any]]:
    """The last lines of either command, and their JSON."""
    old, new = sum(before.values()), sum(_bytes(pipeline).values())
    load = f"thinbit.load({str(out)!r}, device={str(pipeline.device)!r})"
    command = f"pipeline = {load}; thinbit.diffusion.optimize(pipeline)"
    lines = [f"The whole pipeline: {tables.size(old)} -> {tables.size(new)}", f"Run it: {command}"]
    data = {"out": str(out), "run": command, "pipeline_bytes": new, "float_pipeline_bytes": old}
    return lines, data | {"notes": list(plan.notes), "plan": plan.to_dict()}
