"""From logits to the next token, in plain torch. kernels/decoding/sample.cu follows the same rules."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

COLDEST = 1e-6
"""A lower temperature is greedy: dividing by it could overflow."""
NOT_FINITE = -1
"""The token of a row whose largest logit is NaN or infinite."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Temperature applies first, then top-k, then top-p among what is left. Tokens with equal logits share a fate."""

    temperature: float = 0.0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    seed: int = 0

    @property
    def greedy(self) -> bool:
        return self.temperature < COLDEST


def picker(sampling: Sampling, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function from [rows, vocabulary] logits to [rows] tokens. It has random numbers of its own."""
    random = torch.Generator(device).manual_seed(sampling.seed)

    def pick(logits: Tensor) -> Tensor:
        peaks, tokens = logits.max(-1)
        if not sampling.greedy:
            weights = ((logits.float() - peaks[:, None]) / sampling.temperature).exp()
            weights = weights.masked_fill(logits < _lowest_kept(logits, weights, sampling), 0)
            waits = torch.empty_like(weights).exponential_(generator=random).clamp(min=1e-30)
            tokens = (weights / waits).argmax(-1)
        return tokens.where(peaks.isfinite(), NOT_FINITE)

    return pick


def _lowest_kept(logits: Tensor, weights: Tensor, sampling: Sampling) -> Tensor | float:
    lowest: Tensor | float = -math.inf
    if 0 < sampling.top_k < logits.shape[1]:
        lowest = logits.topk(sampling.top_k).values[:, -1:]
    if sampling.top_p < 1:
        ordered, order = logits.sort(descending=True)
        mass = weights.gather(1, order).masked_fill(ordered < lowest, 0).cumsum(1)
        lowest = ordered.gather(1, (mass < sampling.top_p * mass[:, -1:]).sum(1, keepdim=True))
    return lowest
