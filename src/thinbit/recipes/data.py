"""Splits a text model's data into evaluation batches and calibration batches."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinbit.io.data.text import Text
from thinbit.io.text_model import TextModel
from thinbit.llm import corpus
from thinbit.recipes.effort import ENCODER_TEXT, GIVEN_TEXT, OWN_TEXT, Effort

EVALUATION_BATCH_TOKENS = {"cpu": 256, "cuda": 512}
"""The backward pass through one such batch sets the peak memory."""
CALIBRATION_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}
MIN_EVALUATION = 2


@dataclass(frozen=True)
class Data:
    evaluation: list[dict[str, Any]]
    calibration: list[dict[str, Any]] | None
    ids: Tensor | None = None
    """All of a language model's sequences. The timed prompts come from them."""

    @property
    def tokens(self) -> int:
        return corpus.count_tokens([*self.evaluation, *(self.calibration or ())])


def gather(opened: TextModel, text: Text | None, effort: Effort, *, evaluation: bool = True) -> Data:
    """The two parts share no text. Without `text`, a language model generates its own."""
    model, tokenizer = opened.model, opened.tokenizer
    amounts = GIVEN_TEXT if text else OWN_TEXT
    amount = (amounts if opened.causal else ENCODER_TEXT)[effort]
    held = amount.evaluation if evaluation else 0
    count = held + amount.calibration
    if not opened.causal:
        batches = corpus.encoder_batches(model, tokenizer, text.for_encoder() if text else corpus.sample_texts(), count)
        first, rest = _split(len(batches), held // corpus.TEXTS_PER_BATCH, amount.calibration)
        return Data([batches[index] for index in first], [batches[index] for index in rest] or None)

    if text:
        ids = corpus.windows(model, tokenizer, text.for_language_model(tokenizer), count, amount.length)
    else:
        with opened.running():
            ids = corpus.self_written(model, tokenizer, count, amount.length, seed=0)
    first, rest = _split(len(ids), held, amount.calibration)

    def batched(indices: list[int], tokens: dict[str, int]) -> list[dict[str, Any]]:
        size = tokens.get(model.device.type, tokens["cpu"]) // amount.length
        return corpus.causal_batches(model, ids[torch.tensor(indices)], size) if indices else []

    return Data(batched(first, EVALUATION_BATCH_TOKENS), batched(rest, CALIBRATION_BATCH_TOKENS) or None, ids)


def _split(count: int, evaluation: int, calibration: int) -> tuple[list[int], list[int]]:
    """The evaluation indices, evenly spaced, and the rest. A short text is split in half."""
    taken = min(evaluation, count, max(MIN_EVALUATION, count // 2)) if calibration else count
    first = [index * count // taken for index in range(taken)]
    return first, sorted(set(range(count)) - set(first))
