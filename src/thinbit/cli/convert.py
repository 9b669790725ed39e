"""`thinbit tune` and `thinbit quantize`: the commands that write a checkpoint."""

import math
import shlex
import time
import warnings
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from thinbit.autotune.arguments import make_job, open_sites
from thinbit.autotune.autoquant import BUDGET, apply_decision, decide
from thinbit.autotune.curve import survey
from thinbit.autotune.pipeline import analyze
from thinbit.bench.decode import Workload
from thinbit.cli.data import gather
from thinbit.cli.decoding import Decoding
from thinbit.cli.options import Effort
from thinbit.cli.output import Output
from thinbit.cli.workload import Wanted, fitted
from thinbit.errors import ThinbitError, first_line
from thinbit.files import as_path, check_writable, write_bytes
from thinbit.formats.schemes import parse
from thinbit.io.checkpoint import streaming
from thinbit.io.checkpoint.api import save
from thinbit.io.checkpoint.exporting import outline_of
from thinbit.io.checkpoint.writers import COMPRESSED, CompressedWriter, Servable, is_tied
from thinbit.io.data import read_documents
from thinbit.io.folder import PLAN, check_output
from thinbit.io.text_model import TextModel, device_for, open_model, open_source
from thinbit.models.causal import is_causal
from thinbit.nn.fuse import fuse
from thinbit.nn.plan import ATTRIBUTE, Plan
from thinbit.nn.quantize import choose, match
from thinbit.nn.record import dtype_name
from thinbit.nn.sites import find_sites, model_bytes
from thinbit.quantization import api as quantizing
from thinbit.report import page, tables

PROMPT_TOKENS = 16
NEW_TOKENS = {"cpu": 32, "cuda": 128}
OWN_TEXT_SHARE = 0.8
"""Of the budget. The rest is a margin for other people's text, on which nothing was verified."""
OWN_KERNELS = "The times are of thinbit's kernels. The server has its own, so measure its speed there."
TOO_SHORT = "The text was too short to calibrate on, so the weights were rounded without data."


@dataclass(frozen=True, kw_only=True)
class Limits:
    budget: float | None
    max_size: int | None
    bits: float | None
    seconds: float | None


@dataclass(frozen=True, kw_only=True)
class Rounding:
    effort: Effort | None
    text: Path | None
    fold: bool


@dataclass(frozen=True, kw_only=True)
class Target:
    out: Path
    format: str
    served: bool = False
    """The plan must suit vLLM."""


def tune(
    name: str,
    target: Target,
    limits: Limits,
    rounding: Rounding,
    schemes: list[str] | None,
    skip: list[str],
    wanted: Wanted,
    report: Path | None,
    device: str | None,
    dtype: str | None,
) -> Output:
    start, out, effort = time.monotonic(), target.out, rounding.effort or Effort.normal
    budget = float(BUDGET) if limits.budget is None and limits.bits is None else limits.budget
    # Every mistake that can be found before the long work is.
    check_out(name, out)
    report = report and _checked_report(report, out, rounding.text)
    for scheme in schemes or ():
        parse(scheme)
    documents = read_documents(rounding.text) if rounding.text else None
    opened = open_model(name, device, dtype)
    model = opened.model
    open_sites(model, find_sites(model, skip))
    offer = None
    if target.served or target.format == COMPRESSED:
        offer = Servable(outline_of(model), skip).offer(served=target.served)
    if opened.causal:
        default = Workload(prompt_tokens=PROMPT_TOKENS, new_tokens=NEW_TOKENS.get(model.device.type, NEW_TOKENS["cpu"]))
        workload = fitted(wanted, default, model, model.device)
    elif flags := wanted.flags():
        raise ThinbitError(f"{flags[0]}: {name} is an encoder, which generates nothing. It is timed on --text.")

    data, decoding = gather(opened, documents, effort), None
    if data.rows is not None:
        amount, unit = workload.batch * workload.new_tokens, "tokens"
        with opened.running():
            decoding = Decoding(model, workload, data.rows)
    else:
        amount, unit = sum(len(batch["input_ids"]) for batch in data.batches), "texts"
    tuning = make_job(
        model,
        data.batches,
        workload=decoding,
        max_bytes=limits.max_size,
        bits=limits.bits,
        calibration=data.calibration,
        fold=rounding.fold,
        time_limit=None if limits.seconds is None else max(0.0, limits.seconds - (time.monotonic() - start)),
        schemes=schemes,
        skip=skip,
        refusal=offer,
    )
    analysis = analyze(
        tuning, estimate_errors=budget != math.inf or report is not None, every_option=report is not None
    )
    share = OWN_TEXT_SHARE if opened.causal and not documents else 1.0
    decision = decide(analysis, budget and budget * share, cap_first=limits.budget is None)
    findings = report and survey(analysis, decision)
    bits = tuning.size.bits_of(decision.chosen.assignment)
    plan = apply_decision(analysis, decision)
    if data.calibration is None and effort is not Effort.fast and decision.chosen.assignment:
        plan = replace(plan, notes=(*plan.notes, TOO_SHORT))
    del tuning, analysis
    assert plan.result is not None and plan.result.seconds and plan.result.float_seconds
    result = replace(plan.result, budget=None if plan.result.budget is None else budget)
    speeds = {"speed": amount / plan.result.seconds, "float_speed": amount / plan.result.float_seconds}
    plan = replace(plan, result=result)
    setattr(model, ATTRIBUTE, plan)
    timed: dict[str, Any] = {"workload": None, "loop": None, "float_loop": None, "notes": []}
    about = [f"Timed on {amount} texts."]
    if decoding:
        timed, about = decoding.report()
    about += [OWN_KERNELS] * target.served + _save(opened, target)
    failure = None
    if report and findings:
        judged = (
            f"Judged on {rounding.text.name if rounding.text else 'its own text' if opened.causal else 'a sample'}."
        )
        failure = _write_report(report, page.render(name, plan, findings, [*about, judged]), out)

    elapsed, command = time.monotonic() - start, _command(model, target, device, model.device)
    lines = [
        *tables.plan_summary(plan),
        "",
        f"{result.device}; {result.kernels_timed} kernels timed; {elapsed:.0f} s. Each layer is in {out / PLAN}.",
        *([f"{bits:.2f} bits a weight, over the layers that may be quantized."] if bits else []),
        *about,
        *([f"The report is in {report}."] if report and not failure else []),
        "",
        *tables.float_beside_tuned(result, dtype_name(model.dtype), amount, unit),
        "",
        f"Run it: {command}",
    ]
    facts = {"out": str(out), "run": command, "unit": f"{unit}/s", **speeds, "elapsed": elapsed}
    facts |= {"bits": bits, "effort": effort.value, "report": str(report) if report and not failure else None}
    return Output(lines, facts | timed | asdict(result) | {"plan": plan.to_dict()}, failure)


