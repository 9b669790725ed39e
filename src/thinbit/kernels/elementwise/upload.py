"""Launches upload.cu, from a ring of pinned buffers."""

import functools
import itertools
import threading
from array import array

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, next_power_of_2
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source

SOURCE = Source.of("elementwise/upload.cu", {}, threads=1024)
BUFFERS, SMALLEST = 8, 1 << 15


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

    def __call__(self, values: "array[int]", to: Tensor, tokens: int = 0, earlier: Tensor | None = None) -> None:
        """`to` starts on 16 bytes, and has room for a multiple of that. `earlier` is int64."""
        with self._lock:
            buffer = self._buffers[turn := next(self._turns)]
            if buffer.flag[0]:
                torch.cuda.synchronize(self._device)
            if len(buffer.memory) < len(values):
                buffer = self._buffers[turn] = _Buffer(next_power_of_2(len(values)))
            buffer.memory[: len(values)], buffer.flag[0] = values, 1
            source = {"busy": buffer.busy, "from": buffer.values, "earlier": earlier}
            self._kernel(1, **source, to=to, vectors=cdiv(len(values), 4), tokens=tokens)


uploader = functools.cache(Uploader)
"""One for each device, whose buffers outlive every kernel that reads them."""
