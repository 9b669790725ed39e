"""Measures, quantizes, verifies and saves the fastest text model or pipeline inside an accuracy budget."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from thinbit.autotune.arguments import Scope, make_job, make_scope, open_sites
from thinbit.autotune.autoquant import applied, decide
from thinbit.autotune.curve import survey
from thinbit.autotune.pipeline import Analysis, Decision, analyze
from thinbit.compilation.attach import attach
from thinbit.diffusion import optimize
from thinbit.diffusion.images import call_options, disable_binning, image_path, last_psnr
from thinbit.errors import ThinbitError, first_line
from thinbit.files import as_path, check_writable, write_bytes
from thinbit.formats.schemes import Scheme, parse
from thinbit.io import gguf
from thinbit.io.checkpoint.exporting import outline_of
from thinbit.io.checkpoint.servable import Servable
from thinbit.io.checkpoint.writers import COMPRESSED, GGUF
from thinbit.io.data.text import as_paths, read_text
from thinbit.io.hub.embedding import read_pooling
from thinbit.io.pipeline_source import open_pipeline
from thinbit.io.text_model import TextModel, open_model
from thinbit.llm.speculation.draft import Draft
from thinbit.measure.divergence import Cosine, Metric
from thinbit.nn.plan import ATTRIBUTE, Plan
from thinbit.nn.record import dtype_name
from thinbit.nn.sites import Site, find_sites, model_bytes
from thinbit.progress import bar
from thinbit.recipes import drafting
from thinbit.recipes.data import Data, gather
from thinbit.recipes.effort import Effort
from thinbit.recipes.job import Job, Saved, completed, component_bytes, save_pipeline, save_text_model
from thinbit.recipes.workload import Decoding, Encoding, Loops, Workload
from thinbit.report import page

PROMPT_TOKENS = 16
NEW_TOKENS = {"cpu": 32, "cuda": 128}
OWN_TEXT_SHARE = 0.8
"""The share of the budget for a model that is verified only on its own text. The rest is a margin for other text."""
DATA_SHARE, SEARCH_SHARE = 0.45, 0.92
"""Of the time that is left: for the work that grows with the text, and for all that comes before saving."""
WORKLOAD_SHARE = 0.02
"""Of the time that is left, for one run's decoding steps. It runs many times, and once in a slower loop."""
COMPILING_SECONDS = 120
"""With less time than this left, an encoder is timed uncompiled."""
DRAFT_SHARE, DRAFT_LENGTH = 0.3, 3
"""What the search leaves of the time for a draft, whose answers have this many times the workload's new tokens."""
OWN_KERNELS = "The times are of thinbit's kernels. The server has its own, so measure its speed there."
NOT_TIMED = "Nothing was timed. llama.cpp decodes as fast as it reads the file, so size took the place of time."
LESS_TEXT = "The time limit allowed only {:,} tokens of text."
ON_SAMPLES = "The model had no time to write its own text, so built-in passages took its place."
REUSED = "The calibration is that of an earlier run."
TOO_SHORT = "The text was too short to calibrate on, so the weights were quantized without data."


@dataclass(frozen=True, kw_only=True)
class TuneJob(Job):
    budget: float | None = None
    time_limit: float | None = None
    schemes: Sequence[str] | None = None
    # For text models
    metric: str | None = None
    max_bytes: int | None = None
    bits: float | None = None
    report: Path | None = None
    batch: int | None = None
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    draft: str | None = None
    # For pipelines
    prompts: Sequence[str] | None = None
    steps: int | None = None
    height: int | None = None
    width: int | None = None
    call_options: Mapping[str, Any] | None = None
    images: Path | None = None


@dataclass(frozen=True, kw_only=True)
class Tuned:
    saved: Saved
    dtype: str
    amount: int
    """The tokens, texts or denoising steps in one timed run."""
    about: list[str]
    """Says what was timed."""
    elapsed: float


