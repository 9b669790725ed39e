"""Launches upload.cu, from a ring of pinned buffers. It fills in what depends on tokens that only the device has."""

import functools
import itertools
import threading
from array import array
from collections.abc import MutableSequence, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, next_power_of_2
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source

LANES, MAX_DRAFTS = 32, 16
SOURCE = Source.of("elementwise/upload.cu", {"MAX_DRAFTS": MAX_DRAFTS}, threads=1024)
BUFFERS, SMALLEST = 16, 1 << 15
_BLANK = array("i", [-1] * 2 * LANES)


class Unverified(NamedTuple):
    """A sequence's drafts in an earlier step, whose tokens from `row` on decide how many are accepted."""

    row: int
    drafts: Sequence[int]

    def accepted(self, tokens: Sequence[int]) -> int:
        count = 0
        while count < len(self.drafts) and self.drafts[count] == tokens[self.row + count]:
            count += 1
        return count


class Dependent(NamedTuple):
    """With n drafts accepted, the integer at places[i] becomes options[n + i]. Without options, it grows by n."""

    on: Unverified
    places: range
    options: Sequence[int] = ()
    """-1 - i stands for the earlier step's token i. There are at most LANES of them, and of the places."""

    def packed(self) -> "array[int]":
        """As the kernel's struct of this name."""
        (row, drafts), places, options = self
        own, fields = _BLANK[:], [row, places.start, places.step, len(places), bool(options)]
        for start, values in ((0, drafts), (MAX_DRAFTS, fields), (LANES, options)):
            own[start : start + len(values)] = array("i", values)
        return own


def resolve(values: MutableSequence[int], tokens: int, earlier: Tensor, dependents: Sequence[Dependent]) -> None:
    """On the host and in place, what the kernel does. The first `tokens` values may stand for `earlier` ones."""
    known = earlier.tolist()

    def looked_up(value: int) -> int:
        return int(known[~value]) if value < 0 else value

    for place in range(tokens):
        values[place] = looked_up(values[place])
    for unverified, places, options in dependents:
        accepted = unverified.accepted(known)
        for index, place in enumerate(places, accepted):
            values[place] = looked_up(options[index]) if options else values[place] + accepted


class _Buffer:
    def __init__(self, size: int) -> None:
        with torch.inference_mode(False):
            pinned = torch.zeros(4 + size, dtype=torch.int32, device="cpu", pin_memory=True)
        self.busy, self.values = pinned[:1], pinned[4:]
        self.flag, self.memory = self.busy.numpy().data, self.values.numpy().data


class Uploader:
    def __init__(self, device: torch.device) -> None:
        self._device, self._kernel = device, load(SOURCE, device)
        self._buffers = [_Buffer(SMALLEST) for _ in range(BUFFERS)]
        self._turns, self._lock = itertools.cycle(range(BUFFERS)), threading.Lock()

    def __call__(
        self,
        values: "array[int]",
        to: Tensor,
        tokens: int = 0,
        earlier: Tensor | None = None,
        dependents: Sequence[Dependent] = (),
    ) -> None:
        """`to` starts on 16 bytes, and has room for a multiple of that. `earlier` is int64."""
        vectors = cdiv(len(values), 4)
        if dependents:
            values = values + _BLANK[: 4 * vectors - len(values)]
            for each in dependents:
                values += each.packed()
        with self._lock:
            buffer = self._buffers[turn := next(self._turns)]
            if buffer.flag[0]:
                torch.cuda.synchronize(self._device)
            if len(buffer.memory) < len(values):
                buffer = self._buffers[turn] = _Buffer(next_power_of_2(len(values)))
            buffer.memory[: len(values)], buffer.flag[0] = values, 1
            source = {"busy": buffer.busy, "from": buffer.values, "earlier": earlier}
            self._kernel(1, **source, to=to, vectors=vectors, dependent_count=len(dependents), tokens=tokens)


uploader = functools.cache(Uploader)
"""One for each device, whose buffers outlive every kernel that reads them."""
