"""A sweep's options, validated before the first trial."""

import math
import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from thinbit.errors import ThinbitError, explained, located
from thinbit.train.recipes import PLAIN, recipe_named
from thinbit.train.sweep.ranks import local_rank_and_size

MICRO_BATCHES = {"cuda": (8, 16, 24, 32, 48, 64), "cpu": (1, 2, 4)}
CONTEXTS = {"cuda": (1024, 2048), "cpu": (128, 256)}
METHODS, OPTIMIZER_STATES = ("full", "lora"), ("float32", "bf16")
MAX_SIZE = 1 << 24
UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
MIN_TOKENS = 1000
"""A smaller count is a piece of a number that was written with commas."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    micro_batches: tuple[int, ...]
    contexts: tuple[int, ...]
    precisions: tuple[str, ...]
    device_type: str
    world_size: int
    compile: bool
    max_autotune: bool
    products: bool
    max_memory: float | None
    peak_tflops: float | None
    time_limit: float | None
    trial_timeout: float
    tokens: tuple[int, ...]
    price: float | None
    methods: tuple[str, ...] = METHODS[:1]
    optimizer_states: tuple[str, ...] = OPTIMIZER_STATES[:1]


def device_of(name: str | torch.device | None) -> torch.device:
    """Starts no CUDA context, whose memory the trials would lack. The first child finds out if the device works."""
    with explained(f"device: '{name}' is not a device", "Give cpu or cuda.", RuntimeError, TypeError):
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type not in MICRO_BATCHES:
        raise ThinbitError(f"device: trials run on cpu or cuda, not on {device.type}.")
    if device.type == "cpu":
        return device
    rank, ranks = local_rank_and_size()
    if ranks > 1 and device.index not in (None, rank):
        raise ThinbitError(f"device: under torchrun each rank takes its own GPU, not {device}. Give cuda.")
    index = rank if device.index is None else device.index
    count = torch.cuda.device_count()
    if max(index + 1, ranks) > count:
        raise ThinbitError(f"device: needs {max(index + 1, ranks)} GPUs and torch sees {count}. Try fewer, or cpu.")
    return torch.device("cuda", index)


def sizes(name: str, values: Any) -> tuple[int, ...]:
    found = []
    for value in _items(name, values):
        number = int(value) if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value) else value
        if not isinstance(number, numbers.Integral) or isinstance(number, bool) or not 0 < int(number) <= MAX_SIZE:
            raise ThinbitError(f"{name}: {value!r} is not a whole number from 1 to {MAX_SIZE}.")
        found.append(int(number))
    return tuple(sorted(set(found)))


def contexts_for(config: Any, given: Any, device_type: str) -> tuple[int, ...]:
    """Defaults shrink to the model's context. Only rotary positions let a given one go beyond it."""
    text = config.get_text_config() if hasattr(config, "get_text_config") else None
    longest = getattr(text, "max_position_embeddings", None)
    longest = longest if isinstance(longest, int) and longest > 0 else MAX_SIZE
    if given is None:
        return tuple(sorted({min(context, longest) for context in CONTEXTS[device_type]}))
    contexts = sizes("contexts", given)
    if contexts[-1] > longest and not getattr(text, "rope_parameters", None):
        raise ThinbitError(f"contexts: {contexts[-1]} exceeds the model's {longest} positions. Give at most that.")
    return contexts


def precisions_of(values: Any) -> tuple[str, ...]:
    names = []
    for value in _items("precisions", values):
        with located("precisions"):
            recipe = recipe_named(value)
        names.append(recipe.name if recipe else PLAIN)
    return tuple(dict.fromkeys(names))


def choices(name: str, values: Any, known: tuple[str, ...]) -> tuple[str, ...]:
    for value in (given := _items(name, values)):
        if not isinstance(value, str) or value.lower() not in known:
            raise ThinbitError(f"{name}: {value!r} is unknown. Give {' or '.join(known)}, or both.")
    return tuple(dict.fromkeys(value.lower() for value in given))


def token_counts(values: Any) -> tuple[int, ...]:
    counts = []
    for value in () if values is None or values in ((), []) else _items("tokens", values):
        match = re.fullmatch(r"([0-9][0-9_]{0,20}(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?) *([kmbgt]?)", str(value).lower())
        count = round(float(match[1].replace("_", "")) * UNITS[match[2]]) if match else 0
        if count < MIN_TOKENS:
            raise ThinbitError(
                f"tokens: {value!r} is not a count of {MIN_TOKENS} or more, such as 500M, 20B or 1.5T. "
                "A comma separates two counts."
            )
        counts.append(count)
    return tuple(dict.fromkeys(counts))


def positive(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise ThinbitError(f"{name}: {value!r} is not a finite number above 0.")
    return float(value)


def repository(name: str) -> tuple[str, str]:
    """Its id and its type on the hub."""
    is_dataset = isinstance(name, str) and name.startswith("datasets/") and name.count("/") == 2
    repo_id = name.removeprefix("datasets/") if is_dataset else name
    with explained(f"repo: {name!r} is not a repository", "Give USER/NAME or datasets/USER/NAME.", ValueError):
        validate_repo_id(repo_id or "")
    return repo_id, "dataset" if is_dataset else "model"


def _items(name: str, values: Any) -> list[Any]:
    """Takes one value, several, or text with commas."""
    items: list[Any] = []
    for value in values if isinstance(values, Iterable) and not isinstance(values, str) else [values]:
        items += [part.strip() for part in value.split(",")] if isinstance(value, str) else [value]
    if not items:
        raise ThinbitError(f"{name}: is empty. Give at least one, or leave it out.")
    return items
