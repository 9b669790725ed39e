"""Batches of text to calibrate and judge on: the user's, or else the model's own."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from thinbit.errors import ThinbitError
from thinbit.io.data.chat import token_ids
from thinbit.llm.generator import Generator, told_by_notes
from thinbit.llm.prompts import context_length
from thinbit.llm.rows import OnStep
from thinbit.progress import bar

MIN_TOKENS = 32
MAX_CHARACTERS = 4_000_000
PIECES = 128
TEXTS_PER_BATCH = 8
ENCODER_TOKENS = 256
OPENING_TOKENS = 3
WRITTEN_BATCH_TOKENS = 40 * 1024

Batch = dict[str, Tensor]


def sample_texts() -> list[str]:
    """Short passages on many subjects, written for thinbit by a language model."""
    return resources.files("thinbit.llm").joinpath("sample.txt").read_text(encoding="utf-8").splitlines()


def windows(model: Any, tokenizer: Any, documents: Sequence[str], count: int, length: int) -> Tensor:
    """Up to `count` rows of up to `length` ids, from places spread evenly over the text."""
    text = "\n\n".join(documents)
    if len(text) > MAX_CHARACTERS:
        size = MAX_CHARACTERS // PIECES
        text = "\n\n".join(text[start : start + size] for start in _spread(len(text) - size, PIECES))
    ids = torch.tensor(token_ids(tokenizer, text), dtype=torch.long)
    if len(ids) < MIN_TOKENS:
        raise ThinbitError(f"The text holds only {len(ids)} tokens. Give at least {MIN_TOKENS}, and better thousands.")
    start = _start_ids(tokenizer)
    length = min(min(length, context_length(model) or length) - len(start), len(ids) // 2)
    rows = ids[: len(ids) // length * length].view(-1, length)
    rows = rows[_spread(len(rows), count)]
    return torch.cat([torch.tensor(start, dtype=torch.long).expand(len(rows), -1), rows], 1)


class _LateError(Exception):
    pass


def self_written(model: Any, tokenizer: Any, count: int, length: int, seed: int, seconds: float = math.inf) -> Tensor:
    """The model continues the first words of the built-in passages, sampling from its whole distribution.

    After `seconds` it gives the rows that are complete, or else shorter ones.
    """
    length, texts = min(length, context_length(model) or length), sample_texts()
    openings = [tokenizer(texts[(seed * count + row) % len(texts)], add_special_tokens=False) for row in range(count)]
    width = min(OPENING_TOKENS, *(len(opening.input_ids) for opening in openings))
    prompts = torch.tensor([_start_ids(tokenizer) + opening.input_ids[:width] for opening in openings])
    new_tokens = length - prompts.shape[1]
    batches = prompts.split(max(1, WRITTEN_BATCH_TOKENS // length))
    deadline = time.monotonic() + seconds
    steps: list[Tensor] = []
    written: list[Tensor] = []

    def on_step(tokens: Tensor) -> None:
        advance()
        steps.append(tokens[:, None])
        if time.monotonic() >= deadline:
            raise _LateError

    with bar("Writing calibration text", new_tokens * len(batches)) as advance, told_by_notes(), suppress(_LateError):
        generator = Generator(model)
        settings: dict[str, Any] = {"temperature": 1.0, "stop_tokens": (), "streamer": OnStep(on_step)}
        for index, batch in enumerate(batches):
            written.append(generator.generate(batch, new_tokens, seed=seed + (index << 32), **settings))
    return torch.cat(written) if written else torch.cat([batches[0], *steps], 1)


def causal_batches(model: Any, rows: Tensor, size: int) -> list[dict[str, Any]]:
    """At least two batches, so that one can be held out."""
    size = max(1, min(size, len(rows) // 2))
    return [{"input_ids": ids.to(model.device), "use_cache": False} for ids in rows.split(size)]


def encoder_batches(model: Any, tokenizer: Any, texts: Sequence[str], count: int) -> list[Batch]:
    """Up to `count` texts, padded in batches."""
    if tokenizer.pad_token is None:
        raise ThinbitError(f"{tokenizer.name_or_path}: its tokenizer has no padding token. Add one and save it.")
    texts = [texts[index] for index in _spread(len(texts), count)]
    # Two positions are left free, since RoBERTa's start at 2.
    length = min(ENCODER_TOKENS, (context_length(model) or ENCODER_TOKENS + 2) - 2)
    size = max(1, min(TEXTS_PER_BATCH, len(texts) // 2))
    settings = {"padding": True, "truncation": True, "max_length": length, "return_tensors": "pt"}
    return [dict(tokenizer(texts[i : i + size], **settings).to(model.device)) for i in range(0, len(texts), size)]


def count_tokens(batches: Sequence[Mapping[str, Any]]) -> int:
    """Without the padding."""
    return sum(int(batch.get("attention_mask", torch.ones_like(batch["input_ids"])).sum()) for batch in batches)


def _start_ids(tokenizer: Any) -> list[int]:
    """The start token, for a model that was trained always to see one."""
    ids = tokenizer("a").input_ids
    return ids[:1] if ids[:1] == [tokenizer.bos_token_id] else []


def _spread(size: int, count: int) -> list[int]:
    count = min(count, size)
    return [index * size // count for index in range(count)]
