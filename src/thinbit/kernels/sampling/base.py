"""What the CUDA sampler and the CPU's share on the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from thinbit.kernels.jit.structs import Struct


class BaseSampler:
    """Holds a batch's logits and, after each run, its next tokens. `settings` is the kernel's struct of that name."""

    tokens: Tensor

    def __init__(self, logits: Tensor, settings: Struct) -> None:
        self.logits, self._struct = logits, settings
        self.positions = logits.new_zeros(len(logits), dtype=torch.int32)
        self.settings = logits.new_empty(settings.size, dtype=torch.uint8)

    def start(self, positions: Sequence[int], *, temperature: float, top_k: int, top_p: float, seed: int) -> None:
        """`positions` are those of the tokens that the first logits follow."""
        top_k = top_k if top_k < self.logits.shape[1] else 0
        settings = self._struct.pack({"seed": seed, "temperature": temperature, "top_p": top_p, "top_k": top_k})
        self.settings.copy_(torch.frombuffer(bytearray(settings), dtype=torch.uint8))
        self.positions.copy_(torch.tensor(positions, dtype=torch.int32, device="cpu"))
