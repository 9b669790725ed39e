"""From logits to the next token, in plain torch. The kernels in kernels/sampling/ follow the same rules."""

import math
import numbers
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from thinbit.errors import ThinbitError
from thinbit.llm.prompts import is_integer

HOTTEST = 1e30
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

    def settings(self) -> dict[str, Any]:
        """For the kernels, to which a temperature of 0 is greedy."""
        return vars(self) | {"temperature": 0.0 if self.greedy else self.temperature}


def checked_sampling(temperature: float, top_k: int | None, top_p: float, seed: int | None) -> Sampling:
    if not isinstance(temperature, numbers.Real) or not temperature >= 0:
        raise ThinbitError(f"temperature: got {temperature!r}. Give a number, zero or more.")
    if top_k is not None and (not is_integer(top_k) or top_k < 0):
        raise ThinbitError(f"top_k: got {top_k!r}. Give a whole number above 0, or None.")
    if not isinstance(top_p, numbers.Real) or not 0 < top_p <= 1:
        raise ThinbitError(f"top_p: got {top_p!r}. Give a number above 0 and at most 1.")
    if seed is not None and (not is_integer(seed) or not 0 <= seed < 2**64):
        raise ThinbitError(f"seed: got {seed!r}. Give a whole number from 0 to 2**64 - 1, or None.")
    if temperature == 0 and ((top_k or 1) > 1 or top_p < 1):
        raise ThinbitError("temperature: is 0, so top_k and top_p would have no effect. Give one above 0, such as 1.")
    seed = secrets.randbits(64) if seed is None else int(seed)
    return Sampling(temperature=min(float(temperature), HOTTEST), top_k=int(top_k or 0), top_p=float(top_p), seed=seed)


def sampler(sampling: Sampling, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function from [rows, vocabulary] logits to [rows] tokens. It has random numbers of its own."""
    random = torch.Generator(device).manual_seed(sampling.seed ^ sampling.seed >> 32)  # a CPU uses 32 bits

    def sample(logits: Tensor) -> Tensor:
        largest, tokens = logits.max(-1)
        if not sampling.greedy:
            weights = ((logits.float() - largest[:, None]) / sampling.temperature).exp()
            weights = weights.masked_fill(logits < _lowest_kept(logits, weights, sampling), 0)
            # The Gumbel-max trick, with exponential noise.
            noise = torch.empty_like(weights).exponential_(generator=random).clamp(min=1e-30)
            tokens = (weights / noise).argmax(-1)
        return tokens.where(largest.isfinite(), NOT_FINITE)

    return sample


def _lowest_kept(logits: Tensor, weights: Tensor, sampling: Sampling) -> Tensor | float:
    lowest: Tensor | float = -math.inf
    if 0 < sampling.top_k < logits.shape[1]:
        lowest = logits.topk(sampling.top_k).values[:, -1:]
    if sampling.top_p < 1:
        ordered, order = logits.sort(descending=True)
        mass = weights.gather(1, order).masked_fill(ordered < lowest, 0).cumsum(1)
        lowest = ordered.gather(1, (mass < sampling.top_p * mass[:, -1:]).sum(1, keepdim=True))
    return lowest


@dataclass(frozen=True, kw_only=True)
class Request:
    prompts: list[list[int]]
    new_tokens: int
    """At least one."""
    sampling: Sampling
    stop: Collection[int] = ()
    """A loop need not look at them: `emit` does."""
    emit: Callable[[list[int]], bool]
    """Takes each step's token for every prompt, and says whether to go on."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """What else the model's forward takes for the one prompt, such as `pixel_values`."""
    rope_offset: int = 0
    """RoPE takes a token's position plus this."""

    @property
    def length(self) -> int:
        """Of the longest sequence, when it is done."""
        return max(map(len, self.prompts)) + self.new_tokens

    @property
    def rope_positions(self) -> range:
        return range(self.rope_offset, self.rope_offset + self.length)

    @property
    def lengths(self) -> range:
        """All that a sequence has at some time."""
        return range(min(map(len, self.prompts)), self.length + 1)