@dataclass(frozen=True, kw_only=True)
class TunedTextModel(Tuned):
    bits: float | None
    effort: Effort
    loops: Loops | None
    """None for an encoder."""
    report_failure: str | None
    """Why the report could not be written. The model is saved all the same."""
    draft_gains: Sequence[drafting.Gain] = ()


@dataclass(frozen=True, kw_only=True)
class TunedPipeline(Tuned):
    psnr: float | None
    """In dB. It is inf for identical latents, and NaN for ones that are not finite."""
    call_options: dict[str, Any]


def tune(job: TuneJob, start: float | None = None) -> TunedTextModel | TunedPipeline:
    """The time limit counts from `start`, by `time.monotonic`, or else from now."""
    start = time.monotonic() if start is None else start
    is_pipeline = job.validate()
    for scheme in job.schemes or ():
        parse(scheme)
    return _tune_pipeline(job, start) if is_pipeline else _tune_text_model(job, start)


def _tune_pipeline(job: TuneJob, start: float) -> TunedPipeline:
    options = call_options(job.call_options, steps=job.steps, height=job.height, width=job.width)
    if job.images and image_path(job.images).resolve().is_relative_to(as_path(job.out).resolve()):
        raise ThinbitError("`images`: is inside `out`, which holds only the checkpoint. Choose a file outside it.")
    pipeline = open_pipeline(job.model, job.device, job.dtype)
    if job.height or job.width:
        disable_binning(pipeline, options)
    float_sizes = component_bytes(pipeline)
    plan = optimize(
        pipeline,
        "auto",
        text_encoder=job.text_encoder,
        skip=job.skip,
        budget=job.budget,
        schemes=job.schemes,
        time_limit=_time_left(job, start),
        prompts=job.prompts,
        call_options=options,
        images=job.images,
    )
    return TunedPipeline(
        saved=completed(job, save_pipeline(pipeline, job.out, plan, float_sizes)),
        dtype=dtype_name(pipeline.transformer.dtype),
        amount=1,
        about=["Speed and size are the transformer's. Float runs the optimized step too."],
        elapsed=time.monotonic() - start,
        psnr=last_psnr(pipeline.transformer),
        call_options=options,
    )


def _tune_text_model(job: TuneJob, start: float) -> TunedTextModel:
    for name in ("report", "batch", "prompt_tokens", "new_tokens", "draft"):
        if job.saved_format == GGUF and getattr(job, name):
            raise ThinbitError(f"`{name}`: is about thinbit's speed, and nothing is timed for llama.cpp. Leave it out.")
    if job.report:
        _check_report(job, job.report)
    text = read_text(job.text, job.dataset, job.fields)
    opened = open_model(job.model, job.device, job.dtype)
    model, effort = opened.model, job.effort or Effort.normal
    float_bytes = model_bytes(model)
    for_gguf = job.saved_format == GGUF
    scope, servable = _scope(job, model)
    workload, metric = _workload(job, opened), _metric(job, opened)
    draft = Draft(drafting.open_draft(job.draft, opened, job.device, job.dtype), model) if job.draft else None

    data = gather(opened, text, effort, seconds=_time_left(job, start, DATA_SHARE))
    if workload and data.ids is not None and not for_gguf:
        seconds = None if job.new_tokens else _time_left(job, start, WORKLOAD_SHARE)
        with opened.running():
            decoding = Decoding(model, workload, data.ids, seconds)
        amount = workload.batch * decoding.workload.new_tokens
    else:
        amount, decoding = sum(len(batch["input_ids"]) for batch in data.evaluation), None
    encoding = None if opened.causal or for_gguf else _encoding(job, model, data, start)
    amount = encoding.batch if encoding else amount
    share = OWN_TEXT_SHARE if opened.causal and not text else 1.0
    seconds = _time_left(job, start, SEARCH_SHARE - (DRAFT_SHARE if job.draft else 0))
    analysis, decision = _search(job, scope, data, decoding or encoding, metric, servable, share, seconds)
    bits = analysis.job.size.bits_of(decision.chosen.assignment)

    with bar("Saving"), applied(analysis, decision, lasting=job.report is None) as plan:
        plan = _as_saved(plan, job, data, share)
        setattr(model, ATTRIBUTE, plan)
        loops = decoding.loops() if decoding else None
        saved = completed(job, save_text_model(opened, job, plan, float_bytes))
        gains = []
        if decoding and draft is not None:
            timed = decoding.workload
            gains = drafting.gains(model, opened.tokenizer, draft, DRAFT_LENGTH * timed.new_tokens, timed.batch)
    about = loops.describe() if loops else [NOT_TIMED if for_gguf else f"Timed on {amount} texts."]
    about = encoding.describe() if encoding else about
    about += drafting.describe(job.draft, gains) if job.draft else []
    about += [text.describe(data.tokens)] if text else []
    about += [REUSED] if analysis.job.subject.calibration.reused and decision.chosen.assignment else []
    about += [OWN_KERNELS, *saved.notes] if job.server and not for_gguf else saved.notes
    failure = None
    if job.report:
        default_text = "its own text" if opened.causal and not data.on_samples else "a sample"
        names = [*(path.name for path in as_paths(job.text)), *filter(None, [job.dataset])]
        lines = [*about, f"Evaluated on {', '.join(names) or default_text}."]
        failure = _write_report(job, job.report, plan, analysis, decision, share, lines)
    return TunedTextModel(
        saved=saved,
        dtype=dtype_name(model.dtype),
        amount=amount,
        about=about,
        elapsed=time.monotonic() - start,
        bits=bits,
        effort=effort,
        loops=loops,
        report_failure=failure,
        draft_gains=gains,
    )


