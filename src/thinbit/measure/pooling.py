"""How an embedding model makes one vector of a text's hidden states, by sentence-transformers' names."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

TOKEN_WEIGHTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda place, length: place == 1,
    "lasttoken": lambda place, length: place == length,
    "mean": lambda place, length: 1 / length,
    "mean_sqrt_len_tokens": lambda place, length: length.rsqrt(),
    "weightedmean": lambda place, length: 2 * place / (length * (length + 1)),
}
"""Of a token, from its place in the text, counted from 1, and the text's length."""
MODES = (*TOKEN_WEIGHTS, "max")


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    """Their vectors are concatenated."""
    heads: tuple[Callable[[Tensor], Tensor], ...] = ()
    """Applied in turn to the pooled vector, such as a dense layer."""

    def __call__(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        """[texts, tokens, features] -> [texts, features], in float32. The padding may be on either side."""
        hidden = hidden.float()
        if mask is None or mask.shape != hidden.shape[:2]:
            mask = torch.ones(hidden.shape[:2])
        real = (mask != 0).to(hidden.device)[..., None]
        place, length = real.cumsum(1).float(), real.sum(1, keepdim=True).clamp(min=1).float()

        def pooled(mode: str) -> Tensor:
            if mode == "max":
                return hidden.masked_fill(~real, -math.inf).amax(1)
            return (hidden.masked_fill(~real, 0) * TOKEN_WEIGHTS[mode](place, length)).sum(1)

        vectors = torch.cat([pooled(mode) for mode in self.modes], -1)
        for head in self.heads:
            vectors = head(vectors)
        return vectors
