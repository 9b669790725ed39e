"""Passes through the model's own forward and cache, for a model that thinbit has no reader for."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.llm.captured_step import CapturedStep, signature
from thinbit.llm.paged_runner import PassRunner
from thinbit.llm.pages import PAGE, Capacity, Piece
from thinbit.llm.sampling import Request, Sampling
from thinbit.llm.transformers_loop import forget_last_sequence
from thinbit.models.reading import has_alora, rope_limit, rope_switch, without_peft

CACHES = ("cache", "past_key_values", "cache_params", "state")
"""What transformers' models call theirs."""
NEED_POSITIONS = ("bamba",)
"""Model types that do not count on from their cache."""
CAPTURED_TOKENS = 4096
"""The length of the captured step's cache. Each length is compiled anew, so there is only one."""


class OwnRunner(PassRunner):
    """One sequence at a time, with its prompt in one pass, since some models keep state in their modules."""

    has_states, max_logits = True, 256

    def __init__(self, model: Any, length: int, inputs: Mapping[str, Any]) -> None:
        self.capacity, self.max_tokens = Capacity(cdiv(length, PAGE), 1, length), length
        self._model, self._inputs = model, inputs
        self._tokens: list[int] = []
        self._cache: dict[str, Any] = {}
        self._inner = without_peft(model)
        self._takes = inspect.signature(self._inner.forward).parameters
        self._step: CapturedStep | None = None
        self._step_length = self._start = 0
        self._all: Tensor | None = None
        """The logits of all the tokens, once they are asked for."""

    def run(self, pieces: Sequence[Piece], earlier: Tensor | None = None) -> Tensor:
        (piece,) = pieces
        self._tokens[piece.start :] = piece.tokens
        self._start, self._all = piece.start, None
        if self._step is None or len(self._tokens) > self._step_length:
            logits = self._forward(piece)
        elif piece.start and len(piece.tokens) == 1:
            self._step.tokens.fill_(piece.tokens[0])
            logits = self._step.advance(self._inner)
        else:
            self._cache = {}
            logits = self._step.start(self._inner, [self._tokens])
        return logits[: piece.logits].clone()

    def capture(self) -> None:
        """Gives shorter sequences a `CapturedStep`. Raises `UnsupportedError`."""
        length = min(
            CAPTURED_TOKENS, self.capacity.length, rope_limit(self._inner.config.get_text_config()) or CAPTURED_TOKENS
        )
        longest = Request(prompts=[[0]], new_tokens=length - 1, sampling=Sampling(), emit=bool)
        signature(self._model, longest)
        self._step, self._step_length = CapturedStep(self._model, longest), length
        self.notes += self._step.notes

    def _forward(self, piece: Piece) -> Tensor:
        cache = self._cache if self._continues(piece) else {}
        self._cache = {}
        arguments = {**(cache or self._inputs), **({"logits_to_keep": 1} if "logits_to_keep" in self._takes else {})}
        if not cache:
            forget_last_sequence(self._model, len(self._tokens))
        elif self._inner.config.model_type in NEED_POSITIONS:
            arguments["position_ids"] = torch.tensor([[piece.start]], device=self._model.device)
        output = self._call(piece.tokens if cache else self._tokens, use_cache=True, **arguments)
        self._cache = {name: output[name] for name in CACHES if name in self._takes and output.get(name) is not None}
        logits: Tensor = output["logits"][0, -1:]
        return logits

    def _continues(self, piece: Piece) -> bool:
        """Whether the cache serves this piece.

        Many state-space layers take several tokens only from the start. Longrope's angles change at its switch, and
        aLoRA looks for its invocation among the ids that it is given.
        """
        if has_alora(self._model):
            return False
        return len(piece.tokens) == 1 and piece.start not in (0, rope_switch(self._inner.config.get_text_config()))

    def logits_of(self, rows: Sequence[int]) -> Tensor:
        if self._all is None:
            self._all = self._call(self._tokens, use_cache=False, **self._inputs)["logits"][0, -len(self._tokens) :]
        return self._all[[self._start + row for row in rows]]

    def _call(self, tokens: Sequence[int], **arguments: Any) -> Any:
        return self._model(input_ids=torch.tensor([tokens], device=self._model.device), return_dict=True, **arguments)
