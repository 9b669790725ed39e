"""Where the sequences of a batch start, read from the mask that transformers makes for padding, packing and windows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinbit.arithmetic import next_power_of_2, round_up

SCORED = "thinbit_scored_positions"
"""The option that takes a boolean matrix from the fused loss to the blocks: the positions that have a target."""
MIN_SEQUENCES, MIN_LONGEST = 32, 2048


class Sequences(NamedTuple):
    """Its sizes are rounded up to powers of two, so that few CUDA graphs serve all batches."""

    bounds: Tensor
    """int32: the row at which each starts, and then the count of rows. Some are empty."""
    longest: int


def starts_in(mask: Any, batch: int, length: int, window: int | None, scored: Any = None) -> list[int] | None:
    """Counted through all rows of the batch. None unless the mask is causal attention within each, up to the window.

    A run of padding is a sequence too, which changes the results there. So it is None as well unless `scored` shows
    that the loss reads none of those. The host waits for the result.
    """
    if type(mask) is not Tensor or mask.dtype != torch.bool or mask.shape[1:] != (1, length, length):
        return None
    if len(mask) not in (1, batch):
        return None
    mask = mask[:1, 0] if mask.stride(0) == 0 else mask[:, 0]
    real = mask.diagonal(0, 1, 2)
    starts = pad(torch.where(real[:, 1:], ~mask.diagonal(-1, 1, 2), real[:, :-1]), (1, 0), value=True)
    sequence = starts.cumsum(1, dtype=torch.int32)
    expected = (sequence[:, :, None] == sequence[:, None]).tril_()
    if window is not None:
        expected.triu_(1 - window)
    read = scored.to(mask.device) if isinstance(scored, Tensor) and scored.shape == (batch, length) else True
    differs = torch.where(real, (mask != expected).any(2), read).any()
    flags = torch.cat((starts.expand(batch, -1).flatten(), differs[None])).cpu()
    return None if flags[-1] else flags.nonzero()[:, 0].tolist()


def sequences_of(starts: Sequence[int], batch: int, length: int, rows: int, device: torch.device) -> Sequences:
    """The rows after the batch are one more sequence."""
    bounds = [*starts, batch * length, rows]
    longest = max(length, padding_step(rows))
    bounds += [rows] * (max(MIN_SEQUENCES, next_power_of_2(len(bounds) - 1)) + 1 - len(bounds))
    on_device = torch.tensor(bounds, dtype=torch.int32).to(device, non_blocking=True)
    return Sequences(on_device, max(MIN_LONGEST, next_power_of_2(longest)))


def padded(tokens: int) -> int:
    return round_up(tokens, padding_step(tokens))


def padding_step(tokens: int) -> int:
    """It leaves 8 sizes between two powers of two."""
    return max(128, 1 << tokens.bit_length() >> 4)
