"""Splits a text model's data into evaluation batches and calibration batches."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinbit.io.data.text import Text
from thinbit.io.text_model import TextModel
from thinbit.llm import corpus
from thinbit.llm.prompts import context_length
from thinbit.measure import timing
from thinbit.recipes.effort import ENCODER_TEXT, GIVEN_TEXT, OWN_TEXT, Amount, Effort

EVALUATION_BATCH_TOKENS = {"cpu": 256, "cuda": 512}
"""The backward pass through one such batch sets the peak memory."""
CALIBRATION_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}
DISTILLATION_BATCH_TOKENS = {"cpu": 1024, "cuda": 1024}
"""At the best effort, each batch is a step of training."""
MIN_EVALUATION = 2
PASSES, BEST_PASSES = Amount(evaluation=6, calibration=4), Amount(evaluation=7, calibration=11)
"""What tuning does with a token takes about as long as so many forward passes."""
WRITING_SHARE = 0.5
"""Of the time for tuning on a text: how long the model may take to write it."""
LEAST = Amount(evaluation=8, calibration=8, length=32)


@dataclass(frozen=True)
class Data:
    evaluation: list[dict[str, Any]]
    calibration: list[dict[str, Any]] | None
    ids: Tensor | None = None
    """All of a language model's sequences. The timed prompts come from them."""
    cut_short: bool = False
    on_samples: bool = False
    """The model wrote too little in its time, so the text is the built-in passages."""

    @property
    def tokens(self) -> int:
        return corpus.count_tokens([*self.evaluation, *(self.calibration or ())])


def gather(
    opened: TextModel, text: Text | None, effort: Effort, *, evaluation: bool = True, seconds: float | None = None
) -> Data:
    """The two parts share no text. Without `text`, a language model generates its own.

    It takes less text than the effort's if tuning on that would take over `seconds`.
    """
    model, tokenizer = opened.model, opened.tokenizer
    amounts = GIVEN_TEXT if text else OWN_TEXT
    whole = (amounts if opened.causal else ENCODER_TEXT)[effort]
    best = effort is Effort.best
    amount = whole if seconds is None else _affordable(opened, whole, seconds, BEST_PASSES if best else PASSES)
    held = amount.evaluation if evaluation else 0
    count = held + amount.calibration
    if not opened.causal:
        batches = corpus.encoder_batches(model, tokenizer, text.for_encoder() if text else corpus.sample_texts(), count)
        first, rest = _split(len(batches), held // corpus.TEXTS_PER_BATCH, amount.calibration)
        return Data(
            [batches[index] for index in first], [batches[index] for index in rest] or None, None, amount != whole
        )

    cut_short, on_samples = amount != whole, False
    if text:
        ids = corpus.windows(model, tokenizer, text.for_language_model(tokenizer), count, amount.length)
    else:
        allowed = math.inf if seconds is None else seconds * WRITING_SHARE
        length = min(amount.length, context_length(model) or amount.length)
        with opened.running():
            ids = corpus.self_written(model, tokenizer, count, length, seed=0, seconds=allowed)
        cut_short |= ids.shape != (count, length)
        if on_samples := ids.shape[1] < min(length, LEAST.length):
            ids = corpus.windows(model, tokenizer, corpus.sample_texts(), count, length)
    first, rest = _split(len(ids), held, amount.calibration)

    def batched(indices: list[int], tokens: dict[str, int]) -> list[dict[str, Any]]:
        size = tokens.get(model.device.type, tokens["cpu"]) // amount.length
        return corpus.causal_batches(model, ids[torch.tensor(indices)], size) if indices else []

    # The search for places to fold scales into runs the first batch many times, so that one is small.
    sizes = DISTILLATION_BATCH_TOKENS if best else CALIBRATION_BATCH_TOKENS
    calibration = [*batched(rest[:1], sizes), *batched(rest[1:], sizes)]
    return Data(batched(first, EVALUATION_BATCH_TOKENS), calibration or None, ids, cut_short, on_samples)


@torch.no_grad()
def _affordable(opened: TextModel, amount: Amount, seconds: float, passes: Amount) -> Amount:
    model = opened.model
    batch: dict[str, Any]
    if opened.causal:
        length = min(amount.length, context_length(model) or amount.length)
        rows = EVALUATION_BATCH_TOKENS["cuda"] * 4 // length + 1 if model.device.type == "cuda" else 1
        batch = {"input_ids": torch.ones((rows, length), dtype=torch.long, device=model.device), "use_cache": False}
    else:
        batch = corpus.encoder_batches(model, opened.tokenizer, corpus.sample_texts(), 2 * corpus.TEXTS_PER_BATCH)[0]
        rows = corpus.TEXTS_PER_BATCH
    with opened.running():
        each = timing.seconds(lambda: model(**batch), model.device)
        if each < seconds / 10:  # the first call warms up
            each = timing.seconds(lambda: model(**batch), model.device)
    share = seconds * rows / each / (passes.evaluation * amount.evaluation + passes.calibration * amount.calibration)
    factor = min(1.0, share**0.5 if opened.causal else share)
    return Amount(*(max(int(size * factor), min(size, least)) for size, least in zip(amount, LEAST, strict=True)))


def _split(count: int, evaluation: int, calibration: int) -> tuple[list[int], list[int]]:
    """The evaluation indices, evenly spaced, and the rest. A short text is split in half."""
    taken = min(evaluation, count, max(MIN_EVALUATION, count // 2)) if calibration else count
    first = [index * count // taken for index in range(taken)]
    return first, sorted(set(range(count)) - set(first))
