"""Drafts from a smaller model, which has a paged KV cache of its own and takes its likeliest tokens."""

import bisect
import collections
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from thinbit.llm.kv_cache import page_bytes
from thinbit.llm.paged_backends import open_runner
from thinbit.llm.paged_runner import PagedRunner
from thinbit.llm.pages import PAGE, Capacity, PagePool, Piece, new_table
from thinbit.llm.request import Sequence
from thinbit.llm.speculation.acceptance import Acceptance, Guess
from thinbit.llm.speculation.costs import MAX_DEPTH, Prices, Recent, bucket
from thinbit.llm.speculation.source import Source, room_for_drafts
from thinbit.models.decoder import Decoder, DeltaNet

CONFIDENCES = (0.2, 0.35, 0.5, 0.7, 0.9)
"""Between the kinds of guess: the probability that the draft model gives its token."""
PRIOR = (0.25, 0.4, 0.5, 0.65, 0.8, 0.95, 0.7)
ANY = len(PRIOR) - 1
"""The kind of a guess that is still to be made."""
PROBE_STEPS = 32
"""While drafts do not pay, one token is guessed this often, to notice when they would."""
STATEFUL_SEQUENCES = 16
"""The most that a model with DeltaNet states drafts for. Each needs two copies of those."""


@dataclass(eq=False)
class Follower:
    """What the draft model keeps of one sequence."""

    sequence: Sequence
    acceptance: Acceptance
    slot: int
    """Of its DeltaNet states, before any draft. The next slot has them while it drafts."""
    pages: "array[int]" = field(default_factory=new_table)
    cached: int = 0
    """How many positions the cache holds whose inputs are known to stay."""
    published: int = 0
    guess: Guess = field(default_factory=lambda: Guess(0, [], [], []))
    room: int = 0

    def next_chances(self) -> Iterator[float]:
        """Those that are expected of the drafts which it has room for."""
        chance = self.guess.chances[-1] if self.guess.chances else 1.0
        for _ in range(self.room - len(self.guess.tokens)):
            yield (chance := chance * self.acceptance.rates[ANY])


