"""The kernels of this package in plain torch."""

import math

import torch
from torch import Tensor

from thinbit.kernels.sampling.base import Change, Settings


def kept(logits: Tensor, weights: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Which of [rows, vocabulary] tokens pass all three cuts. `weights` are probabilities over the largest one."""
    lowest: Tensor | float = -math.inf
    if 0 < top_k < logits.shape[1]:
        lowest = logits.topk(top_k).values[:, -1:]
    if top_p < 1:
        ordered, order = logits.sort(descending=True)
        mass = weights.gather(1, order).masked_fill(ordered < lowest, 0).cumsum(1)
        lowest = ordered.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True))
    return (logits >= lowest) & (weights >= min_p)


def draw(logits: Tensor, settings: Settings, position: int) -> Tensor:
    """The token at `position`, from its [vocabulary] logits, by inverting the cumulative distribution."""
    weights = ((logits.float() - logits.max()) / settings.temperature).exp()
    keeps = kept(logits[None], weights[None], settings.top_k, settings.top_p, settings.min_p)[0]
    # Sums of integers are exact, so a token without weight is never drawn.
    mass = (weights * 2.0**40).long().masked_fill(~keeps, 0).cumsum(0)
    high, low = divmod(int(settings.uniform(position) * 2**40), 2**20)
    target = (mass[-1] >> 20) * high + (mass[-1] >> 40) * low
    return (mass <= target).sum()


def change(logits: Tensor, how: Change) -> None:
    row = logits[how.row].float()
    if how.bias is not None:
        row += how.bias
    if how.sequence is not None:
        seen = how.sequence[: how.length].long()
        values = row[seen]
        row[seen] = torch.where(values > 0, values / how.repetition, values * how.repetition)
        new = seen[how.prompt :]
        row[new] -= how.presence
        row.index_add_(0, new, row.new_full(new.shape, -how.frequency))
    if how.allowed is not None:
        bits = how.allowed[:, None] >> torch.arange(32, dtype=torch.int32, device=row.device) & 1
        row.masked_fill_(bits.flatten()[: len(row)] == 0, -math.inf)
    logits[how.row] = row