def quantize(
    name: str,
    target: Target,
    scheme: str | None,
    plan_file: Path | None,
    rounding: Rounding,
    skip: list[str],
    device: str | None,
    dtype: str | None,
) -> Output:
    check_out(name, target.out)
    wanted = Plan.load(plan_file) if plan_file else str(parse(scheme or ""))
    documents = read_documents(rounding.text) if rounding.text else None
    calibrated = isinstance(wanted, Plan) and wanted.calibrated
    effort = rounding.effort or (Effort.normal if documents or calibrated else Effort.fast)
    source = open_source(name, device, dtype) if effort is Effort.fast else "calibration runs it"
    if isinstance(source, str):
        opened = open_model(name, device, dtype)
        model, before = opened.model, model_bytes(opened.model)
        if target.format == COMPRESSED:
            skip = [*skip, *_check_export(model, wanted, skip)]
            if isinstance(wanted, str) and parse(wanted).weights.format.name == "nvfp4":
                fuse(model)  # for one tensor scale. They are written apart again.
        calibration = None
        if effort is not Effort.fast:
            choose(match(wanted, find_sites(model, skip)))  # refuses a wrong name before any text is written
            calibration = gather(opened, documents, effort, judging=False).calibration
        plan = quantizing.quantize(model, wanted, skip=skip, calibration=calibration, fold=rounding.fold)
        notes, after = [f"The whole model was in memory, since {source}.", *_save(opened, target)], model_bytes(model)
    else:
        result = streaming.quantize(name, *source, target.out, wanted, skip, target.format, device_for(device))
        model, plan, before, after, notes = source[0].model, result.plan, result.float_bytes, result.bytes, []
    command, sizes = (
        _command(model, target, device, device_for(device)),
        f"{tables.size(before)} -> {tables.size(after)}",
    )
    facts = {"out": str(target.out), "run": command, "bytes": after, "float_bytes": before, "notes": notes}
    facts |= {"streamed": not isinstance(source, str), "plan": plan.to_dict()}
    return Output([*tables.plan_summary(plan), *notes, "", sizes, f"Run it: {command}"], facts)


def _check_export(model: Any, wanted: str | Plan, skip: list[str]) -> list[str]:
    """Refuses before the long work. Returns the layers that are tied to an embedding, and so stay in float."""
    sites = find_sites(model, skip)
    tied = [site.name for site in sites if is_tied(site) and not site.reason and not site.quantized]
    choices = choose(match(wanted, sites))[0]
    CompressedWriter(outline_of(model), {site.name: scheme for site, (scheme, _) in choices.items()})
    return tied


def _save(opened: TextModel, target: Target) -> list[str]:
    """What `save` has to say."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        save(opened.model, target.out, tokenizer=opened.tokenizer, format=target.format)
    messages = [str(each.message) for each in caught]
    return [message.removeprefix("thinbit: ") for message in messages if message.startswith("thinbit: ")]


def check_out(name: str, out: Path) -> None:
    folder = as_path(out)
    check_output(folder)
    if name and folder.exists() and as_path(name).resolve() == folder.resolve():
        raise ThinbitError(f"--out: {out} is the model itself, whose float weights would be lost. Choose another.")


def _checked_report(report: Path, out: Path, text: Path | None) -> Path:
    file, folder = as_path(report), as_path(out).resolve()
    if file.is_dir() or file.resolve() in (folder, *folder.parents):
        raise ThinbitError(f"--report: {report} is a folder. Name a file, such as report.html.")
    if folder in file.resolve().parents:
        raise ThinbitError(f"--report: {report} is inside --out, which holds only the checkpoint. Put it beside it.")
    if file.suffix.lower() not in (".html", ".htm") or (text and file.resolve() == as_path(text).resolve()):
        raise ThinbitError(f"--report: {report} must end in .html, and must not be an input. Name another file.")
    check_writable(file.parent)
    return file


def _write_report(report: Path, content: bytes, out: Path) -> str | None:
    """Why it could not be written, if it could not."""
    try:
        report.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(report, content)
    except OSError as error:
        return f"--report: {report} cannot be written ({first_line(error)}). The tuned model is in {out}."
    return None


def _command(model: Any, target: Target, device: str | None, place: torch.device) -> str:
    if target.format == COMPRESSED:
        return shlex.join(["vllm", "serve", str(target.out)])
    if is_causal(model):
        options = ["--device", device] if device else []
        return shlex.join(["thinbit", "generate", str(target.out), "--prompt", "Why is the sky blue?", *options])
    return f"model = thinbit.load({str(target.out)!r}, device={str(place)!r})"
