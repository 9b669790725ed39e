"""A language model in each scheme: its decoding speed and memory, and with real weights its perplexity and KL."""

import dataclasses
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.bench import presets
from thinbit.bench.common import Results, copy_to, release_memory
from thinbit.errors import ThinbitError, suggestion
from thinbit.formats.schemes import Scheme
from thinbit.formats.stacked import on_meta
from thinbit.io.data.text import Paths, read_text
from thinbit.io.text_model import TextModel, open_model
from thinbit.llm.corpus import count_tokens
from thinbit.llm.generator import Generator, told_by_notes
from thinbit.llm.rows import OnStep
from thinbit.llm.score import score
from thinbit.measure.device import synchronize
from thinbit.models import presets as architectures
from thinbit.models.decoder import UnsupportedError
from thinbit.models.random_weights import DeferredWeights
from thinbit.models.reading import read_decoder
from thinbit.nn.convert import Transaction
from thinbit.nn.fuse import NOTHING_FUSED, fuse, fusing, sibling_sites
from thinbit.nn.plan import ATTRIBUTE, Plan
from thinbit.nn.quantize import plain, store
from thinbit.nn.sites import Reason, find_sites, model_bytes
from thinbit.progress import bar
from thinbit.recipes.evaluate import TOKENS, batches_for
from thinbit.recipes.workload import Workload, check_fits

RUNS = 3
FUSING_ROUNDS = 8
META = torch.device("meta")


@dataclass(frozen=True, kw_only=True)
class Measurement:
    tokens_per_second: float
    """New tokens of every row, over the wall clock around `generate`."""
    gigabytes_per_second: float | None
    """The weights that a step reads. None for a batch on a mixture of experts, where the tokens decide that."""
    first_token_seconds: float
    cold_first_token_seconds: float
    """From building the Generator, so with whatever it compiles and captures."""
    peak_bytes: int | None
    """Allocated on the GPU, the model included. None on a CPU."""
    model_bytes: int
    kv_cache_bytes: int | None
    loop: str
    notes: tuple[str, ...]


def run(
    results: Results,
    model: str,
    *,
    schemes: Sequence[str] = presets.DECODE_SCHEMES,
    skip: Sequence[str] = (),
    kv_cache: str = "float",
    text: Paths = (),
    dataset: str | None = None,
    fields: Sequence[str] = (),
    tokens: int | None = None,
    **sizes: int,
) -> None:
    """`model` is a float model, or an architecture that gets random weights. `sizes` go to `Workload.fit`."""
    device, dtype = results.device, results.dtype
    if tokens and not (text or dataset):
        raise ThinbitError("`tokens`: counts the tokens of `text`. Give text=..., or use `new_tokens`.")
    names = ["float" if name.lower() == "bf16" and dtype != torch.bfloat16 else name for name in schemes]
    parsed = {name: presets.scheme_of(name) for name in names}
    config, original, batches = architectures.find_config(model), None, []
    given = read_text(text, dataset, fields) if config is None else None
    if config is None:
        opened = _open_float(model, results.about["dtype"])
        original = opened.model
        batches = batches_for(opened, opened, given, tokens or TOKENS) if given else []
    elif text or dataset or fields:
        raise ThinbitError(f"`text`: {model} gets random weights, whose perplexity means nothing. Give a real model.")

    outline = architectures.instantiate(config, dtype, META) if original is None else copy_to(original, META)
    if original is not None:
        check_fits(f"{model}: in float it", model_bytes(outline), device, "Every scheme starts from that float model.")
    fuse(outline)
    needed = {name: _bytes_in(scheme, outline, skip) for name, scheme in parsed.items()}  # refuses a wrong name in skip
    smallest = min(needed, key=needed.__getitem__)
    check_fits(f"{model}: in {smallest} it", needed[smallest], device, "Give a smaller model, or a narrower scheme.")
    if kv_cache == "fp8":
        try:
            read_decoder(outline)
        except UnsupportedError as why:
            raise ThinbitError(f"`kv_cache`: fp8 needs thinbit's own loop, but {why}. Leave it at 'float'.") from None
    workload = Workload(kv_cache=kv_cache).fit(outline, device, **sizes)
    weights = "random" if original is None else "real"
    results.about |= {"model": model, "weights": weights, "skip": skip, "workload": workload}
    used = count_tokens(batches)
    results.about |= {
        "text": given and given.name,
        "text_tokens": used or None,
        "text_used": given and given.describe(used),
    }

    def fill(row: dict[str, Any], scheme: str) -> None:
        check_fits("the model", needed[scheme], device, "Give a narrower scheme.")
        if original is None:
            converted = random_model(config, scheme, dtype, device, skip)
        else:
            converted = convert(copy_to(original, device), scheme, skip)
        row |= asdict(measure(converted, workload))
        if batches:
            reference = None if parsed[scheme].is_float else copy_to(original, device)
            on_device = [batch | {"input_ids": batch["input_ids"].to(device)} for batch in batches]
            scores = score(converted, reference, on_device, causal=True)
            row |= {"perplexity": scores["perplexity"], "kl": scores.get("kl", 0.0)}

    keys = ("scheme", *(field.name for field in dataclasses.fields(Measurement)), "perplexity", "kl", "error")
    with bar("Decoding in each scheme", len(parsed)) as advance:
        for scheme in parsed:
            row: dict[str, Any] = dict.fromkeys(keys) | {"scheme": scheme, "notes": ()}
            with results.adding(row, scheme, failure_key="error"):
                fill(row, scheme)
            if speeds := {row["scheme"]: row["tokens_per_second"] for row in results.rows if row["tokens_per_second"]}:
                bars = {f"{Path(model).name}, {weights} weights\n{workload}": speeds}
                results.write(bars, "tok/s", baseline=next(iter(speeds.values())))
            advance()
    if not speeds:
        raise ThinbitError(results.failure)


