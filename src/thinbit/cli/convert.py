"""`thinbit tune` and `thinbit quantize`: the commands that write a checkpoint."""

import shlex
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from thinbit.bench.decode import Workload
from thinbit.cli.decoding import Decoding
from thinbit.cli.output import Output
from thinbit.cli.workload import Wanted, fitted
from thinbit.errors import ThinbitError
from thinbit.files import as_path
from thinbit.formats.schemes import parse
from thinbit.io.checkpoint import save
from thinbit.io.folder import PLAN, check_output
from thinbit.io.text import read_documents
from thinbit.io.text_model import TextModel, open_model
from thinbit.llm import corpus
from thinbit.nn import quantize as quantizing
from thinbit.nn.plan import ATTRIBUTE, Plan
from thinbit.nn.record import dtype_name
from thinbit.nn.sites import find_sites, model_bytes
from thinbit.report import tables
from thinbit.tune.autoquant import autoquant, open_sites

SEQUENCES, LENGTH = 24, 128
BATCH = {"cpu": 2, "cuda": 4}
"""Sequences at once. The backward pass through one batch is the peak of memory."""
BUDGET = 0.02
ENCODER_TEXTS = 64
PROMPT_TOKENS = 16
NEW_TOKENS = {"cpu": 32, "cuda": 128}
OWN_TEXT_SHARE = 0.8
"""Of the budget. The rest is a margin for other people's text, on which nothing was verified."""


def tune(
    name: str,
    out: Path,
    budget: float | None,
    max_size: int | None,
    time_limit: float | None,
    text: Path | None,
    schemes: list[str] | None,
    skip: list[str],
    wanted: Wanted,
    device: str | None,
    dtype: str | None,
) -> Output:
    start, budget = time.monotonic(), BUDGET if budget is None else budget
    # Every mistake that can be found before the long work is.
    check_out(name, out)
    for scheme in schemes or ():
        parse(scheme)
    documents = read_documents(text) if text else None
    opened = open_model(name, device, dtype)
    model, tokenizer = opened.model, opened.tokenizer
    open_sites(model, find_sites(model, skip))

    decoding, share = None, 1.0
    if opened.causal:
        default = Workload(prompt_tokens=PROMPT_TOKENS, new_tokens=NEW_TOKENS.get(model.device.type, NEW_TOKENS["cpu"]))
        workload = fitted(wanted, default, model, model.device)
        if documents:
            rows = corpus.windows(model, tokenizer, documents, SEQUENCES, LENGTH)
        else:
            with opened.running():
                rows, share = corpus.self_written(model, tokenizer, SEQUENCES, LENGTH, seed=0), OWN_TEXT_SHARE
        batches = corpus.causal_batches(model, rows, BATCH.get(model.device.type, BATCH["cpu"]))
        amount, unit = workload.batch * workload.new_tokens, "tokens"
        with opened.running():
            decoding = Decoding(model, workload, rows)
    elif flags := wanted.flags():
        raise ThinbitError(f"{flags[0]}: {name} is an encoder, which generates nothing. It is timed on --text.")
    else:
        batches = corpus.encoder_batches(model, tokenizer, documents or corpus.sample_texts(), ENCODER_TEXTS)
        amount, unit = sum(len(batch["input_ids"]) for batch in batches), "texts"

    plan = autoquant(
        model,
        batches,
        budget=budget * share,
        workload=decoding,
        max_bytes=max_size,
        time_limit=None if time_limit is None else max(0.0, time_limit - (time.monotonic() - start)),
        schemes=schemes,
        skip=skip,
    )
    assert plan.result is not None and plan.result.seconds and plan.result.float_seconds
    result = replace(plan.result, budget=None if plan.result.budget is None else budget)
    speeds = {"speed": amount / plan.result.seconds, "float_speed": amount / plan.result.float_seconds}
    plan = replace(plan, result=result)
    setattr(model, ATTRIBUTE, plan)
    timed: dict[str, Any] = {"workload": None, "loop": None, "float_loop": None, "notes": []}
    about = [f"Timed on {amount} texts."]
    if decoding:
        timed, about = decoding.report()
    save(model, out, tokenizer=tokenizer)

    elapsed, command = time.monotonic() - start, _command(opened, out, device)
    lines = [
        *tables.plan_summary(plan),
        "",
        f"{result.device}; {result.kernels_timed} kernels timed; {elapsed:.0f} s. Each layer is in {out / PLAN}.",
        *about,
        "",
        *tables.float_beside_tuned(result, dtype_name(model.dtype), amount, unit),
        "",
        f"Run it: {command}",
    ]
    data = {"out": str(out), "run": command, "unit": f"{unit}/s", **speeds, "elapsed": elapsed}
    return Output(lines, data | timed | asdict(result) | {"plan": plan.to_dict()})


def quantize(
    name: str,
    out: Path,
    scheme: str | None,
    plan_file: Path | None,
    skip: list[str],
    device: str | None,
    dtype: str | None,
) -> Output:
    check_out(name, out)
    wanted = Plan.load(plan_file) if plan_file else str(parse(scheme or ""))
    opened = open_model(name, device, dtype)
    before = model_bytes(opened.model)
    plan = quantizing.quantize(opened.model, wanted, skip=skip)
    save(opened.model, out, tokenizer=opened.tokenizer)
    after, command = model_bytes(opened.model), _command(opened, out, device)
    lines = [*tables.plan_summary(plan), "", f"{tables.size(before)} -> {tables.size(after)}", f"Run it: {command}"]
    return Output(
        lines, {"out": str(out), "run": command, "bytes": after, "float_bytes": before, "plan": plan.to_dict()}
    )


def check_out(name: str, out: Path) -> None:
    folder = as_path(out)
    check_output(folder)
    if name and folder.exists() and as_path(name).resolve() == folder.resolve():
        raise ThinbitError(f"--out: {out} is the model itself, whose float weights would be lost. Choose another.")


def _command(opened: TextModel, out: Path, device: str | None) -> str:
    if opened.causal:
        options = ["--device", device] if device else []
        return shlex.join(["thinbit", "generate", str(out), "--prompt", "Why is the sky blue?", *options])
    return f"model = thinbit.load({str(out)!r}, device={str(opened.model.device)!r})"
