"""Applies one scheme or a plan to any model of transformers, or a pipeline, without measuring, and saves it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from thinbit.diffusion import optimize
from thinbit.errors import ThinbitError
from thinbit.formats.schemes import parse
from thinbit.io.checkpoint import streaming
from thinbit.io.checkpoint.exporting import outline_of
from thinbit.io.checkpoint.writers import COMPRESSED, OWN, CompressedWriter, is_tied
from thinbit.io.data.text import Text, read_text
from thinbit.io.hub.names import NotStreamable
from thinbit.io.pipeline_source import open_pipeline
from thinbit.io.text_model import open_model, open_source
from thinbit.measure.device import device_for
from thinbit.nn.fuse import fuse
from thinbit.nn.plan import Plan
from thinbit.nn.quantize import choose, match
from thinbit.nn.sites import find_sites, model_bytes
from thinbit.quantization.api import quantize as quantize_model
from thinbit.recipes.data import gather
from thinbit.recipes.effort import Effort
from thinbit.recipes.job import Job, Kind, Saved, component_bytes, save_pipeline, save_text_model


@dataclass(frozen=True, kw_only=True)
class QuantizeJob(Job):
    scheme: str | None = None
    plan: Path | None = None


def quantize(job: QuantizeJob) -> Saved:
    if (job.scheme is None) == (job.plan is None):
        raise ThinbitError("give either `scheme`, such as scheme='int8', or plan=....")
    if (job.text or job.dataset) and job.effort is Effort.fast:
        raise ThinbitError("`effort`: fast does not calibrate, so it has no use for `text` or `dataset`.")
    is_pipeline = job.validate()
    wanted = Plan.load(job.plan) if job.plan else str(parse(job.scheme or ""))
    return _quantize_pipeline(job, wanted) if is_pipeline else _quantize_text_model(job, wanted)


def _quantize_pipeline(job: Job, wanted: str | Plan) -> Saved:
    pipeline = open_pipeline(job.model, job.device, job.dtype)
    float_sizes = component_bytes(pipeline)
    plan = optimize(pipeline, wanted, text_encoder=job.text_encoder, skip=job.skip, compile=False)
    return save_pipeline(pipeline, job.out, plan, float_sizes)


def _quantize_text_model(job: Job, wanted: str | Plan) -> Saved:
    text = read_text(job.text, job.dataset, job.fields)
    calibrated = text or (isinstance(wanted, Plan) and wanted.calibrated)
    effort = job.effort or (Effort.normal if calibrated else Effort.fast)
    try:
        if effort is not Effort.fast:
            raise NotStreamable("calibration runs it")
        source = open_source(job.model, job.dtype)
    except NotStreamable as why:
        saved = _quantize_in_memory(job, wanted, text, effort)
        return replace(saved, notes=(f"The whole model was in memory, since {why}.", *saved.notes))
    format, device = job.format or OWN, device_for(job.device)
    result = streaming.quantize(
        job.model, source, job.out, wanted, job.skip, format, device, stored_dtypes=not job.dtype
    )
    return Saved(
        kind=Kind.of(source.model, source.folder),
        format=format,
        device=device,
        plan=result.plan,
        bytes=result.bytes,
        float_bytes=result.float_bytes,
        notes=result.notes,
        streamed=True,
    )


def _quantize_in_memory(job: Job, wanted: str | Plan, text: Text | None, effort: Effort) -> Saved:
    opened = open_model(job.model, job.device, job.dtype, for_text=effort is not Effort.fast)
    model, skip = opened.model, list(job.skip)
    float_bytes = model_bytes(model)
    if job.format == COMPRESSED:
        skip += _check_export(model, wanted, skip)
        if isinstance(wanted, str) and parse(wanted).weights.format.name == "nvfp4":
            fuse(model)  # so that q/k/v, and gate/up, share a tensor scale. The export splits them again.
    calibration, used = None, []

    if effort is not Effort.fast:
        choose(match(wanted, find_sites(model, skip)))  # refuses a wrong layer name before any text is generated
        data = gather(opened, text, effort, evaluation=False)
        calibration, used = data.calibration, [text.describe(data.tokens)] if text else []
    plan = quantize_model(model, wanted, skip=skip, calibration=calibration, fold=job.fold)
    saved = save_text_model(opened, job, job.format or OWN, plan, float_bytes)
    return replace(saved, notes=(*used, *saved.notes))


def _check_export(model: Any, wanted: str | Plan, skip: Sequence[str]) -> list[str]:
    """Refuses what the export cannot hold. Returns the layers that are tied to an embedding, and so stay in float."""
    sites = find_sites(model, skip)
    tied = [site.name for site in sites if is_tied(site) and not site.reason and not site.quantized]
    choices, _ = choose(match(wanted, sites))
    CompressedWriter(outline_of(model), {site.name: scheme for site, (scheme, _) in choices.items()})
    return tied