def _open_float(name: str, dtype: str) -> TextModel:
    try:
        opened = open_model(name, "cpu", dtype)
    except ThinbitError as error:
        hint = suggestion(name.lower(), architectures.BUILT_IN) if "/" not in name else ""
        raise ThinbitError(f"{error}{hint}") from error.__cause__
    if not opened.causal:
        raise ThinbitError(f"{name}: is not a causal language model, so it cannot generate. Give one that is.")
    if any(site.quantized for site in find_sites(opened.model)):
        raise ThinbitError(f"{name}: is already quantized. Give the float model, {opened.source or 'its source'}.")
    return opened


def random_model(
    architecture: Any, scheme: str, dtype: torch.dtype, device: torch.device, skip: Sequence[str] = ()
) -> Any:
    """`architecture` is a built-in name or a config. Drop the last model first, or it counts in the peak memory."""
    config = architectures.find_config(architecture) if isinstance(architecture, str) else architecture
    release_memory(device)
    weights = DeferredWeights(config, device)
    with weights.deferring():
        model = architectures.instantiate(config, dtype, device)
    return convert(model, scheme, skip, weights.draw)


def convert(
    model: Any, scheme: str, skip: Sequence[str] = (), draw: Callable[[Iterable[nn.Parameter]], None] = lambda _: None
) -> Any:
    """Fuses and quantizes in place, head included. Unlike `quantize`, it keeps no copy to undo a failure.

    `draw` gives parameters their values just before those are needed.
    """
    chosen = presets.scheme_of(scheme)
    notes = _fuse(model)
    sites = [] if chosen.is_float else find_sites(model, skip)
    for site in sites:
        if site.reason is None:
            draw(site.owner.parameters())
            site.check_values()
            with Transaction(spill=False) as transaction:
                transaction.install(site, store(site, chosen, (), partial(plain, search=False)))
    draw(model.parameters())
    left = Counter(site.reason for site in sites if site.reason not in (None, Reason.LONE_TABLE))
    notes += tuple(f"{_layers(count)} in float: {reason}." for reason, count in left.items())
    setattr(model, ATTRIBUTE, replace(Plan.of(model), notes=notes))
    return model


