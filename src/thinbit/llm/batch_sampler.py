"""Sampling for a batch in which each sequence has its own settings, and may have drafted tokens.

A token is drawn by one random number, which depends only on the seed and the position. A draft is accepted if it is
the token that is drawn there. So drafts change neither the distribution nor a seed's tokens, however they were made.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinbit.errors import ThinbitError, refusing
from thinbit.kernels.elementwise.upload import Dependent, Unverified
from thinbit.kernels.sampling.base import Change, Settings
from thinbit.kernels.sampling.rows import Drawn, Positions, TorchRows, empty_logits, rows_for, to_device
from thinbit.llm.logprobs import Logprobs, QueuedLogprobs, log_softmax
from thinbit.llm.sampling import NOT_FINITE, NOT_FINITE_MESSAGE, Sampling

NOTHING_LEFT = "no token has a finite logit. Check what logit_bias, logits_processor and json_schema rule out."
FIRST_ROOM = 1024
"""For new tokens, in a sequence's copy on the device. It grows as they come."""


class SamplingState:
    """What sampling keeps of one sequence. `row` is its prompt's index in the request, and picks its random numbers."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], new_tokens: int, row: int = 0) -> None:
        self.sampling, self.row = sampling, row
        self.takes_drafts = not sampling.processors
        """A processor may have a state, so it sees only the tokens that stay."""
        self.needs_drafts = bool(sampling.penalizes or sampling.grammar)
        """Whether the host must know a step's drafts and their positions when it queues the step."""
        self._prompt, self._new_tokens = prompt, new_tokens
        self._grammar = sampling.grammar and sampling.grammar.copy()
        self._uses_positions = not sampling.greedy or sampling.penalizes
        self._on_host = bool(sampling.processors or sampling.grammar)
        self._changes = bool(self._on_host or sampling.penalizes or sampling.logit_bias)
        self._tokens = list(prompt) if self._on_host else []
        self._unread: Sampled | None = None
        """The step whose tokens `_tokens` still lacks."""
        self._sequence: Tensor | None = None
        """The tokens on the device, for penalties."""
        self._bias: Tensor | None = None
        self._packed: Any = None
        self._packed_by: TorchRows | None = None

    def _bind(self, rows: TorchRows, logits: Tensor) -> None:
        sampling, device = self.sampling, logits.device
        if sampling.penalizes and self._sequence is None:
            room = [0] * (min(self._new_tokens, FIRST_ROOM) + 1)
            self._sequence = _ints([*self._prompt, *room], device)
        if sampling.logit_bias and self._bias is None:
            bias = torch.zeros(logits.shape[1], dtype=torch.float32, device="cpu")
            bias[list(sampling.logit_bias)] = bias.new_tensor(list(sampling.logit_bias.values()))
            self._bias = to_device(bias, device)
        settings = Settings.of(self.row, logits.shape[1], **sampling.settings())
        self._packed, self._packed_by = rows.pack(settings._replace(sequence=self._sequence)), rows

    def _changes_from(self, row: int, position: int, drafts: Sequence[int], logits: Tensor) -> list[Change]:
        """One for each row of a query."""
        if self._sequence is not None:
            if position + len(drafts) + 2 > len(self._sequence):
                self._sequence = torch.cat([self._sequence, self._sequence.new_zeros(position + len(drafts) + 2)])
                assert self._packed_by is not None
                self._bind(self._packed_by, logits)
            if drafts:
                self._sequence[position + 1 : position + 1 + len(drafts)] = _ints(drafts, logits.device)
        if self._unread is not None:
            self._unread.read()
        del self._tokens[position + 1 :]
        masks = self._grammar.allowed(self._tokens, len(self._prompt), drafts) if self._grammar else []
        sampling = self.sampling
        penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
        changes = []
        for index in range(1 + len(drafts)):
            allowed = to_device(masks[index], logits.device) if index < len(masks) else None
            lengths = (len(self._prompt), position + 1 + index)
            changes.append(Change(self._sequence, self._bias, allowed, row + index, *lengths, *penalties))
        return changes

    def _process(self, logits: Tensor) -> None:
        """In place, on [1, vocabulary] logits."""
        ids, scores = torch.tensor([self._tokens], device=logits.device), logits.to(torch.float32, copy=True)
        with refusing("logits_processor: fails", "It takes (input_ids, scores), and returns scores."):
            for processor in self.sampling.processors:
                scores = processor(ids, scores)
                if not isinstance(scores, Tensor) or scores.shape != logits.shape:
                    found = f"the shape {list(scores.shape)}" if isinstance(scores, Tensor) else repr(scores)[:40]
                    raise ThinbitError(f"logits_processor: returned {found}. Return scores of {list(logits.shape)}.")
            logits.copy_(scores)


class Query(NamedTuple):
    """A sequence's 1 + len(drafts) rows of logits. The first follows the token at `position`."""

    state: SamplingState
    position: int
    drafts: Sequence[int] = ()
    behind: Unverified | None = None
    """Each of those drafts that is accepted adds one to `position`. `Sampled.settle` then gives its own."""


