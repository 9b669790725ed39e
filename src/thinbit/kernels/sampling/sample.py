"""Launches sample.cu."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, round_up
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source

HISTORY = 8
"""How many steps' tokens the host can fall behind by."""
PARTS = 8


@functools.cache
def source(dtype: torch.dtype) -> Source:
    return Source.of(
        "sampling/sample.cu", {"FLOAT16": dtype == torch.float16, "HISTORY": HISTORY, "PARTS": PARTS}, threads=1024
    )


class Sampler:
    """Holds a batch's logits and, after each call, its next tokens. The host reads those without a copy."""

    def __init__(self, batch: int, vocabulary: int, like: Tensor) -> None:
        self.logits = like.new_full((batch, round_up(vocabulary, 8)), -torch.inf)[:, :vocabulary]
        self.tokens = like.new_zeros(batch, dtype=torch.long)
        self.positions = like.new_zeros(batch, dtype=torch.int32)
        self._source = source(like.dtype)
        self._struct = self._source.struct("Settings")
        self._settings = like.new_empty(self._struct.size, dtype=torch.uint8)
        self._largest = like.new_empty((batch, PARTS), dtype=torch.int64)
        self._finished = like.new_zeros(batch, dtype=torch.int32)
        self._history = torch.zeros((HISTORY, batch), dtype=torch.int32, device="cpu", pin_memory=True)

    def start(self, positions: Sequence[int], *, temperature: float, top_k: int, top_p: float, seed: int) -> None:
        """`positions` are those of the tokens that the first logits follow."""
        top_k = top_k if top_k < self.logits.shape[1] else 0
        settings = self._struct.pack({"seed": seed, "temperature": temperature, "top_p": top_p, "top_k": top_k})
        self._settings.copy_(torch.frombuffer(bytearray(settings), dtype=torch.uint8))
        self.positions.copy_(torch.tensor(positions, dtype=torch.int32, device="cpu"))

    def __call__(self) -> None:
        logits = self.logits
        outputs = {"tokens": self.tokens, "positions": self.positions, "history": self._history}
        outputs |= {"largest": self._largest, "finished": self._finished}
        kernel = load(self._source, logits.device)
        kernel(len(logits) * PARTS, logits=logits, settings=self._settings, vectors=cdiv(logits.shape[1], 8), **outputs)

    def tokens_at(self, positions: Sequence[int]) -> list[int]:
        """Once the call that sampled them has ended. -1 marks logits that are not finite."""
        history = self._history.tolist()
        return [history[position % HISTORY][row] for row, position in enumerate(positions)]
