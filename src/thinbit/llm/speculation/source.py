"""What every kind of draft provides."""

from abc import ABC, abstractmethod

from torch import Tensor

from thinbit.llm.pages import Capacity, Piece
from thinbit.llm.request import Sequence
from thinbit.llm.speculation.acceptance import Guess
from thinbit.llm.speculation.costs import Prices


class Source(ABC):
    """The members that are not abstract are those of `Drafter`."""

    needs_hidden = guesses_ahead = False
    page_bytes = 0
    graphed_counts: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    """Once it is attached: why a part of it is not the fastest."""

    @abstractmethod
    def is_promising(self, sequences: list[Sequence], prices: Prices) -> bool:
        """Whether to call `guess`. A sequence's last token may still be on its way."""

    @abstractmethod
    def guess(self, sequences: list[Sequence], prices: Prices) -> list[Guess]:
        """With a chance for each draft. A sequence with `unverified` drafts needs that many more tokens."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None: ...

    def attach(self, capacity: Capacity) -> None:  # noqa: B027
        pass

    def saw(self, sequences: list[Sequence], pieces: list[Piece], hidden: Tensor) -> None:  # noqa: B027
        pass


def room_for_drafts(sequence: Sequence, prices: Prices) -> int:
    """A step gives one token beside its drafts."""
    return max(0, min(prices.depth, sequence.length - sequence.known - len(sequence.unverified) - 1))
