"""Continuous batching: each step decodes every running sequence, and fills the rest of its pass with prompts."""

import collections
import contextlib
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from thinbit.errors import ThinbitError, first_line, is_out_of_memory
from thinbit.kernels.attention.paging import MAX_DECODED
from thinbit.kernels.elementwise.upload import Unverified
from thinbit.llm.batch_sampler import BatchSampler, Choice, Query, Sampled
from thinbit.llm.logprobs import token_logprobs
from thinbit.llm.paged_runner import PassRunner
from thinbit.llm.pages import PAGE, Lookahead, Piece
from thinbit.llm.request import Drafter, Finish, Output, Request, Sequence
from thinbit.llm.residents import Residents

RECOVERY_STEPS = 256
"""Running out of memory halves the tokens of a pass. They double again after this many steps."""
FEW_SEQUENCES = 16
Context = Callable[[], contextlib.AbstractContextManager[object]]


@dataclass
class Step:
    sequences: list[Sequence] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    decoded: int = 0
    """How many of the first pieces are a sequence's last token, with any drafts."""
    tokens: int = 0
    sampled: Sampled | None = None

    def add(
        self, sequence: Sequence, tokens: list[int], slots: list[int], logits: int, lookahead: Lookahead | None = None
    ) -> None:
        piece = Piece(tokens, sequence.cached, sequence.pages, slots, logits, sequence.rope_offset, lookahead)
        self.sequences.append(sequence)
        self.pieces.append(piece)
        self.tokens += len(tokens)

    def queries(self) -> list[Query]:
        return [
            Query(sequence.state, start + len(tokens) - logits, tokens[1:logits], ahead.behind if ahead else None)
            for sequence, (tokens, start, _, _, logits, _, ahead) in zip(self.sequences, self.pieces, strict=True)
            if logits
        ]

    def settle(self) -> None:
        """Once the step before it has been read, the host knows its pieces as the device does."""
        changed = False
        for index, (sequence, piece) in enumerate(zip(self.sequences[: self.decoded], self.pieces, strict=False)):
            if piece.lookahead:
                accepted = 0 if sequence.ended else len(sequence.tokens) - 1 - piece.start
                self.pieces[index] = piece = piece.settled(accepted)
                changed = True
            if piece.logits > 1:
                sequence.unverified, sequence.unverified_slots = list(piece.tokens[1:]), list(piece.slots)
        if changed and self.sampled:
            self.sampled.settle(self.queries())


