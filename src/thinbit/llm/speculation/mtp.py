"""Drafts from a model's own multi-token prediction (MTP) head, which takes a hidden state and the token after it."""

import itertools
from typing import Any

import torch
from torch import Tensor

from thinbit.kernels.sampling.rows import to_device
from thinbit.llm.forward import Ops, Residual, forward
from thinbit.llm.paged_backends import open_runner
from thinbit.llm.paged_runner import PagedRunner
from thinbit.llm.pages import PAGE, Capacity, Piece, Table
from thinbit.llm.request import Sequence
from thinbit.llm.speculation.model import Follower, ModelSource
from thinbit.models.decoder import Decoder
from thinbit.models.mtp import Predictor


class MTPSource(ModelSource):
    """The target's hidden states are kept beside its pages, so the head can fall behind while drafts do not pay."""

    needs_hidden, shift = True, 1

    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor.decoder, predictor.decoder.head.out_features, None)
        self._predictor = predictor
        self.page_bytes += PAGE * predictor.decoder.like.nbytes
        self._last_rows: dict[Follower, int] = {}
        """Of the head's own last pass."""

    def open_runner(self, capacity: Capacity) -> PagedRunner:
        predictor, like = self._predictor, self.decoder.like

        def predict(decoder: Decoder, ops: Ops[Any], tokens: Tensor) -> Any:
            embedded = ops.norm(ops.embed(decoder.embedding, tokens), predictor.embedding_norm)
            hidden = ops.project((predictor.from_embedding,), embedded)
            normed = ops.norm(previous[: len(tokens)], predictor.hidden_norm)
            ops.add(ops.project((predictor.from_hidden,), normed), Residual(hidden, None))
            return forward(decoder, ops, tokens, hidden)

        runner = open_runner(self.decoder, capacity, keeps_hidden=True, forward=predict)
        self._previous = previous = torch.zeros_like(runner.hidden)
        self._hidden = like.new_empty(((capacity.pages + 1) * PAGE, len(like)))
        return runner

    def saw(self, sequences: list[Sequence], pieces: list[Piece], hidden: Tensor) -> None:
        places = self._places([piece.pages for piece in pieces], pieces)
        self._hidden.index_copy_(0, places, hidden[: len(places)].to(self._hidden.dtype))

    def run(self, followers: list[Follower], pieces: list[Piece], *, drafted: bool) -> Tensor:
        if drafted:
            inputs = self.runner.hidden.index_select(0, self._indices([self._last_rows[each] for each in followers]))
        else:
            inputs = self._hidden.index_select(0, self._places([each.sequence.pages for each in followers], pieces))
        self._previous[: len(inputs)] = inputs
        ends = itertools.accumulate(len(piece.tokens) for piece in pieces)
        self._last_rows = {follower: end - 1 for follower, end in zip(followers, ends, strict=True)}
        return self.runner.run(pieces)

    def _places(self, tables: list[Table], pieces: list[Piece]) -> Tensor:
        return self._indices(
            [
                table[position // PAGE] * PAGE + position % PAGE
                for table, piece in zip(tables, pieces, strict=True)
                for position in range(piece.start, piece.start + len(piece.tokens))
            ]
        )

    def _indices(self, values: list[int]) -> Tensor:
        return to_device(torch.tensor(values, device="cpu"), self._hidden.device)
