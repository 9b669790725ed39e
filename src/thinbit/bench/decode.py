"""A language model in one scheme: how fast it generates, and in how much memory.

    model = random_model("llama-3.1-8b", "int8", torch.bfloat16, torch.device("cuda"))
    print(measure(model, Workload(batch=16)))

Let go of one model before building the next, or it counts towards that one's peak memory.
"""

import copy
import gc
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError
from thinbit.formats.schemes import Scheme, parse
from thinbit.llm.generator import Generator, told_by_notes
from thinbit.llm.kv_cache import cache_bytes
from thinbit.llm.rows import OnStep
from thinbit.measure.device import synchronize
from thinbit.models import presets
from thinbit.models.decoder import UnsupportedError
from thinbit.models.reading import read_decoder
from thinbit.nn.convert import Transaction
from thinbit.nn.fuse import fuse, fusing, sibling_sites
from thinbit.nn.plan import ATTRIBUTE, Plan
from thinbit.nn.quantize import plain, store
from thinbit.nn.sites import LONE_TABLE, find_sites, model_bytes

RUNS = 3
FUSING_ROUNDS = 8


@dataclass(frozen=True, kw_only=True)
class Workload:
    batch: int = 1
    prompt_tokens: int = 32
    new_tokens: int = 200
    kv_cache: str = "float"


@dataclass(frozen=True, kw_only=True)
class Measurement:
    tokens_per_second: float
    """New tokens of every row, over the wall clock around `generate`."""
    gigabytes_per_second: float | None
    """The weights that a step reads. None for a mixture of experts, where the tokens decide that."""
    first_token_seconds: float
    cold_first_token_seconds: float
    """From building the Generator, so with whatever it compiles and captures."""
    peak_bytes: int | None
    """The most that torch had allocated on the GPU, the model included. None on a CPU."""
    model_bytes: int
    kv_cache_bytes: int | None
    """None where transformers keeps the cache."""
    loop: str
    notes: tuple[str, ...]


def scheme_of(name: str) -> Scheme:
    return parse("float" if name.strip().lower() == "bf16" else name)


def random_model(
    architecture: Any, scheme: str, dtype: torch.dtype, device: torch.device, skip: Sequence[str] = ()
) -> Any:
    """`architecture` is a built-in name, the path of a config.json, or a config of transformers."""
    config = presets.find_config(architecture) if isinstance(architecture, str) else architecture
    if config is None:
        known = ", ".join(presets.BUILT_IN)
        raise ThinbitError(f"{architecture}: is not an architecture. Give a config.json, or one of {known}.")
    release_memory(device)
    return convert(presets.instantiate(config, dtype, device), scheme, skip)


def copy_to(model: Any, device: torch.device) -> Any:
    """A copy that may be converted. Weights that are on `device` already are shared."""
    release_memory(device)
    moved: dict[int, Any] = {id(buffer): buffer.to(device) for buffer in model.buffers()}
    moved |= {id(p): nn.Parameter(p.detach().to(device), requires_grad=False) for p in model.parameters()}
    return copy.deepcopy(model, moved)


def convert(model: Any, scheme: str, skip: Sequence[str] = ()) -> Any:
    """Fuses and quantizes in place, head included. Unlike `quantize`, it sets nothing aside to undo a failure."""
    chosen, notes = scheme_of(scheme), _fuse(model)
    sites = [] if chosen.is_float else find_sites(model, skip)
    for site in sites:
        if site.reason is None:
            site.check_values()
            with Transaction(spill=False) as transaction:
                transaction.install(site, store(site, chosen, (), partial(plain, search=False)))
    left = Counter(site.reason for site in sites if site.reason not in (None, LONE_TABLE))
    notes += tuple(f"{_layers(count)} in float: {reason}." for reason, count in left.items())
    setattr(model, ATTRIBUTE, replace(Plan.of(model), notes=notes))
    return model


def measure(model: Any, workload: Workload) -> Measurement:
    """Greedy, on random prompts and without stop tokens: the median of `RUNS` calls, after one that warms up."""
    device, vocabulary = model.device, model.get_input_embeddings().num_embeddings
    size = (workload.batch, workload.prompt_tokens)
    prompts = torch.randint(vocabulary, size, generator=torch.Generator().manual_seed(0), device="cpu")
    release_memory(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with told_by_notes():
        start = time.perf_counter()
        generator = Generator(model, kv_cache=workload.kv_cache)
        building = time.perf_counter() - start
        warm_up, *runs = (_run(generator, prompts, workload.new_tokens, device) for _ in range(1 + RUNS))
    first_token, whole = map(statistics.median, zip(*runs, strict=True))
    steps_per_second, read, plan = workload.new_tokens / whole, step_bytes(model), Plan.of(model)
    slow = Counter(layer.reason for layer in plan if layer.reason and layer.kernels)
    return Measurement(
        tokens_per_second=workload.batch * steps_per_second,
        gigabytes_per_second=None if read is None else read * steps_per_second / 1e9,
        first_token_seconds=first_token,
        cold_first_token_seconds=building + warm_up[0],
        peak_bytes=torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
        model_bytes=model_bytes(model),
        kv_cache_bytes=kv_cache_bytes(model, workload),
        loop=generator.loop,
        notes=(*generator.notes, *(f"{_layers(n)} slow: {reason}." for reason, n in slow.items()), *plan.notes),
    )


def step_bytes(model: Any) -> int | None:
    """A step looks up only a row of an embedding, unless the head shares it."""
    if getattr(model.config.get_text_config(), "num_experts_per_tok", None):
        return None
    tables = sum(site.nbytes for site in find_sites(model) if isinstance(site.owner, nn.Embedding))
    return int(sum(parameter.nbytes for parameter in model.parameters()) - tables)


def kv_cache_bytes(model: Any, workload: Workload) -> int | None:
    try:
        decoder = read_decoder(model)
    except UnsupportedError:
        return None
    length = workload.prompt_tokens + workload.new_tokens
    return cache_bytes(decoder, workload.batch, length, fp8=workload.kv_cache == "fp8")


def release_memory(device: torch.device) -> None:
    """Of models and graphs that only a cycle of references still holds."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _fuse(model: nn.Module) -> tuple[str, ...]:
    """A few groups at a time, since fusing holds on to the weights that it joins until it is done."""

    def join(names: list[str]) -> None:
        with fusing(model, lambda site: site.name in names):
            pass

    leaders = [group[0].name for group in sibling_sites(model, find_sites(model))]
    for turn in range(FUSING_ROUNDS):
        join(leaders[turn::FUSING_ROUNDS])
    return fuse(model).notes


def _run(generator: Generator, prompts: Tensor, new_tokens: int, device: torch.device) -> tuple[float, float]:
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
