"""What the CUDA sampler and the CPU's share on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinbit.kernels.jit.structs import Struct

GOLDEN = 0x9E3779B97F4A7C15
"""SplitMix64's step."""


def mixed(bits: int) -> int:
    """SplitMix64's output function."""
    bits %= 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


class Settings(NamedTuple):
    """The kernels' struct of that name: how one row's token is drawn."""

    key: int
    sequence: Tensor | None
    """The sequence's tokens by position, to which the new one is written."""
    temperature: float
    top_p: float
    min_p: float
    top_k: int

    @classmethod
    def of(
        cls, row: int, vocabulary: int, *, temperature: float, top_k: int, top_p: float, seed: int, min_p: float = 0.0
    ) -> "Settings":
        """Each `row` of a request has random numbers of its own."""
        key = (mixed(seed) + (row << 32) * GOLDEN) % 2**64
        return cls(key, None, temperature, top_p, min_p, top_k if top_k < vocabulary else 0)

    def uniform(self, position: int) -> float:
        """The one random number that draws the token at `position`. It depends on nothing else."""
        return (mixed(self.key + position * GOLDEN) >> 11) * 2.0**-53


class Change(NamedTuple):
    """The struct of that name in change.cu: what happens to one row's logits before its token is drawn."""

    sequence: Tensor | None
    """The int32 tokens that are penalized: the first `length`, of which the first `prompt` are not new."""
    bias: Tensor | None
    allowed: Tensor | None
    """A bit for each token, in int32 words."""
    row: int
    prompt: int
    length: int
    repetition: float
    presence: float
    frequency: float


def as_tensor(packed: bytes) -> Tensor:
    return torch.frombuffer(bytearray(packed), dtype=torch.uint8)


class BaseSampler:
    """Holds a batch's logits and, after each run, its next tokens. `settings` is the kernel's struct of that name."""

    tokens: Tensor

    def __init__(self, logits: Tensor, settings: Struct) -> None:
        self.logits, self._struct = logits, settings
        self.positions = logits.new_zeros(len(logits), dtype=torch.int32)
        self.settings = logits.new_empty(len(logits) * settings.size, dtype=torch.uint8)

    def start(self, positions: Sequence[int], **settings: Any) -> None:
        """`positions` are those of the tokens that the first logits follow. `settings` go to `Settings.of`."""
        rows = (Settings.of(row, self.logits.shape[1], **settings) for row in range(len(self.logits)))
        self.settings.copy_(as_tensor(b"".join(self._struct.pack(each._asdict()) for each in rows)))
        self.positions.copy_(torch.tensor(positions, dtype=torch.int32, device="cpu"))
