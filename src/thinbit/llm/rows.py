"""Where a loop's tokens go: into each prompt's row, and to a streamer."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from thinbit.errors import ThinbitError
from thinbit.llm.logprobs import Logprobs
from thinbit.llm.sampling import NOT_FINITE, NOT_FINITE_MESSAGE, Sampling
from thinbit.llm.text import TextStream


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


class Scored(NamedTuple):
    """The result of a call that asks for log-probabilities. A batch has a list of those for every prompt."""

    output: Any
    """What it gives otherwise."""
    logprobs: Any
    """A `Logprobs` for each new token, or None."""
    prompt_logprobs: Any
    """One for each token of the prompt but its first, or None."""


class Rows:
    """The new tokens so far. A loop may go on with a row that has stopped, and those tokens are dropped here."""

    def __init__(
        self,
        rows: int,
        count: int,
        stop: set[int],
        padding: int,
        streamer: Streamer | None,
        texts: Sequence[TextStream],
    ) -> None:
        """`texts` has one for each row if there are stop strings."""
        self._count, self._stop, self._padding, self._streamer, self._texts = count, stop, padding, streamer, texts
        self.tokens: list[list[int]] = [[] for _ in range(rows)]
        self.logprobs: list[list[Logprobs]] = [[] for _ in range(rows)]
        self.prompt_logprobs: list[list[Logprobs]] = [[] for _ in range(rows)]
        self._open = set(range(rows))
        self._streamed = 0

    def extend(self, step: list[int]) -> bool:
        """Takes a token for every row, and says whether any goes on."""
        if NOT_FINITE in step and any(step[row] == NOT_FINITE for row in self._open):
            raise ThinbitError(NOT_FINITE_MESSAGE)
        for row in list(self._open):
            self.add(row, step[row : row + 1])
        self.stream()
        return bool(self._open)

    def add(
        self,
        row: int,
        tokens: list[int],
        logprobs: list[Logprobs] | None = None,
        of_prompt: list[Logprobs] | None = None,
    ) -> bool:
        """Only the last of the tokens may be a stop token. Says whether the row goes on."""
        own = self.tokens[row]
        own += tokens
        ended = len(own) >= self._count or own[-1] in self._stop
        if self._texts:
            self._texts[row].add(tokens)
            del own[self._texts[row].tokens :]
            ended |= self._texts[row].stopped
        if logprobs:
            self.logprobs[row] += logprobs[: len(own) - len(self.logprobs[row])]
        if of_prompt:
            self.prompt_logprobs[row] = of_prompt
        if ended:
            self._open.discard(row)
        return not ended

    def stream(self) -> None:
        """The streamer gets a position once every row has reached it, or has stopped."""
        if self._streamer is None:
            return
        lengths = [len(self.tokens[row]) for row in self._open]
        while self._streamed < (min(lengths) if lengths else max(map(len, self.tokens))):
            at, self._streamed = self._streamed, self._streamed + 1
            self._streamer.put(torch.tensor([row[at] if at < len(row) else self._padding for row in self.tokens]))

    def result(self, output: Any, sampling: Sampling, *, is_batch: bool) -> Any:
        asked = ((self.logprobs, sampling.logprobs), (self.prompt_logprobs, sampling.prompt_logprobs))
        scores = [None if top is None else rows if is_batch else rows[0] for rows, top in asked]
        return output if scores == [None, None] else Scored(output, *scores)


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
