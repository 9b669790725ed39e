"""Passes through the model's own forward and cache, for a model that thinbit has no reader for."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.llm.paged_runner import PassRunner
from thinbit.llm.pages import PAGE, Capacity, Piece
from thinbit.models.reading import without_peft

CACHES = ("cache", "past_key_values", "cache_params", "state")
"""What transformers' models call theirs."""


class OwnRunner(PassRunner):
    """One sequence at a time, with its prompt in one pass, since some models keep state in their modules."""

    has_states, max_logits = True, 256

    def __init__(self, model: Any, length: int, inputs: Mapping[str, Any]) -> None:
        self.capacity, self.max_tokens = Capacity(cdiv(length, PAGE), 1, length), length
        self._model, self._inputs = model, inputs
        self._tokens: list[int] = []
        self._cache: dict[str, Any] = {}
        self._takes = inspect.signature(without_peft(model).forward).parameters

    def run(self, pieces: Sequence[Piece], earlier: Tensor | None = None) -> Tensor:
        (piece,) = pieces
        self._tokens[piece.start :] = piece.tokens
        # Many state-space layers take several tokens only from the start.
        cache = self._cache if piece.start and len(piece.tokens) == 1 else {}
        self._cache, self._start = {}, piece.start
        keep = {"logits_to_keep": 1} if "logits_to_keep" in self._takes else {}
        output = self._call(piece.tokens if cache else self._tokens, use_cache=True, **(cache or self._inputs), **keep)
        self._cache = {name: output[name] for name in CACHES if name in self._takes and output.get(name) is not None}
        self._all: Tensor | None = None
        logits: Tensor = output["logits"][0, -1:]
        return logits[: piece.logits].clone()

    def logits_of(self, rows: Sequence[int]) -> Tensor:
        if self._all is None:
            self._all = self._call(self._tokens, use_cache=False, **self._inputs)["logits"][0, -len(self._tokens) :]
        return self._all[[self._start + row for row in rows]]

    def _call(self, tokens: Sequence[int], **arguments: Any) -> Any:
        return self._model(input_ids=torch.tensor([tokens], device=self._model.device), return_dict=True, **arguments)
