"""Launches sample.cu."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, round_up
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source
from thinbit.kernels.sampling.base import BaseSampler

HISTORY = 8
"""How many steps' tokens the host can fall behind by."""
PARTS = 8


@functools.cache
def source(dtype: torch.dtype, history: int = HISTORY) -> Source:
    return Source.of(
        "sampling/sample.cu", {"FLOAT16": dtype == torch.float16, "HISTORY": history, "PARTS": PARTS}, threads=1024
    )


class Sampler(BaseSampler):
    """The host reads the tokens without a copy."""

    def __init__(self, batch: int, vocabulary: int, like: Tensor) -> None:
        self._source = source(like.dtype)
        padded = like.new_full((batch, round_up(vocabulary, 8)), -torch.inf)
        super().__init__(padded[:, :vocabulary], self._source.struct("Settings"))
        self.tokens = like.new_zeros(batch, dtype=torch.long)
        self._largest = like.new_empty((batch, PARTS), dtype=torch.int64)
        self._finished = like.new_zeros(batch, dtype=torch.int32)
        self._history = torch.zeros((HISTORY, batch), dtype=torch.int32, device="cpu", pin_memory=True)

    def __call__(self) -> None:
        logits = self.logits
        outputs = {"tokens": self.tokens, "positions": self.positions, "history": self._history}
        outputs |= {"largest": self._largest, "finished": self._finished}
        kernel = load(self._source, logits.device)
        kernel(len(logits) * PARTS, logits=logits, settings=self.settings, vectors=cdiv(logits.shape[1], 8), **outputs)

    def tokens_at(self, positions: Sequence[int]) -> list[int]:
        """Once the call that sampled them has ended. -1 marks logits that are not finite."""
        history = self._history.tolist()
        return [history[position % HISTORY][row] for row, position in enumerate(positions)]
