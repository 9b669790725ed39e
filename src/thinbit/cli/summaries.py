"""The results of `tune`, `quantize`, `eval` and `generate`, as lines and as JSON."""

import shlex
from dataclasses import asdict, replace
from typing import Any

from thinbit.cli.output import Output
from thinbit.io.checkpoint.writers import OWN
from thinbit.io.folder import PLAN
from thinbit.recipes.evaluate import Evaluation
from thinbit.recipes.generate import Generation
from thinbit.recipes.job import Job, Kind, Saved
from thinbit.recipes.tune import TunedPipeline, TunedTextModel, TuneJob
from thinbit.report import tables

UNITS = {Kind.LANGUAGE_MODEL: "tokens", Kind.ENCODER: "texts", Kind.EMBEDDING_MODEL: "texts", Kind.PIPELINE: "steps"}
NO_LOOPS = {"workload": None, "loop": None, "float_loop": None, "notes": ()}
OWN_TEXT = "text that the model wrote; --text gives a perplexity that others can compare"


def tuned(job: TuneJob, tuned: TunedTextModel | TunedPipeline) -> Output:
    plan, unit = tuned.saved.plan, UNITS[tuned.saved.kind]
    result = plan.result
    assert result
    result = replace(result, bytes=tuned.saved.bytes) if tuned.saved.gguf else result
    closing, data = _saved(job, tuned.saved)
    data |= asdict(result) | {"elapsed": tuned.elapsed, "unit": f"{unit}/s"}
    speeds = (seconds and tuned.amount / seconds for seconds in (result.seconds, result.float_seconds))
    data |= dict(zip(("speed", "float_speed"), speeds, strict=True))
    about, plan_file, failure = list(tuned.about), job.out / PLAN, None
    if isinstance(tuned, TunedPipeline):
        plan_file = job.out / "transformer" / PLAN
        data |= {"psnr": tuned.psnr, "images": job.images, "call_options": tuned.call_options}
    else:
        failure = tuned.report_failure
        report = None if failure else job.report
        data |= {"bits": tuned.bits, "effort": tuned.effort, "report": report}
        data |= asdict(tuned.loops) if tuned.loops else NO_LOOPS
        data |= {"draft": [*map(asdict, tuned.draft_gains)]} if job.draft else {}
        if tuned.bits:
            about.insert(0, f"{tuned.bits:.2f} bits a weight, over the layers that may be quantized.")
        if report:
            about.append(f"The report is in {report}.")
    took = f"{result.device}; {result.kernels_timed} kernels timed; {tuned.elapsed:.0f} s."
    took += "" if job.is_one_file else f" Each layer is in {plan_file}."
    comparison = tables.float_beside_tuned(result, tuned.dtype, tuned.amount, unit)
    failure = " ".join(filter(None, (failure, tuned.saved.upload_failure))) or None
    return Output([*tables.plan_summary(plan), "", took, *about, "", *comparison, "", *closing], data, failure)


def quantized(job: Job, saved: Saved) -> Output:
    closing, data = _saved(job, saved)
    if saved.kind is not Kind.PIPELINE:
        closing.insert(0, f"{tables.size(saved.float_bytes)} -> {tables.size(saved.bytes)}")
        data |= {"notes": saved.notes, "streamed": saved.streamed}
    return Output([*tables.plan_summary(saved.plan), *saved.notes, "", *closing], data, saved.upload_failure)


def _saved(job: Job, saved: Saved) -> tuple[list[str], dict[str, Any]]:
    """The last lines of both commands, and the JSON that they share."""
    out, lines = str(job.out), []
    data = {"out": out, "bytes": saved.bytes, "float_bytes": saved.float_bytes, "plan": saved.plan.to_dict()}
    load = f"thinbit.load({out!r}, device={str(saved.device)!r})"
    if saved.kind is Kind.PIPELINE:
        before, after = saved.float_pipeline_bytes, saved.pipeline_bytes
        lines.append(f"The whole pipeline: {tables.size(before)} -> {tables.size(after)}")
        data |= {"pipeline_bytes": after, "float_pipeline_bytes": before, "notes": saved.plan.notes}
        command = f"pipeline = {load}; thinbit.diffusion.optimize(pipeline)"
    elif saved.gguf:
        command = shlex.join(["llama-server", "--model", str(saved.gguf)])
    elif saved.served:
        command = shlex.join(["vllm", "serve", out])
    elif saved.kind is Kind.LANGUAGE_MODEL:
        device = ["--device", job.device] if job.device else []
        command = shlex.join(["thinbit", "generate", out, "--prompt", "Why is the sky blue?", *device])
    elif saved.kind is Kind.EMBEDDING_MODEL and saved.format == OWN:
        command = f"import thinbit; model = SentenceTransformer({out!r}, device={str(saved.device)!r})"
    else:
        command = f"model = {load}"
    if sent := saved.upload:
        lines.append(f"Uploaded to {sent.url}: {', '.join(sent.files)}")
        if sent.held_back:
            lines.append(f"Not uploaded, since they may be data or logs: {', '.join(sent.held_back)}")
        data |= {"url": sent.url, "uploaded": sent.files, "not_uploaded": sent.held_back}
    return [*lines, f"Run it: {command}"], {"run": command, **data}


def evaluated(model: str, result: Evaluation, notes: list[str]) -> Output:
    against = f" against {result.reference}" if result.reference else ""
    source = result.text or (OWN_TEXT if result.causal else "the built-in sample")
    lines = [f"{model}{against}, in {result.dtype}, on {source}", *tables.scores(result.scores), *notes]
    data = {"model": model, "reference": result.reference, "text": result.text, "dtype": result.dtype, "notes": notes}
    return Output(lines, data | result.scores)


def generated(result: Generation, *, from_file: bool) -> Output:
    """The answer to a single --prompt has no lines, since it was streamed."""
    answers = list(zip(result.prompts, result.answers, strict=True))
    lines, data = [], asdict(result.answers[0])
    if len(answers) > 1 or from_file:
        lines = ["\n\n".join(f"> {prompt}\n{answer.text}" for prompt, answer in answers)]
        data = {"answers": [{"prompt": prompt, **asdict(answer)} for prompt, answer in answers]}
    data |= {"tokens_per_second": result.tokens_per_second, "loop": result.loop}
    data |= {"notes": [*result.slow_layers, *result.notes]}
    data |= {"startup_seconds": result.startup_seconds, "first_token_seconds": result.first_token_seconds}
    count = sum(len(answer.tokens) for answer in result.answers)
    remarks = [
        f"{count} tokens, {result.tokens_per_second:.1f} tokens/s, {result.loop} loop",
        f"start-up {result.startup_seconds:.1f} s, first token {result.first_token_seconds * 1e3:,.1f} ms",
        *(f"slow: a layer {reason}" for reason in result.slow_layers),
        *result.notes,
    ]
    return Output(lines, data, remarks=remarks)