class ModelSource(Source):
    """It drafts a token at a time, for as long as its confidence so far makes the next worth its time."""

    shift = 0
    """Position p takes the sequence's token p + shift."""

    def __init__(self, decoder: Decoder, vocabulary: int, length: int | None) -> None:
        """`vocabulary` is the count of the target's logits, and `length` that of the draft model's context."""
        self.decoder, self._length = decoder, length
        self.page_bytes = page_bytes(decoder, fp8=False)
        self._vocabulary = min(vocabulary, decoder.head.out_features)
        self._stateful = any(isinstance(block.mixer, DeltaNet) for block in decoder.blocks)
        self._keeps_drafts = not self._stateful and not self.shift
        """Whether the cache is a function of the tokens alone, and can take any back."""
        self._shared = Acceptance(PRIOR)
        self._followers: dict[Sequence, Follower] = {}
        self._seconds: dict[int, Recent] = collections.defaultdict(Recent)
        """Of one drafting pass, by the size of its batch."""
        self._idle_steps = 0

    def attach(self, capacity: Capacity) -> None:
        slots = 2 * min(capacity.slots, STATEFUL_SEQUENCES) if self._stateful else capacity.slots
        capacity = capacity._replace(slots=slots, length=min(capacity.length, self._length or capacity.length))
        self.runner, self._pool = self.open_runner(capacity), PagePool(capacity.pages)
        self.notes = tuple(f"In the draft: {note}" for note in self.runner.notes)
        self._slots = list(range(1, slots + 1, 1 + self._stateful))

    def open_runner(self, capacity: Capacity) -> PagedRunner:
        return open_runner(self.decoder, capacity)

    def run(self, followers: list[Follower], pieces: list[Piece], *, drafted: bool) -> Tensor:
        """`drafted` says that the inputs are the followers' last guesses."""
        return self.runner.run(pieces)

    def is_promising(self, sequences: list[Sequence], prices: Prices) -> bool:
        followers = self._follow(sequences, prices)
        if not followers:
            return False
        if self._pays([], [[*each.next_chances()] for each in followers], prices):
            return True
        self._idle_steps += 1
        return self._idle_steps > PROBE_STEPS and self._pays([], [[1.0] * each.room for each in followers], prices)

    def guess(self, sequences: list[Sequence], prices: Prices) -> list[Guess]:
        self._idle_steps = 0
        followers = [each for each in self._follow(sequences, prices) if self._reserve(each)]
        drafting, chances = followers, list[float]()
        pieces = self._catch_up(followers)
        while drafting:
            started = time.perf_counter()
            logits = self.run(drafting, pieces, drafted=bool(chances))
            self._take_likeliest(logits, drafting, pieces)
            self._seconds[bucket(len(drafting), 2)].add(time.perf_counter() - started)
            if not chances:
                self._keep_inputs(followers)
            chances += [each.guess.chances[-1] for each in drafting]
            drafting = [each for each in drafting if len(each.guess.tokens) < each.room]
            if not self._pays(chances, [[*each.next_chances()] for each in drafting], prices):
                break
            pieces = [self._next_piece(each) for each in drafting]
        guesses = {each.sequence: each.guess for each in followers}
        return [guesses.get(sequence) or Guess(0, [], [], []) for sequence in sequences]

    def release(self, sequence: Sequence) -> None:
        if follower := self._followers.pop(sequence, None):
            self._pool.release(follower.pages)
            self._slots.append(follower.slot)

    def _follow(self, sequences: list[Sequence], prices: Prices) -> list[Follower]:
        """Those that have room for drafts. Each learns how its last guess fared."""
        followers = []
        for sequence in sequences:
            if sequence not in self._followers and self._slots:
                self._followers[sequence] = Follower(sequence, Acceptance(self._shared), self._slots.pop())
            if (follower := self._followers.get(sequence)) is None:
                continue
            if follower.guess.tokens:
                outcomes = follower.acceptance.score(follower.guess, sequence.tokens)
                for right in outcomes:
                    follower.acceptance.record(ANY, right)
                if self._keeps_drafts:  # the last draft was never an input
                    follower.cached += min(sum(outcomes), len(follower.guess.tokens) - 1)
            follower.guess = Guess(len(sequence.tokens), [], [], [])
            follower.cached = min(follower.cached, max(0, sequence.known - self.shift - 1))
            follower.room = min(room_for_drafts(sequence, prices), self.runner.capacity.length - sequence.known)
            if follower.room > 0 and sequence.known > self.shift:
                followers.append(follower)
        return followers

    def _pays(self, chances: list[float], further: list[list[float]], prices: Prices) -> bool:
        """Whether some count of further passes would gain more than they take."""
        of_pass = prices.of_second * (self._seconds[bucket(len(further), 2)].value or 0.0) if further else 0.0
        so_far, deepest = prices.best(chances)[1], max(map(len, further), default=0)
        for passes in sorted({min(passes, deepest) for passes in (1, 2, 4, 8)} - {0}):
            _, gain = prices.best(chances + [chance for own in further for chance in own[:passes]])
            if gain - passes * of_pass > so_far:
                return True
        return False

    def _reserve(self, follower: Follower) -> bool:
        tokens = follower.sequence.tokens
        if self._keeps_drafts and not follower.pages:
            self._pool.share(follower.pages, self._pool.find(tokens[:-1], 0))
            follower.published, follower.cached = len(follower.pages), len(follower.pages) * PAGE
        return self._pool.grow(follower.pages, len(tokens) + follower.room)

    def _catch_up(self, followers: list[Follower]) -> list[Piece]:
        """Prefills what the first drafting pass has no room for, and returns that pass's pieces."""
        most = 1 if self._stateful else min(MAX_DEPTH + 1, self.runner.max_logits // max(len(followers), 1))
        behind = collections.deque(each for each in followers if self._missing(each) > most)
        while behind:
            owners: list[Follower] = []
            pieces: list[Piece] = []
            room = self.runner.max_tokens
            while behind and room and len(pieces) < self.runner.max_prompts:
                count = min(room, self._missing(behind[0]) - 1)
                pieces.append(self._piece(behind[0], count, logits=0))
                owners.append(behind.popleft() if count == self._missing(behind[0]) - 1 else behind[0])
                room -= count
            self.run(owners, pieces, drafted=False)
            for follower, piece in zip(owners, pieces, strict=True):
                follower.cached += len(piece.tokens)
        return [self._piece(each, self._missing(each), logits=self._missing(each)) for each in followers]

    def _missing(self, follower: Follower) -> int:
        return len(follower.sequence.tokens) - self.shift - follower.cached

    def _piece(self, follower: Follower, count: int, *, logits: int) -> Piece:
        start = follower.cached + self.shift
        # Two models of one family may pad their vocabularies differently.
        tokens = [token if token < self._vocabulary else 0 for token in follower.sequence.tokens[start : start + count]]
        return Piece(tokens, follower.cached, follower.pages, (follower.slot,), logits)

    def _keep_inputs(self, followers: list[Follower]) -> None:
        """After the pass that took the last of the sequences' own tokens."""
        for follower in followers:
            follower.cached += self._missing(follower)
            if self._stateful:
                self.runner.copy_states(follower.slot, follower.slot + 1)
            while self._keeps_drafts and follower.published < follower.cached // PAGE:
                self._pool.publish(follower.pages, follower.published, follower.sequence.tokens, 0)
                follower.published += 1

    def _next_piece(self, follower: Follower) -> Piece:
        drafts = follower.guess.tokens
        return Piece(drafts[-1:], follower.cached + len(drafts) - 1, follower.pages, (follower.slot + self._stateful,))

    def _take_likeliest(self, logits: Tensor, followers: list[Follower], pieces: list[Piece]) -> None:
        """It waits for the device."""
        found = logits[:, : self._vocabulary].softmax(1).max(1)
        confidences, tokens, row = found.values.tolist(), found.indices.tolist(), -1
        for follower, piece in zip(followers, pieces, strict=True):
            row, guess = row + piece.logits, follower.guess
            guess.tokens.append(tokens[row])
            guess.kinds.append(kind := bisect.bisect_left(CONFIDENCES, confidences[row]))
            guess.chances.append((guess.chances[-1] if guess.chances else 1.0) * follower.acceptance.rates[kind])
