"""Adds sample.c to a program."""

from typing import Any

import torch

from thinbit.arithmetic import round_up
from thinbit.kernels.jit import host
from thinbit.kernels.jit.program import Program
from thinbit.kernels.sampling.base import BaseSampler


class Sampler(BaseSampler):
    def __init__(self, batch: int, vocabulary: int) -> None:
        self._library = host.library("sampling/sample.c")
        self._padded = torch.full((batch, round_up(vocabulary, 16)), -torch.inf, dtype=torch.float32, device="cpu")
        super().__init__(self._padded[:, :vocabulary], self._library.struct("Settings"))
        self._weights = torch.empty_like(self._padded)
        self.tokens, self.sampled = self._padded.new_zeros((2, batch), dtype=torch.int32)
        """`sampled` has -1 for logits that are not finite, where `tokens` has 0."""

    def add_to(self, program: Program) -> None:
        inputs: dict[str, Any] = {"logits": self._padded, "weights": self._weights, "settings": self.settings}
        results = {"tokens": self.tokens, "positions": self.positions, "sampled": self.sampled}
        program.add(self._library["sample"], len(self.logits), size=self._padded.shape[1], **inputs | results)
