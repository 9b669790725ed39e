"""Where a loop's tokens go: into each prompt's row, and to a streamer."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from thinbit.errors import ThinbitError
from thinbit.llm.sampling import NOT_FINITE


class Streamer(Protocol):
    """As in transformers. `put` gets the prompt, and then each step's token for every row."""

    def put(self, value: Tensor) -> None: ...

    def end(self) -> None: ...


@dataclass
class OnStep:
    """A streamer that calls a function with each step's tokens."""

    call: Callable[[Tensor], object]

    def put(self, value: Tensor) -> None:
        if value.dim() == 1:
            self.call(value)

    def end(self) -> None:
        pass


@dataclass
class Rows:
    """The new tokens so far. A loop goes on with a row that has stopped, and those tokens are dropped here."""

    tokens: list[list[int]]
    count: int
    stop: set[int]
    padding: int
    streamer: Streamer | None

    def extend(self, step: list[int]) -> bool:
        shown = [token if self._is_open(row) else self.padding for row, token in zip(self.tokens, step, strict=True)]
        if NOT_FINITE in shown:
            raise ThinbitError(
                "model: its logits hold NaN or infinity. Check its weights, or use bfloat16 if float16 overflows."
            )
        for row, token in zip(self.tokens, step, strict=True):
            if self._is_open(row):
                row.append(token)
        if self.streamer is not None:
            self.streamer.put(torch.tensor(shown))
        return any(map(self._is_open, self.tokens))

    def _is_open(self, row: list[int]) -> bool:
        return not row or (len(row) < self.count and row[-1] not in self.stop)


@contextlib.contextmanager
def streaming(streamer: Streamer | None) -> Iterator[None]:
    """Also after an error, or a thread that reads the streamer would wait for ever."""
    if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
        raise ThinbitError("streamer: needs the methods put and end, as transformers' TextStreamer has them.")
    try:
        yield
    finally:
        if streamer is not None:
            streamer.end()