class Choice(NamedTuple):
    tokens: list[int]
    """The accepted drafts, and one more token. Empty beside an error."""
    logprobs: list[Logprobs] | None = None
    error: Exception | None = None
    """It concerns this sequence alone."""


class Sampled:
    """One step's tokens, which the device may still be working on."""

    def __init__(
        self, queries: Sequence[Query], drawn: Drawn, logprobs: QueuedLogprobs | None, errors: dict[int, Exception]
    ) -> None:
        self._queries, self._drawn, self._logprobs, self._errors = queries, drawn, logprobs, errors
        self._choices: list[Choice] | None = None

    @property
    def tokens(self) -> Tensor:
        """For each row, on the device. A later step may overwrite them once this object is gone."""
        return self._drawn.tokens

    def settle(self, queries: Sequence[Query]) -> None:
        """The same queries, once the step before has been read."""
        self._queries = queries

    def read(self) -> list[Choice]:
        """Waits for the device, and gives a choice for each query."""
        if self._choices is None:
            self._choices, self._queries = self._verify(self._drawn.read()), ()
        return self._choices

    def _verify(self, drawn: list[int]) -> list[Choice]:
        choices, row = [], 0
        reports = iter(self._logprobs.read() if self._logprobs else ())
        for index, (state, position, drafts, _) in enumerate(self._queries):
            accepted = Unverified(row, drafts).accepted(drawn) if drafts else 0
            tokens, logprobs = drawn[row : row + accepted + 1], None
            row += 1 + len(drafts)
            if (top := state.sampling.logprobs) is not None:
                own = [*itertools.islice(reports, 1 + len(drafts))][: len(tokens)]
                logprobs = [each._replace(top=dict(itertools.islice(each.top.items(), top))) for each in own]
            if state._on_host:
                state._tokens[position + 1 :] = [max(token, 0) for token in tokens]
            error = self._errors.get(index)
            if error is None and tokens[-1] == NOT_FINITE:
                error = ThinbitError(NOT_FINITE_MESSAGE + (f" Or {NOTHING_LEFT}" if state._changes else ""))
            choices.append(Choice(tokens, logprobs) if error is None else Choice([], None, error))
        return choices


class BatchSampler:
    """It waits for the device only where a processor or a grammar needs a sequence's last token."""

    empty_logits = staticmethod(empty_logits)

    def __init__(self) -> None:
        self._kinds: dict[tuple[torch.device, torch.dtype], TorchRows] = {}

    def __call__(self, logits: Tensor, queries: Sequence[Query], earlier: Tensor | None = None) -> Sampled:
        """The queries' rows lie end to end at the start of `logits`, which are changed in place.

        `earlier` has the tokens of the step that verifies the drafts which they are `behind`.
        """
        if (rows := self._kinds.get(kind := (logits.device, logits.dtype))) is None:
            rows = self._kinds[kind] = rows_for(logits)
        settings: list[Any] = []
        positions: list[int] = []
        dependents: list[Dependent] = []
        changes: list[Change] = []
        reported: list[int] = []
        processed: list[tuple[int, int]] = []
        errors: dict[int, Exception] = {}
        for index, (state, position, drafts, behind) in enumerate(queries):
            row, count = len(positions), 1 + len(drafts)
            if state._packed_by is not rows:
                state._bind(rows, logits)
            if state._changes:
                try:
                    changes += state._changes_from(row, position, drafts, logits)
                except ThinbitError as error:
                    errors[index] = error
                if state.sampling.processors:
                    processed.append((index, row))
            if state.sampling.logprobs is not None:
                reported += range(row, row + count)
            if behind:
                dependents.append(Dependent(behind, range(row, row + count)))
            settings += [state._packed] * count
            positions += range(position, position + count)

        logits = rows.prepare(logits if logits.shape[0] == len(positions) else logits[: len(positions)])
        if reported:
            chosen = _ints(reported, logits.device)
            distributions = log_softmax(logits if len(reported) == len(logits) else logits[chosen])
        if changes:
            rows.change(logits, changes)
        for index, row in processed:
            try:
                queries[index].state._process(logits[row : row + 1])
            except Exception as error:
                errors[index] = error
        matter = any(query.state._uses_positions for query in queries)
        drawn = rows.draw(logits, settings, Positions(positions, earlier, dependents, matter))
        logprobs = None
        if reported:
            top = max(query.state.sampling.logprobs or 0 for query in queries)
            logprobs = QueuedLogprobs(distributions, drawn.tokens[chosen], top)
        sampled = Sampled(queries, drawn, logprobs, errors)
        for query in queries:
            if query.state._on_host:
                query.state._unread = sampled
        return sampled


def _ints(values: Sequence[int], device: torch.device) -> Tensor:
    return to_device(torch.tensor(values, dtype=torch.int32, device="cpu"), device)