def measure(model: Any, workload: Workload) -> Measurement:
    """Greedy, on random prompts and without stop tokens: the median of `RUNS` calls, after one that warms up."""
    device, vocabulary = model.device, model.get_input_embeddings().num_embeddings
    size = (workload.batch, workload.prompt_tokens)
    prompts = torch.randint(vocabulary, size, generator=torch.Generator().manual_seed(0), device="cpu")
    release_memory(device)
    with told_by_notes():
        start = time.perf_counter()
        generator = Generator(model, kv_cache=workload.kv_cache)
        building = time.perf_counter() - start
        warm_up, *runs = (_time(generator, prompts, workload.new_tokens, device) for _ in range(1 + RUNS))
    first_token, whole = map(statistics.median, zip(*runs, strict=True))
    steps_per_second = workload.new_tokens / whole
    read, plan = step_bytes(model, workload.batch), Plan.of(model)
    slow = Counter(layer.reason for layer in plan if layer.reason and layer.kernels)
    return Measurement(
        tokens_per_second=workload.batch * steps_per_second,
        gigabytes_per_second=None if read is None else read * steps_per_second / 1e9,
        first_token_seconds=first_token,
        cold_first_token_seconds=building + warm_up[0],
        peak_bytes=torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
        model_bytes=model_bytes(model),
        kv_cache_bytes=workload.kv_cache_bytes(model),
        loop=generator.loop,
        notes=(*generator.notes, *(f"{_layers(n)} slow: {reason}." for reason, n in slow.items()), *plan.notes),
    )


def step_bytes(model: Any, batch: int = 1) -> int | None:
    """A step looks up only a row of an embedding, unless the head shares it, and reads only the chosen experts."""
    config, sites = model.config.get_text_config(), find_sites(model)
    unread = sum(site.nbytes for site in sites if isinstance(site.owner, nn.Embedding))
    top_k = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    if experts := [site for site in sites if site.stacks]:
        if batch > 1 or not top_k:
            return None
        unread += sum(site.nbytes - site.nbytes * top_k // site.shape[0] for site in experts)
    text = (model.get_decoder(), model.get_output_embeddings()) if config is not model.config else (model,)
    return int(sum(parameter.nbytes for parameter in nn.ModuleList(text).parameters()) - unread)


def _bytes_in(scheme: Scheme, outline: Any, skip: Sequence[str]) -> int:
    sites = [site for site in find_sites(outline, skip) if site.reason is None and not scheme.is_float]
    weights = [on_meta(scheme.weights, each.shape, outline.dtype) for site in sites for each in site.weights]
    stored = sum(part.nbytes for weight in weights for part in weight.parts.values())
    return model_bytes(outline) - sum(site.nbytes for site in sites) + stored


def _fuse(model: nn.Module) -> tuple[str, ...]:
    """A few groups at a time, since fusing holds on to the weights that it joins until it is done."""

    def join(names: list[str]) -> None:
        with fusing(model, lambda site: site.name in names):
            pass

    leaders = [group[0].name for group in sibling_sites(model, find_sites(model))]
    for turn in range(FUSING_ROUNDS):
        join(leaders[turn::FUSING_ROUNDS])
    return tuple(note for note in fuse(model).notes if note != NOTHING_FUSED)  # as in Phi-4, which comes fused


def _time(generator: Generator, prompts: Tensor, new_tokens: int, device: torch.device) -> tuple[float, float]:
    """Seconds until the first token, and until the end."""
    steps: list[float] = []
    streamer = OnStep(lambda _: steps.append(time.perf_counter()))
    synchronize(device)
    start = time.perf_counter()
    generator.generate(prompts, new_tokens, stop_tokens=(), streamer=streamer)
    synchronize(device)
    return steps[0] - start, time.perf_counter() - start


def _layers(count: int) -> str:
    return "1 layer is" if count == 1 else f"{count} layers are"
