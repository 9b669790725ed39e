"""What a scheduler asks for drafts: a source's guesses, cut to the depths that pay."""

import collections
import time
from dataclasses import dataclass
from functools import partial

from thinbit.llm.request import Sequence
from thinbit.llm.speculation.costs import Prices, StepCosts, bucket
from thinbit.llm.speculation.source import Source


@dataclass
class Counts:
    """Sums over the sequences, for the steps without a prompt."""

    steps: int = 0
    drafted: int = 0
    accepted: int = 0

    def clear(self) -> None:
        self.steps = self.drafted = self.accepted = 0


class Speculator:
    """A `Drafter`, for one scheduler. With a `depth`, it drafts that many tokens whatever they cost."""

    def __init__(self, source: Source, counts: Counts, depth: int | None = None) -> None:
        self.source, self.counts, self.depth = source, counts, depth
        self.needs_hidden, self.guesses_ahead = source.needs_hidden, source.guesses_ahead
        self.page_bytes = source.page_bytes
        self.attach, self.saw, self.release = source.attach, source.saw, source.release
        self.graphed_counts = graphed = source.graphed_counts
        skipped = set(range(1, max(graphed, default=0))) - set(graphed)
        self._costs: dict[int, StepCosts] = collections.defaultdict(partial(StepCosts, skipped))
        self._prices = Prices()
        self._drafting_seconds: float | None = None

    def wants_to_draft(self, decoding: list[Sequence]) -> bool:
        self._drafting_seconds, batch = None, len(decoding)
        prices = self._costs[bucket(batch, 2)].prices(batch) if self.depth is None else Prices(depth=self.depth)
        if prices is None:
            return False
        self._prices = prices
        return self.source.is_promising(decoding, prices)

    def propose(self, decoding: list[Sequence]) -> list[list[int]]:
        started = time.perf_counter()
        guesses = self.source.guess(decoding, self._prices)
        depths = self._prices.depths([guess.chances for guess in guesses])
        if not any(each.awaited for each in decoding):  # otherwise the device was busy meanwhile
            self._drafting_seconds = time.perf_counter() - started
        return [
            guess.tokens[: depth + len(each.unverified)] if depth else []
            for each, guess, depth in zip(decoding, guesses, depths, strict=True)
        ]

    def observe(self, sequences: list[Sequence], drafts: list[list[int]], accepted: list[int], seconds: float) -> None:
        drafted, gained = sum(map(len, drafts)), sum(accepted)
        self.counts.steps += len(sequences)
        self.counts.drafted += drafted
        self.counts.accepted += gained
        if batch := sum(sequence.state.takes_drafts for sequence in sequences):
            self._costs[bucket(batch, 2)].record(drafted, 1 + gained / batch, seconds, self._drafting_seconds)
        self._drafting_seconds = None
