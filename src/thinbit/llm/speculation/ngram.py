"""Drafts from the context: what came after the longest earlier occurrence of a sequence's last tokens."""

import bisect

from thinbit.kernels.elementwise.upload import Unverified
from thinbit.llm.request import Sequence
from thinbit.llm.speculation.acceptance import Acceptance, Guess
from thinbit.llm.speculation.costs import MAX_DEPTH, Prices
from thinbit.llm.speculation.source import Source, room_for_drafts

MATCH_LENGTHS = (1, 2, 3, 4, 6, 9, 16)
"""The shortest of each kind of match. The search ends at the last."""
PRIOR = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9)
LEAST_CHANCE = 0.02
GRAPHED_COUNTS = (1, 3, 5, 7, 11, MAX_DEPTH)
"""The drafts of a step on a GPU, where each count needs a graph that takes as long to capture as dozens of steps."""
LONGEST_GUESS = 2 * MAX_DEPTH + 1
"""It covers the tokens of a step that is still queued, and the drafts of the next."""
KINDS = [bisect.bisect_right(MATCH_LENGTHS, length) - 1 for length in range(MATCH_LENGTHS[-1] + LONGEST_GUESS)]


def longest_match(text: str, hint: int = 0) -> tuple[int, int]:
    """The length and the end of the longest earlier occurrence of a suffix. Of equals, `hint` or else the latest."""
    length, end = _common_suffix(text, hint), hint
    while length < MATCH_LENGTHS[-1] and (start := text.rfind(text[-length - 1 :], 0, -1)) >= 0:
        end = start + length + 1
        length = _common_suffix(text, end)
    return length, end


def _common_suffix(text: str, end: int) -> int:
    length, most = 0, min(end, MATCH_LENGTHS[-1])
    while length < most and text[end - 1 - length] == text[-1 - length]:
        length += 1
    return length


class Context:
    """One sequence, with a character for each token: `str.rfind` is as fast as an index, and needs no memory."""

    def __init__(self, shared: Acceptance) -> None:
        self._text, self._acceptance = "", Acceptance(shared)
        self._guess = Guess(0, [], [], [])
        self._distance = 0
        """How far back the last match was."""

    def guess(self, tokens: list[int]) -> Guess:
        if len(tokens) == len(self._text):
            return self._guess
        self._acceptance.score(self._guess, tokens)
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        length, end = longest_match(self._text, len(tokens) - self._distance if self._distance else 0)
        self._distance = len(tokens) - end if length else 0
        following = tokens[end : end + LONGEST_GUESS] if length else []
        self._guess = guess = Guess(
            len(tokens), (following * LONGEST_GUESS)[:LONGEST_GUESS], [], []
        )  # a near match repeats
        chance = 1.0
        for index in range(LONGEST_GUESS if length else 0):
            guess.kinds.append(kind := KINDS[length + index])
            guess.chances.append(chance := chance * self._acceptance.rates[kind])
            if chance < LEAST_CHANCE:
                break
        return guess


class NgramSource(Source):
    guesses_ahead = True

    def __init__(self, *, graphed: bool = False) -> None:
        self.graphed_counts = GRAPHED_COUNTS if graphed else ()
        self._shared = Acceptance(PRIOR)
        self._contexts: dict[Sequence, Context] = {}

    def is_promising(self, sequences: list[Sequence], prices: Prices) -> bool:
        if self.guesses_ahead and sequences[0].awaited and not any(each.state.needs_drafts for each in sequences):
            return True  # nothing waits for the guess, so asking costs as much as answering here
        chances = [chance for guess in self.guess(sequences, prices) for chance in guess.chances]
        return sum(chances) > prices.margin and prices.best(chances)[0] > 0

    def guess(self, sequences: list[Sequence], prices: Prices) -> list[Guess]:
        guesses = []
        for sequence in sequences:
            if sequence not in self._contexts:
                self._contexts[sequence] = Context(self._shared)
            start, tokens, kinds, chances = self._contexts[sequence].guess(sequence.tokens)
            # If the guess is right, the queued step gives one token, and its drafts as far as they agree with it.
            skipped = sequence.awaited + (Unverified(0, sequence.unverified).accepted(tokens) if tokens else 0)
            own = slice(skipped, skipped + room_for_drafts(sequence, prices))
            guesses.append(Guess(start + sequence.awaited, tokens[sequence.awaited :], kinds[own], chances[own]))
        return guesses

    def release(self, sequence: Sequence) -> None:
        self._contexts.pop(sequence, None)
