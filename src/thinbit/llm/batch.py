"""The input of a forward pass: the query tokens of several sequences, end to end."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from thinbit.arithmetic import round_up

PADDING = -1
"""The slot of tokens that only round up a batch's size. They are not cached."""
SHORT_PROMPT = 256


def padded_size(tokens: int) -> int:
    """Prompts are padded to one of a few sizes, so that a few CUDA graphs serve them all."""
    return round_up(tokens, 32 if tokens <= SHORT_PROMPT else 128)


class Span(NamedTuple):
    """Consecutive tokens of the sequence in one slot of the KV cache."""

    slot: int
    start: int
    tokens: Sequence[int]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Slots(NamedTuple):
    """Which sequence each token of a batch belongs to."""

    spans: Sequence[Span]
    of_tokens: Tensor
    bounds: Tensor
    """Where each span starts in the batch, and where the last ends: FlashAttention's cu_seqlens."""

    def rows(self) -> Iterator[tuple[Span, slice]]:
        starts = itertools.accumulate((len(span.tokens) for span in self.spans), initial=0)
        return zip(self.spans, itertools.starmap(slice, itertools.pairwise(starts)), strict=True)

    def split(self, x: Tensor) -> Iterator[tuple[Span, Tensor]]:
        return ((span, x[own]) for span, own in self.rows())


def pack(spans: Sequence[Span], device: torch.device, buffer: Tensor | None = None) -> tuple[Tensor, Tensor, Slots]:
    """The tokens, positions and slots, in one copy to the device. A CUDA graph needs them in the same `buffer`."""
    ids = [token for span in spans for token in span.tokens]
    places = [position for span in spans for position in range(span.start, span.end)]
    owners = [span.slot for span in spans for _ in span.tokens]
    bounds = itertools.accumulate((len(span.tokens) for span in spans), initial=0)
    values = [*ids, *places, *owners, *bounds]
    host = torch.tensor(values, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    packed = torch.empty_like(host, device=device) if buffer is None else buffer[: len(host)]
    packed.copy_(host, non_blocking=device.type == "cuda")
    tokens, positions, slots = packed[: 3 * len(ids)].view(3, -1)
    return tokens, positions, Slots(spans, slots, packed[3 * len(ids) :])


def chunks(prompts: Sequence[Sequence[int]], max_tokens: int) -> Iterator[list[Span]]:
    """Chunked prefill. Whole prompts share a chunk while they fit, and a longer one is cut into chunks of its own."""
    spans: list[Span] = []
    for slot, prompt in enumerate(prompts):
        if spans and sum(len(span.tokens) for span in spans) + len(prompt) > max_tokens:
            yield spans
            spans = []
        if len(prompt) <= max_tokens:
            spans.append(Span(slot, 0, prompt))
            continue
        for start in range(0, len(prompt), max_tokens):
            yield [Span(slot, start, prompt[start : start + max_tokens])]
    if spans:
        yield spans
