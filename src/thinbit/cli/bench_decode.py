"""`thinbit bench decode`."""

import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch

from thinbit.bench import decode as decoding
from thinbit.bench import presets
from thinbit.bench.decode import Measurement, Workload
from thinbit.cli.bench_results import bench_device, grouped, table, writable, write, written
from thinbit.cli.flags import with_flags
from thinbit.cli.output import Output
from thinbit.cli.workload import Wanted, check_fits, describe, fitted
from thinbit.errors import ThinbitError, first_line, is_out_of_memory, suggestion
from thinbit.io.data import read_documents
from thinbit.io.text_model import open_model
from thinbit.llm import corpus
from thinbit.llm.prompts import context_length
from thinbit.llm.score import score
from thinbit.measure.device import facts
from thinbit.models import presets
from thinbit.models.decoder import UnsupportedError
from thinbit.models.reading import read_decoder
from thinbit.nn.fuse import fuse
from thinbit.nn.sites import find_sites, model_bytes
from thinbit.progress import bar

TOKENS, WINDOW = 4096, 512
META = torch.device("meta")
COLUMNS = {
    "scheme": ("scheme", "s"),
    "tokens_per_second": ("tok/s", ",.1f"),
    "gigabytes_per_second": ("GB/s", ",.1f"),
    "first_token_seconds": ("first token, ms", "ms"),
    "peak_bytes": ("peak memory", "bytes"),
    "model_bytes": ("model", "bytes"),
    "kv_cache_bytes": ("KV cache", "bytes"),
    "perplexity": ("perplexity", ".3f"),
    "kl": ("KL", ".5f"),
    "loop": ("loop", "s"),
}


@dataclass(frozen=True, kw_only=True)
class Job:
    config: Any
    original: Any
    """The float model on the host, which each scheme copies. None for random weights."""
    skip: list[str]
    workload: Workload
    windows: torch.Tensor | None
    dtype: torch.dtype
    device: torch.device


def decode(
    name: str,
    schemes: list[str],
    skip: list[str],
    wanted: Wanted,
    text: Path | None,
    tokens: int | None,
    out: Path,
    device_name: str | None,
    dtype: str,
) -> Output:
    names = schemes or ["bf16", *presets.DECODE_SCHEMES]
    schemes = [*dict.fromkeys("float" if name.lower() == "bf16" and dtype != "bfloat16" else name for name in names)]
    for scheme in schemes:
        decoding.scheme_of(scheme)
    device, stem = bench_device(device_name), writable(out) / "decode"
    job = _job(name, skip, wanted, text, tokens or TOKENS, device, dtype)
    weights = "random" if job.original is None else "real"
    about: dict[str, Any] = facts(device) | {"dtype": dtype, "model": name, "weights": weights, "skip": skip}
    about |= {"workload": asdict(job.workload), "text": str(text) if text else None}
    about |= {"text_tokens": None if job.windows is None else job.windows.numel()}

    rows: list[dict[str, Any]] = []
    with bar("Decoding in each scheme", len(schemes)) as advance:
        for scheme in schemes:
            rows.append(_row(job, scheme))
            # After every row, since the system may end a process that runs out of memory.
            if speeds := {row["scheme"]: row["tokens_per_second"] for row in rows if row["tokens_per_second"]}:
                bars = {f"{Path(name).name}, {weights} weights\n{describe(job.workload)}": speeds}
                write(stem, about, rows, bars, "tok/s", baseline=next(iter(speeds.values())))
            advance()
    failure = " ".join(grouped((row["scheme"], row["error"]) for row in rows if row["error"]))
    if not speeds:
        raise ThinbitError(failure)

    judged = f"; judged on {about['text_tokens']:,} tokens of {text}" if text else ""
    heading = f"{name} with {weights} weights, floats in {dtype}; {describe(job.workload)}{judged}"
    notes = grouped((row["scheme"], note) for row in rows for note in row["notes"])
    lines = [heading, "", *table(rows, COLUMNS), "", *notes, written(stem, about)]
    return Output(lines, about | {"results": rows}, failure or None)


def _job(
    name: str, skip: list[str], wanted: Wanted, text: Path | None, tokens: int, device: torch.device, dtype: str
) -> Job:
    """Finds every mistake that can be found before the long work."""
    config, original, windows = presets.find_config(name), None, None
    if text and config is not None:
        raise ThinbitError(f"--text: {name} gets random weights, whose perplexity means nothing. Give a real model.")
    documents = read_documents(text) if text else None
    if config is None:
        try:
            opened = open_model(name, "cpu", dtype)
        except ThinbitError as error:
            hint = suggestion(name.lower(), presets.BUILT_IN) if "/" not in name else ""
            raise ThinbitError(f"{error}{hint}") from error.__cause__
        original = opened.model
        if not opened.causal:
            raise ThinbitError(f"{name}: is not a causal language model, so it cannot generate. Give one that is.")
        if any(site.quantized for site in find_sites(original)):
            raise ThinbitError(f"{name}: is already quantized. Give the float model, {opened.source or 'its source'}.")
        if documents:
            length = min(tokens, WINDOW, context_length(original) or WINDOW)
            windows = corpus.windows(original, opened.tokenizer, documents, round(tokens / length), length)

    floats = getattr(torch, dtype)
    outline = presets.instantiate(config, floats, META) if original is None else decoding.copy_to(original, META)
    check_fits(f"{name}: in {dtype} it", model_bytes(outline), device, "Every scheme starts from that float model.")
    fuse(outline)
    find_sites(outline, skip)
    if wanted.kv_cache == "fp8":
        try:
            read_decoder(outline)
        except UnsupportedError as why:
            raise ThinbitError(f"--kv-cache: fp8 needs thinbit's own loop, but {why}. Leave it at 'float'.") from None
    workload = fitted(wanted, Workload(), outline, device)
    return Job(
        config=config, original=original, skip=skip, workload=workload, windows=windows, dtype=floats, device=device
    )


def _row(job: Job, scheme: str) -> dict[str, Any]:
    """A scheme that fails keeps what was measured until then, and does not stop the others."""
    keys = ("scheme", *(field.name for field in fields(Measurement)), "perplexity", "kl", "error")
    row: dict[str, Any] = dict.fromkeys(keys) | {"scheme": scheme, "notes": ()}
    try:
        if job.original is None:
            model = decoding.random_model(job.config, scheme, job.dtype, job.device, job.skip)
        else:
            model = decoding.convert(decoding.copy_to(job.original, job.device), scheme, job.skip)
        row |= asdict(decoding.measure(model, job.workload))
        if job.windows is not None:
            reference = None if decoding.scheme_of(scheme).is_float else decoding.copy_to(job.original, job.device)
            batches = corpus.causal_batches(model, job.windows, WINDOW // job.windows.shape[1])
            values = score(model, reference, batches, causal=True)
            scores = {"perplexity": values["perplexity"], "kl": values.get("kl", 0.0)}
            row |= {key: value for key, value in scores.items() if math.isfinite(value)}
            row["notes"] += tuple(f"Its {COLUMNS[key][0]} is not finite." for key in scores if row[key] is None)
    except ThinbitError as error:
        row["error"] = with_flags(str(error), "bench")
    except Exception as error:
        if is_out_of_memory(error):
            row["error"] = f"out of memory on {job.device}. Free some, or give a smaller model or workload."
        else:
            row["error"] = f"the model fails ({type(error).__name__}: {first_line(error)}). Check its config."
    return row
