"""Adds sample.c to a program."""

from collections.abc import Sequence
from typing import Any

import torch

from thinbit.arithmetic import round_up
from thinbit.kernels.jit import host
from thinbit.kernels.jit.program import Program


class Sampler:
    """Holds a batch's logits and, after each run, its next tokens."""

    def __init__(self, batch: int, vocabulary: int) -> None:
        self._library = host.library("sampling/sample.c")
        self._struct = self._library.struct("Settings")
        self._padded = torch.full((batch, round_up(vocabulary, 16)), -torch.inf, dtype=torch.float32, device="cpu")
        self._weights = torch.empty_like(self._padded)
        self._settings = self._padded.new_empty(self._struct.size, dtype=torch.uint8)
        self.logits = self._padded[:, :vocabulary]
        self.tokens, self.positions, self.sampled = self._padded.new_zeros((3, batch), dtype=torch.int32)
        """`sampled` has -1 for logits that are not finite, where `tokens` has 0."""

    def start(self, positions: Sequence[int], *, temperature: float, top_k: int, top_p: float, seed: int) -> None:
        """`positions` are those of the tokens that the first logits follow."""
        top_k = top_k if top_k < self.logits.shape[1] else 0
        settings = self._struct.pack({"seed": seed, "temperature": temperature, "top_p": top_p, "top_k": top_k})
        self._settings.copy_(torch.frombuffer(bytearray(settings), dtype=torch.uint8))
        self.positions.copy_(self.positions.new_tensor(positions))

    def add_to(self, program: Program) -> None:
        inputs: dict[str, Any] = {"logits": self._padded, "weights": self._weights, "settings": self._settings}
        results = {"tokens": self.tokens, "positions": self.positions, "sampled": self.sampled}
        program.add(self._library["sample"], len(self.logits), size=self._padded.shape[1], **inputs | results)
