"""Log-probabilities under the model's own distribution: before any bias, penalty or temperature."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from thinbit.kernels.sampling.rows import to_device

VALUES = 16 << 20
"""The most log-probabilities of a prompt that exist at once."""


class Logprobs(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at its position, the likeliest first."""


class QueuedLogprobs:
    """Those of [rows] `tokens` and of the `top` likeliest, on their way to the host."""

    def __init__(self, distributions: Tensor, tokens: Tensor, top: int) -> None:
        values, ids = distributions.topk(top)
        ids = torch.cat([tokens[:, None], ids], 1)
        values = torch.cat([distributions.gather(1, tokens[:, None]), values], 1)
        self._ids, self._values = (each.to("cpu", non_blocking=each.is_cuda) for each in (ids, values))
        self._done = torch.cuda.current_stream(ids.device).record_event() if ids.is_cuda else None

    def read(self) -> list[Logprobs]:
        """It waits for the device."""
        if self._done is not None:
            self._done.synchronize()
        rows = zip(self._ids.tolist(), self._values.tolist(), strict=True)
        return [Logprobs(ids[0], values[0], dict(zip(ids[1:], values[1:], strict=True))) for ids, values in rows]


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(1, dtype=torch.float32)


def token_logprobs(logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprobs]:
    """Row i of the logits predicts `tokens[i]`. It waits for the device."""
    if not tokens:
        return []
    rows = max(1, VALUES // logits.shape[1])
    ids = to_device(torch.tensor(tokens, device="cpu"), logits.device)
    parts = zip(logits[: len(ids)].split(rows), ids.split(rows), strict=True)
    queued = [QueuedLogprobs(log_softmax(part), own, top) for part, own in parts]
    return [each for part in queued for each in part.read()]
