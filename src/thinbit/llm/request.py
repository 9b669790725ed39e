"""What goes into a scheduler, what comes out, and what it keeps in between."""

from array import array
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from thinbit.llm.batch_sampler import SamplingState
from thinbit.llm.logprobs import Logprobs
from thinbit.llm.pages import Capacity, Piece, new_table
from thinbit.llm.sampling import Sampling

Finish = Literal["stop", "length", "error"]


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt to continue. `Generator.request` makes one from a user's values, which it checks."""

    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset[int] = frozenset()
    row: int = 0
    """Requests with one seed draw different random numbers if they differ in this."""

    @property
    def length(self) -> int:
        """The most tokens that it can reach."""
        return len(self.prompt) + self.max_new_tokens


class Output(NamedTuple):
    """What one step adds to a request."""

    request: Request
    tokens: list[int]
    """A stop token is the last."""
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs] | None = None
    """In a request's first output, for each token of the prompt but its first."""
    finish: Finish | None = None
    error: Exception | None = None
    cached_tokens: int = 0
    """How many of the prompt's tokens were found in the cache."""


class Sequence:
    """A request on its way."""

    def __init__(self, request: Request) -> None:
        self.request, self.tokens, self.length = request, list(request.prompt), request.length
        self.state = SamplingState(request.sampling, request.prompt, request.max_new_tokens, row=request.row)
        self.pages: array[int] = new_table()
        self.slot = 0
        """Of its DeltaNet states."""
        self.cached = 0
        """How many tokens the cache holds, once the passes that are queued have run."""
        self.awaited = 0
        """How many queued steps sample a token that `tokens` does not have yet. The last does so in `row`."""
        self.row = 0
        self.unverified: list[int] = []
        """Its drafts in the step that is queued. `cached` and `known` count none of them."""
        self.unverified_slots: list[int] = []
        """Those of that step's piece."""
        self.reused = 0
        self.checkpoints: set[int] = set()
        """Positions at which its DeltaNet states are kept for later sequences."""
        self.shared_pages = 0
        """How many of its first pages other sequences can find."""
        self.rope_offset = 0
        self.prompt_logprobs: list[Logprobs] | None = None if request.sampling.prompt_logprobs is None else []
        """Those so far, until they are given out."""
        self.ended = False

    @property
    def known(self) -> int:
        """Its length, with a token that is on its way."""
        return len(self.tokens) + self.awaited

    @property
    def is_decoding(self) -> bool:
        """Whether the cache lacks only its last token, and another is to follow."""
        return self.cached + 1 == len(self.tokens) + self.awaited < self.length


class Drafter(Protocol):
    """Guesses a sequence's next tokens, which one pass then verifies."""

    @property
    def needs_hidden(self) -> bool: ...

    @property
    def guesses_ahead(self) -> bool:
        """Whether it can `propose` while the sequences' last tokens are on their way."""

    @property
    def page_bytes(self) -> int:
        """What its own cache takes for each page."""

    @property
    def graphed_counts(self) -> tuple[int, ...]:
        """Any counts of drafts that it keeps to. A lone sequence's steps with those are captured ahead."""

    def attach(self, capacity: Capacity, /) -> None: ...

    def wants_to_draft(self, decoding: list[Sequence], /) -> bool:
        """Their last tokens may still be on their way. If it says no, the host stays ahead of the device."""

    def propose(self, decoding: list[Sequence], /) -> list[list[int]]:
        """Each sequence's tokens from its `known` length on.

        The last n, where n is its count of `unverified` drafts, only take the place of those that are skipped.
        """

    def saw(self, sequences: list[Sequence], pieces: list[Piece], hidden: Tensor, /) -> None:
        """If it `needs_hidden`: the head's input for every token of the pass that was just queued."""

    def observe(
        self, sequences: list[Sequence], drafts: list[list[int]], accepted: list[int], seconds: float, /
    ) -> None:
        """After each step without a prompt."""

    def release(self, sequence: Sequence, /) -> None: ...