class Scheduler:
    """Requests join and leave between steps. `Generator.scheduler` makes one, and one thread drives it.

    On a GPU, a step is queued before the one before it is read, and takes that one's tokens on the device. If that one
    has drafts, the device also finds how many were accepted, and so where this one starts.

    Attributes:
        max_length: The most tokens of one request, new ones included.
        cache_tokens: How many the cache holds.
        notes: Why a part of it is not the fastest.
        context: Sets torch's modes and device. Each step does, at less cost inside `with scheduler.context():`.
    """

    def __init__(self, runner: PassRunner, max_running: int, context: Context, drafter: Drafter | None = None) -> None:
        self.runner, self.context, self._drafter = runner, context, drafter
        self.max_length, self.cache_tokens = runner.capacity.length, runner.capacity.pages * PAGE
        self.notes = runner.notes
        self.residents = Residents(runner, max_running, drafter)
        self._sampler = BatchSampler()
        self._sequences: dict[Request, Sequence] = {}
        self._queued: Step | None = None
        self._outputs: list[Output] = []
        self._suspects: collections.deque[Sequence] = collections.deque()
        """They were in a pass that failed, so each has its next alone."""
        self._budget, self._good_steps = runner.max_tokens, 0
        self._read_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    @property
    def waiting(self) -> int:
        return len(self.residents.waiting)

    @property
    def running(self) -> int:
        return len(self.residents.running)

    @property
    def free_tokens(self) -> int:
        return self.residents.pages.free * PAGE

    def add(self, request: Request) -> None:
        if not isinstance(request, Request):
            raise ThinbitError(f"request: got a {type(request).__name__}. Make one with generator.request(ids, ...).")
        if request.length > self.max_length:
            raise ThinbitError(
                f"the prompt's {len(request.prompt)} tokens and {request.max_new_tokens} new ones exceed the "
                f"{self.max_length} that the context and the KV cache have room for. Shorten the prompt, or ask for "
                "fewer new tokens."
            )
        if request in self._sequences:
            raise ThinbitError("request: was added before, and has not ended. Make another one.")
        if not self._sequences:
            self._read_at = time.perf_counter()
        self._sequences[request] = sequence = Sequence(request)
        self.residents.waiting[sequence] = None

    def cancel(self, request: Request) -> None:
        """Frees its pages, and it gets no further output. It may have ended already."""
        if sequence := self._sequences.pop(request, None):
            sequence.ended = True
            self.residents.remove(sequence)

    def warm_up(self) -> None:
        """Compiles the kernels and captures the graphs that the first requests would wait for."""
        with self.context():
            self.runner.warm_up()
        if not self.busy and self.max_length >= 4:
            self.add(Request([0, 0], 2))
            while self.busy:
                self.step()

    def close(self) -> None:
        """Cancels every request."""
        for request in list(self._sequences):
            self.cancel(request)
        with self.context():
            self._read()

    def step(self) -> list[Output]:
        """Runs one pass. The result may be empty, as after a chunk of a prompt. An error ends only its request."""
        # A large step makes thousands of objects, without cycles. Collecting among them would soon start a full
        # collection, which takes as long as many steps.
        collecting = len(self._sequences) > FEW_SEQUENCES and gc.isenabled()
        try:
            if collecting:
                gc.disable()
            with self.context():
                self._step()
        finally:
            if collecting:
                gc.enable()
        outputs, self._outputs = self._outputs, []
        return outputs

    def _step(self) -> None:
        drafts, waited = self._propose()
        step = self._plan(drafts)
        launched = bool(step.pieces) and self._try_launch(step)
        self._read()
        if launched:
            self._queued = step
            if self._drafter:
                step.settle()
        if (drafts and waited) or not self.runner.runs_ahead:
            self._read()

    def _propose(self) -> tuple[dict[Sequence, list[int]], bool]:
        """Also whether the drafts had to wait for the step that was queued. Then the next will wait for theirs."""

        def decoding() -> list[Sequence]:
            return [each for each in self.residents.running if each.is_decoding and each.state.takes_drafts]

        if not self._drafter or self._suspects or not (asked := decoding()) or not self._drafter.wants_to_draft(asked):
            return {}, False
        if waits := not self._drafter.guesses_ahead or any(each.state.needs_drafts for each in asked):
            self._read()
            asked = decoding()
        try:
            return dict(zip(asked, self._drafter.propose(asked), strict=True)) if asked else {}, waits
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            for sequence in asked:
                self._drafter.release(sequence)
            return {}, waits

    def _plan(self, drafts: dict[Sequence, list[int]]) -> Step:
        residents, step = self.residents, Step()
        while self._suspects and self._suspects[0] not in residents.running:
            self._suspects.popleft()
        alone = [self._suspects.popleft()] if self._suspects else []
        preemptions = residents.preemptions
        prompts: list[Sequence] = []
        decoding: list[Sequence] = []
        for sequence in alone or list(residents.running):
            if residents.preemptions > preemptions and sequence not in residents.running:
                continue
            if sequence.awaited and sequence.known >= sequence.length:
                continue
            if self.runner.rope_switch and sequence.rope_offset != residents.rope_offset(sequence):
                residents.preempt(sequence)
            elif not sequence.is_decoding:
                prompts.append(sequence)
            elif len(decoding) < self._budget:
                needed = sequence.cached + 1 + len(sequence.unverified)
                if needed <= len(sequence.pages) * PAGE or residents.make_room(sequence, needed):
                    decoding.append(sequence)

        spare_rows = min(self._budget, self.runner.max_logits) - len(decoding)
        for sequence in decoding:
            tokens, slots = [~sequence.row if sequence.awaited else sequence.tokens[-1]], [sequence.slot]
            guess, unverified, lookahead = drafts.get(sequence, []), sequence.unverified, None
            if len(guess) > len(unverified):
                tokens += guess[: self._reserve_drafts(sequence, min(len(guess) - len(unverified), spare_rows), slots)]
                spare_rows -= len(tokens) - 1
            if unverified:
                usable = guess[: len(unverified) + len(tokens) - 1]
                lookahead = Lookahead(Unverified(sequence.row, unverified), usable, sequence.unverified_slots)
            step.add(sequence, tokens, slots, len(tokens), lookahead)
        step.decoded = len(decoding)

        admits = not alone and residents.preemptions == preemptions
        for _ in range(min(self.runner.max_prompts, self.runner.max_logits - step.tokens)):
            if step.tokens >= self._budget:
                break
            if (prompt := prompts.pop(0) if prompts else residents.admit() if admits else None) is None:
                break
            start = prompt.cached
            end = min(
                len(prompt.tokens), start + self._budget - step.tokens, *(x for x in prompt.checkpoints if x > start)
            )
            samples = end == len(prompt.tokens) < prompt.length
            step.add(prompt, prompt.tokens[start:end], [prompt.slot], int(samples))
        return step

    def _reserve_drafts(self, sequence: Sequence, count: int, slots: list[int]) -> int:
        """How many there is room for, even if all its unverified ones are accepted. Drafts preempt nobody."""
        residents, switch = self.residents, self.runner.rope_switch
        known, end = sequence.known + len(sequence.unverified), sequence.length
        if switch and not sequence.rope_offset:
            end = min(end, switch)
        count = min(count, MAX_DECODED - 1, max(end - known - 1, 0))
        count = min(count, (len(sequence.pages) + residents.pages.free) * PAGE - known)
        if self.runner.has_states:
            count = min(count, residents.slots.free)
            slots += [residents.slots.take() for _ in range(count)]
        residents.pages.grow(sequence.pages, known + count)
        return count

    def _try_launch(self, step: Step) -> bool:
        try:
            self._launch(step)
        except Exception as error:
            failure = error.with_traceback(None)  # which holds on to the pass's memory
        else:
            self._advance(step)
            return True
        self._read()
        short_of_memory = is_out_of_memory(failure)
        for sequence, piece in zip(step.sequences, step.pieces, strict=True):
            self.residents.slots.release(piece.slots[1:])
            if self.runner.has_states:
                sequence.cached = 0
        if short_of_memory and step.tokens > 1:
            self._budget, self._good_steps = step.tokens // 2, 0
        elif len(step.sequences) > 1:
            self._suspects += step.sequences
        elif not step.sequences[0].ended:
            self._fail(step.sequences[0], failure)
        return False

    def _launch(self, step: Step) -> None:
        earlier = self._queued.sampled.tokens if self._queued and self._queued.sampled else None
        logits = self.runner.run(step.pieces, earlier)
        pairs = list(zip(step.sequences, step.pieces, strict=True))
        if any(sequence.prompt_logprobs is not None for sequence, _ in pairs[step.decoded :]):
            logits, row = logits.clone(), 0
            for sequence, piece in pairs:
                self._score_prompt(sequence, piece, row)
                row += len(piece.tokens)
        if self._drafter and self._drafter.needs_hidden:
            self._drafter.saw(step.sequences, step.pieces, self.runner.hidden)
        queries = step.queries()
        step.sampled = self._sampler(logits, queries, earlier) if queries else None

    def _score_prompt(self, sequence: Sequence, piece: Piece, row: int) -> None:
        """`row` is the piece's first in the pass."""
        found, prompt, top = (
            sequence.prompt_logprobs,
            sequence.request.prompt,
            sequence.request.sampling.prompt_logprobs,
        )
        end = min(piece.start + len(piece.tokens), len(prompt) - 1)
        while found is not None and len(found) < end:
            own = range(len(found), min(end, len(found) + self.runner.max_logits))
            logits = self.runner.logits_of([row + position - piece.start for position in own])
            found += token_logprobs(logits, prompt[own.start + 1 : own.stop + 1], top or 0)

    def _advance(self, step: Step) -> None:
        """Takes note of a step that is queued. Drafts count as cached only once they are accepted."""
        row = 0
        for index, (sequence, piece) in enumerate(zip(step.sequences, step.pieces, strict=True)):
            sequence.cached += 1 if index < step.decoded else len(piece.tokens)
            if piece.logits:
                sequence.awaited, sequence.row, row = sequence.awaited + 1, row, row + piece.logits
            if index >= step.decoded:
                self.residents.publish(sequence)
                if sequence.cached in sequence.checkpoints:
                    self.residents.keep_states(sequence)
                if sequence.cached == sequence.length:
                    self._emit(sequence, [], None, "length")
        self._good_steps += 1
        if self._good_steps % RECOVERY_STEPS == 0:
            self._budget = min(2 * self._budget, self.runner.max_tokens)

    def _read(self) -> None:
        """Waits for the step that is queued, if there is one, and gives its tokens to their sequences."""
        step, self._queued = self._queued, None
        if step is None:
            return
        choices = step.sampled.read() if step.sampled else []
        before, self._read_at = self._read_at, time.perf_counter()
        if self._drafter and step.decoded == len(step.pieces):
            drafts = [list(piece.tokens[1:]) for piece in step.pieces]
            accepted = [max(len(choice.tokens) - 1, 0) for choice in choices]
            self._drafter.observe(step.sequences, drafts, accepted, self._read_at - before)
        sampling = [pair for pair in zip(step.sequences, step.pieces, strict=True) if pair[1].logits]
        for (sequence, piece), choice in zip(sampling, choices, strict=True):
            sequence.awaited -= 1
            if piece.logits > 1:
                self._accept(sequence, piece, max(len(choice.tokens) - 1, 0))
            if not sequence.ended:
                self._extend(sequence, choice)

    def _accept(self, sequence: Sequence, piece: Piece, count: int) -> None:
        """One that ended or was preempted since has given back its pages and its first slot."""
        sequence.unverified, slots = [], list(piece.slots)
        if sequence in self.residents.running:
            sequence.cached += count
            sequence.slot = slots.pop(count if len(slots) > 1 else 0)
        else:
            del slots[0]
        self.residents.slots.release(slots)

    def _extend(self, sequence: Sequence, choice: Choice) -> None:
        if choice.error is not None:
            self._fail(sequence, choice.error)
            return
        tokens, stop = choice.tokens, sequence.request.stop_tokens
        finish: Finish | None = None
        if not stop.isdisjoint(tokens):
            tokens, finish = tokens[: [token in stop for token in tokens].index(True) + 1], "stop"
        sequence.tokens += tokens
        if len(sequence.tokens) >= (sequence.shared_pages + 1) * PAGE:
            self.residents.publish(sequence)
        if finish is None and len(sequence.tokens) >= sequence.length:
            finish = "length"
        self._emit(sequence, tokens, choice, finish)

    def _emit(self, sequence: Sequence, tokens: list[int], choice: Choice | None, finish: Finish | None) -> None:
        logprobs = choice.logprobs[: len(tokens)] if choice and choice.logprobs is not None else None
        of_prompt, sequence.prompt_logprobs = sequence.prompt_logprobs, None
        self._outputs.append(Output(sequence.request, tokens, logprobs, of_prompt, finish, None, sequence.reused))
        if finish:
            self.cancel(sequence.request)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if is_out_of_memory(error):
            error = ThinbitError(
                f"out of memory for a sequence of {len(sequence.tokens)} tokens, even alone ({first_line(error)}). "
                "Free some memory, or give the KV cache fewer tokens."
            )
        self._outputs.append(Output(sequence.request, [], finish="error", error=error))
        self.cancel(sequence.request)
