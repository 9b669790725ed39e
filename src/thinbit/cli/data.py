"""How much text each --effort takes, and which part calibrates and which judges."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinbit.cli.options import Effort
from thinbit.io.text_model import TextModel
from thinbit.llm import corpus

BATCH_TOKENS = {"cpu": 256, "cuda": 512}
"""Of a batch that judges. The backward pass through one is the peak of memory."""
CALIBRATION_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}
FEWEST_JUDGES = 2


class Amount(NamedTuple):
    """Sequences, and the tokens in each."""

    judging: int
    calibrating: int
    length: int


GIVEN_TEXT = {Effort.fast: Amount(24, 0, 128), Effort.normal: Amount(32, 64, 256), Effort.best: Amount(48, 256, 512)}
OWN_TEXT = {Effort.fast: Amount(24, 0, 128), Effort.normal: Amount(24, 24, 128), Effort.best: Amount(32, 128, 256)}
"""Writing a token costs more than calibrating on it."""
ENCODER_TEXTS = {Effort.fast: (64, 0), Effort.normal: (64, 256), Effort.best: (128, 2048)}


@dataclass(frozen=True)
class Data:
    batches: list[dict[str, Any]]
    calibration: list[dict[str, Any]] | None
    rows: Tensor | None = None
    """A language model's ids, from which its prompts are taken."""


def gather(opened: TextModel, documents: Sequence[str] | None, effort: Effort, *, judging: bool = True) -> Data:
    """The two parts share no text. A short text is divided between them."""
    model, tokenizer = opened.model, opened.tokenizer
    if not opened.causal:
        judges, others = ENCODER_TEXTS[effort]
        batches = corpus.encoder_batches(
            model, tokenizer, documents or corpus.sample_texts(), judges * judging + others
        )
        first, second = _divide(len(batches), judges // corpus.TEXTS_PER_BATCH * judging, others)
        return Data([batches[index] for index in first], [batches[index] for index in second] or None)

    judges, others, length = (GIVEN_TEXT if documents else OWN_TEXT)[effort]
    if documents:
        rows = corpus.windows(model, tokenizer, documents, judges * judging + others, length)
    else:
        with opened.running():
            rows = corpus.self_written(model, tokenizer, judges * judging + others, length, seed=0)
    first, second = _divide(len(rows), judges * judging, others)

    def batched(indices: list[int], tokens: dict[str, int]) -> list[dict[str, Any]]:
        size = tokens.get(model.device.type, tokens["cpu"]) // length
        return corpus.causal_batches(model, rows[torch.tensor(indices)], size) if indices else []

    return Data(batched(first, BATCH_TOKENS), batched(second, CALIBRATION_BATCH_TOKENS) or None, rows)


def _divide(count: int, judges: int, others: int) -> tuple[list[int], list[int]]:
    """The indices that judge, spread evenly, and the rest."""
    taken = min(judges, count, max(FEWEST_JUDGES, count // 2)) if others else count
    first = [index * count // taken for index in range(taken)]
    return first, sorted(set(range(count)) - set(first))