def _encoding(job: TuneJob, model: Any, data: Data, start: float) -> Encoding | None:
    """On a GPU, the model gets what `thinbit.optimize` would give it. None times the evaluation batches."""
    on_gpu, left = model.device.type == "cuda", _time_left(job, start)
    if not (on_gpu or job.batch or job.prompt_tokens):
        return None
    if on_gpu and not job.server and (left is None or left > COMPILING_SECONDS):
        attach(model)
    return Encoding(model, data.evaluation, job.batch, job.prompt_tokens)


def _scope(job: TuneJob, model: Any) -> tuple[Scope, Servable | None]:
    """Refuses a model that cannot be tuned, or a size that cannot be reached, before any text is generated."""
    for_gguf, servable = job.saved_format == GGUF, None
    open_sites(model, find_sites(model, job.skip))  # the exporters' checks expect a float model
    if for_gguf:
        gguf.check_model(model, None)
    elif job.server or job.saved_format == COMPRESSED:
        servable = Servable(outline_of(model), job.skip)
    scope = make_scope(
        model,
        max_bytes=job.max_bytes,
        bits=job.bits,
        schemes=job.schemes or (gguf.SCHEMES if for_gguf else None),
        skip=job.skip,
        refusal=servable.offer(served=bool(job.server)) if servable else gguf.refusal if for_gguf else None,
        embeddings=for_gguf,
    )
    return scope, servable


def _search(
    job: TuneJob,
    scope: Scope,
    data: Data,
    workload: Decoding | Encoding | None,
    metric: Metric | str | None,
    servable: Servable | None,
    share: float,
    seconds: float | None,
) -> tuple[Analysis, Decision]:
    """Finds a plan within `share` of the budget."""
    tuning = make_job(
        scope,
        data.evaluation,
        metric=metric,
        workload=workload,
        calibration=data.calibration,
        effort=job.effort if data.calibration else None,
        fold=job.fold,
        time_limit=seconds,
    )
    step = workload.fused_step if isinstance(workload, Decoding) else tuning.fused_step
    tuning = replace(tuning, fused_step=step, keeps_calibration=True)
    if servable:
        tuning = replace(tuning, siblings=servable.fused_groups([site for site in tuning.sites if not site.reason]))
    if job.saved_format == GGUF:
        tuning = replace(tuning, siblings=(), experts_alike=False, file_bytes=_gguf_bytes)
    budget = tuning.subject.metric.default_budget if job.budget is None and job.bits is None else job.budget
    reporting = job.report is not None
    analysis = analyze(tuning, estimate_errors=budget != math.inf or reporting, every_option=reporting)
    return analysis, decide(analysis, budget and budget * share, cap_first=job.budget is None)


