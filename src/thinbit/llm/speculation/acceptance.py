"""How often guesses turn out right. A guess counts whether or not it was verified, since the next tokens show it."""

from collections.abc import Sequence
from typing import NamedTuple

PRIOR_WEIGHT = 4
"""In guesses."""
OWN_MEMORY, SHARED_MEMORY = 32, 256
"""About how many of a kind's latest guesses count, for one sequence and for all."""


class Guess(NamedTuple):
    start: int
    """The position of its first token."""
    tokens: list[int]
    kinds: list[int]
    """For each token, what was known in its favour, such as the length of a match."""
    chances: list[float]
    """That each token is right, and all before it."""


class Acceptance:
    """For each kind of guess, the chance that it is right once those before it were."""

    rates: list[float]

    def __init__(self, prior: "Acceptance | Sequence[float]") -> None:
        """A sequence's own starts from that of all sequences, and adds to it."""
        self._shared = prior if isinstance(prior, Acceptance) else None
        self._prior: Sequence[float] = prior.rates if isinstance(prior, Acceptance) else prior
        self._decay = 1 - 1 / (OWN_MEMORY if self._shared else SHARED_MEMORY)
        self.rates = list(self._prior)
        self._hits, self._tries = [0.0] * len(self.rates), [0.0] * len(self.rates)

    def record(self, kind: int, right: bool) -> None:
        if self._shared:
            self._shared.record(kind, right)
        self._hits[kind] = self._hits[kind] * self._decay + right
        self._tries[kind] = self._tries[kind] * self._decay + 1
        self.rates[kind] = (self._hits[kind] + PRIOR_WEIGHT * self._prior[kind]) / (self._tries[kind] + PRIOR_WEIGHT)

    def score(self, guess: Guess, tokens: Sequence[int]) -> list[bool]:
        """Records what the sequence's `tokens` show of a guess, up to its first mistake."""
        outcomes = []
        for guessed, kind, token in zip(guess.tokens, guess.kinds, tokens[guess.start :], strict=False):
            outcomes.append(guessed == token)
            self.record(kind, guessed == token)
            if guessed != token:
                break
        return outcomes
