"""Applies one scheme or a plan to any model of transformers, or a pipeline, without measuring, and saves it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from thinbit.diffusion import optimize
from thinbit.errors import ThinbitError, listing
from thinbit.formats.schemes import parse
from thinbit.io import gguf
from thinbit.io.checkpoint import streaming
from thinbit.io.checkpoint.compressed_writer import CompressedWriter
from thinbit.io.checkpoint.exporting import outline_of
from thinbit.io.checkpoint.servable import Servable
from thinbit.io.checkpoint.writers import COMPRESSED, GGUF
from thinbit.io.data.text import Text, read_text
from thinbit.io.hub.names import NotStreamable
from thinbit.io.pipeline_source import open_pipeline
from thinbit.io.text_model import open_model, open_source
from thinbit.measure.device import device_for
from thinbit.nn.fuse import SIBLINGS, fusing
from thinbit.nn.plan import Layer, Plan
from thinbit.nn.quantize import choose, match
from thinbit.nn.sites import find_sites, model_bytes
from thinbit.nn.slices import Slice
from thinbit.quantization.api import quantize as quantize_model
from thinbit.recipes.data import gather
from thinbit.recipes.effort import Effort
from thinbit.recipes.job import Job, Kind, Saved, completed, component_bytes, save_pipeline, save_text_model


@dataclass(frozen=True, kw_only=True)
class QuantizeJob(Job):
    scheme: str | None = None
    plan: Path | None = None
    embeddings: bool = False

    @property
    def with_tables(self) -> bool:
        """In GGUF, as llama-quantize has it, a table is quantized like any other matrix."""
        return self.embeddings or self.saved_format == GGUF


def quantize(job: QuantizeJob) -> Saved:
    if (job.scheme is None) == (job.plan is None):
        raise ThinbitError("give either `scheme`, such as scheme='int8', or plan=....")
    if (job.text or job.dataset) and job.effort is Effort.fast:
        raise ThinbitError("`effort`: fast does not calibrate, so it has no use for `text` or `dataset`.")
    is_pipeline = job.validate()
    wanted = Plan.load(job.plan) if job.plan else str(parse(job.scheme or ""))
    return completed(job, _quantize_pipeline(job, wanted) if is_pipeline else _quantize_text_model(job, wanted))


def _quantize_pipeline(job: Job, wanted: str | Plan) -> Saved:
    pipeline = open_pipeline(job.model, job.device, job.dtype)
    float_sizes = component_bytes(pipeline)
    plan = optimize(pipeline, wanted, text_encoder=job.text_encoder, skip=job.skip, compile=False)
    return save_pipeline(pipeline, job.out, plan, float_sizes)


def _quantize_text_model(job: QuantizeJob, wanted: str | Plan) -> Saved:
    text = read_text(job.text, job.dataset, job.fields)
    calibrated = text or (isinstance(wanted, Plan) and wanted.calibrated)
    effort = job.effort or (Effort.normal if calibrated else Effort.fast)
    try:
        if effort is not Effort.fast:
            raise NotStreamable("calibration runs it")
        if job.saved_format == GGUF:
            raise NotStreamable("GGUF is written from it")
        source = open_source(job.model, job.dtype)
    except NotStreamable as why:
        saved = _quantize_in_memory(job, wanted, text, effort)
        return replace(saved, notes=(f"The whole model was in memory, since {why}.", *saved.notes))
    format, device = job.saved_format, device_for(job.device)
    floats = _check_export(source.model, wanted, job)
    result = streaming.quantize(
        job.model,
        source,
        job.out,
        wanted,
        job.skip,
        format,
        device,
        stored_dtypes=not job.dtype,
        floats=floats,
        embeddings=job.with_tables,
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


def _quantize_in_memory(job: QuantizeJob, wanted: str | Plan, text: Text | None, effort: Effort) -> Saved:
    opened = open_model(job.model, job.device, job.dtype, for_text=effort is not Effort.fast)
    model = opened.model
    float_bytes, floats = model_bytes(model), _check_export(model, wanted, job)
    skip = [*job.skip, *floats]
    calibration, used = None, []

    if effort is not Effort.fast:
        choose(match(wanted, find_sites(model, skip)))  # refuses a wrong layer name before any text is generated
        data = gather(opened, text, effort, evaluation=False)
        calibration, used = data.calibration, [text.describe(data.tokens)] if text else []
    if job.saved_format == COMPRESSED:
        wanted = _share_tensor_scales(model, wanted, skip)
    plan = quantize_model(
        model,
        wanted,
        skip=skip,
        calibration=calibration,
        effort=effort if calibration else None,
        fold=job.fold,
        embeddings=job.with_tables,
    )
    plan = replace(plan, layers=tuple(replace(row, reason=floats.get(row.name, row.reason)) for row in plan))
    saved = save_text_model(opened, job, plan, float_bytes)
    return replace(saved, notes=(*used, *saved.notes))


def _share_tensor_scales(model: Any, wanted: str | Plan, skip: Sequence[str]) -> str | Plan:
    """Fuses the nvfp4 layers that vLLM fuses, and returns the plan for that model. The export splits them again."""
    sites = find_sites(model, skip)
    schemes = {site.name: scheme for site, (scheme, _) in choose(match(wanted, sites), values=False)[0].items()}
    groups = [[site.name for site in group] for group in Servable(outline_of(model)).fused]
    groups = [
        group for group in groups if all(n in schemes and schemes[n].weights.format.has_tensor_scale for n in group)
    ]
    children = [tuple(name.rpartition(".")[2] for name in group) for group in groups]
    siblings = {each: SIBLINGS.get(each, f"{each[0]}_fused") for each in children}
    with fusing(model, lambda site: any(site.name == group[0] for group in groups), siblings):
        pass
    if isinstance(wanted, str):
        return wanted
    rows = {layer.name: layer for layer in wanted}
    for group, own in zip(groups, children, strict=True):
        name = f"{group[0].rpartition('.')[0]}.{siblings[own]}"
        if isinstance(model.get_submodule(group[0]), Slice):
            rows = {key: row for key, row in rows.items() if key not in group}
            rows[name] = Layer(name=name, scheme=str(schemes[group[0]]))
    return replace(wanted, layers=tuple(rows.values()))


def _check_export(model: Any, wanted: str | Plan, job: QuantizeJob) -> dict[str, str]:
    """Refuses what the format or the server cannot take. Returns the layers that stay in float, with the reasons."""
    if job.saved_format not in (COMPRESSED, GGUF) and job.server is None:
        return {}
    choices, _ = choose(match(wanted, find_sites(model, job.skip, embeddings=job.with_tables)), values=False)
    if job.saved_format == GGUF:
        gguf.check_model(model, None)
        faults = defaultdict(list)
        for site, (scheme, _) in choices.items():
            if fault := gguf.refusal(site, scheme):
                faults[f"{scheme}: {fault}"].append(site.name)
        if faults:
            raise ThinbitError(f"llama.cpp cannot run {listing(faults)}. Use {', '.join(gguf.SCHEMES)}, or skip them.")
        return {}
    outline, schemes = outline_of(model), {site.name: scheme for site, (scheme, _) in choices.items()}
    floats = Servable(outline).left_in_float(schemes, served=job.server is not None)
    CompressedWriter(outline, {name: scheme for name, scheme in schemes.items() if name not in floats})
    return floats