def _as_saved(plan: Plan, job: TuneJob, data: Data, share: float) -> Plan:
    notes = [LESS_TEXT.format(data.tokens)] if data.cut_short else []
    notes += [ON_SAMPLES] if data.on_samples else []
    if data.calibration is None and job.effort is not Effort.fast and any(layer.kernels for layer in plan):
        notes.append(TOO_SHORT)
    if plan.result and plan.result.budget is not None:  # the whole budget, not its share
        plan = replace(plan, result=replace(plan.result, budget=float(f"{plan.result.budget / share:.15g}")))
    return replace(plan, notes=(*plan.notes, *notes))


def _write_report(
    job: TuneJob, file: Path, plan: Plan, analysis: Analysis, decision: Decision, share: float, about: list[str]
) -> str | None:
    """Returns why it could not be written. The model is float."""
    try:
        content = page.render(job.model, plan, survey(analysis, decision, share), about)
        as_path(file).parent.mkdir(parents=True, exist_ok=True)
        write_bytes(as_path(file), content)
    except (OSError, MemoryError, torch.OutOfMemoryError) as error:
        return f"`report`: {file} cannot be written ({first_line(error)}). The model is in {job.out}."
    return None


def _gguf_bytes(site: Site, scheme: Scheme) -> int | None:
    return None if gguf.refusal(site, scheme) else gguf.file_bytes(site, scheme)


def _metric(job: TuneJob, opened: TextModel) -> Metric | str | None:
    """None leaves it to the model's output."""
    if (job.metric or ("cosine" if opened.embeds else None)) != "cosine":
        return job.metric
    if opened.causal:
        raise ThinbitError(f"`metric`: cosine compares embeddings, and {job.model} is a language model. Leave it out.")
    return Cosine(read_pooling(opened.folder, opened.model.device))


def _workload(job: TuneJob, opened: TextModel) -> Workload | None:
    """None for an encoder."""
    sizes = {"batch": job.batch, "prompt_tokens": job.prompt_tokens, "new_tokens": job.new_tokens}
    if opened.causal:
        device = opened.model.device
        default = Workload(prompt_tokens=PROMPT_TOKENS, new_tokens=NEW_TOKENS.get(device.type, NEW_TOKENS["cpu"]))
        return default.fit(opened.model, device, **sizes)
    if job.new_tokens:
        raise ThinbitError(f"`new_tokens`: {job.model} is an encoder, which generates nothing. Leave it out.")
    Encoding.tokens_for(opened.model, job.prompt_tokens)
    return None


def _time_left(job: TuneJob, start: float, share: float = 1.0) -> float | None:
    return None if job.time_limit is None else max(0.0, job.time_limit - (time.monotonic() - start)) * share


def _check_report(job: TuneJob, report: Path) -> None:
    file, out = as_path(report), as_path(job.out).resolve()
    if file.is_dir() or out.is_relative_to(file.resolve()):
        raise ThinbitError(f"`report`: {report} is a folder. Name a file, such as report.html.")
    if file.resolve().is_relative_to(out):
        raise ThinbitError(f"`report`: {report} is inside `out`, which holds only the checkpoint. Put it beside it.")
    inputs = [as_path(each).resolve() for each in as_paths(job.text)]
    if file.suffix.lower() not in (".html", ".htm") or file.resolve() in inputs:
        raise ThinbitError(f"`report`: {report} must end in .html, and must not be an input. Name another file.")
    check_writable(file.parent)
