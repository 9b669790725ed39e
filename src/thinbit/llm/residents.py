"""Which sequences have their place in the cache: admission, prefix reuse and preemption."""

from collections import OrderedDict

import numpy as np

from thinbit.arithmetic import cdiv, round_up
from thinbit.llm.paged_runner import PassRunner
from thinbit.llm.pages import PAGE, PagePool, SlotPool
from thinbit.llm.request import Drafter, Sequence

HORIZON = 128
"""Admission leaves room for this many more tokens of each sequence that may stop at any time."""
FURTHEST_SHARE = 64
"""For one without stop tokens it looks further, but only by this fraction of the cache: it may still be cancelled."""


class Residents:
    """First come, first served. When pages run out, the latest to come goes back to the head of the queue."""

    def __init__(self, runner: PassRunner, max_running: int, drafter: Drafter | None) -> None:
        self._runner, self._max_running, self._drafter = runner, max_running, drafter
        self._shares = runner.shares_pages and not (drafter and drafter.needs_hidden)
        self.pages, self.slots = PagePool(runner.capacity.pages), SlotPool(runner.capacity.slots)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self.preemptions = 0

    def admit(self) -> Sequence | None:
        """The first that waits, with pages for all its tokens so far, unless that would soon preempt another."""
        if not self.waiting or len(self.running) >= self._max_running or not self.slots.free:
            return None
        sequence = next(iter(self.waiting))
        if sequence.awaited:
            return None
        sequence.rope_offset = self.rope_offset(sequence)
        found = self._find(sequence)
        reused, source = self._with_states(found)
        needed = cdiv(len(sequence.tokens), PAGE) - self.pages.in_use(reused)
        if self.running and not self._has_room(sequence, self.pages.free - needed):
            return None
        del self.waiting[sequence]
        self.running[sequence] = None
        self.pages.share(sequence.pages, reused)
        self.pages.grow(sequence.pages, len(sequence.tokens))
        sequence.slot, sequence.shared_pages, sequence.cached = self.slots.take(), len(reused), len(reused) * PAGE
        if source not in (None, sequence.slot):
            self._runner.copy_states(source, sequence.slot)
        if len(sequence.tokens) == len(sequence.request.prompt):
            sequence.reused = sequence.cached
        if self._shares and self._runner.has_states:
            # Where it parts from an earlier prompt, and where the next turn of its conversation will part from it.
            sequence.checkpoints = {len(found) * PAGE, (len(sequence.tokens) - 1) // PAGE * PAGE}
        return sequence

    def rope_offset(self, sequence: Sequence) -> int:
        switch = self._runner.rope_switch
        return round_up(switch, PAGE) if switch is not None and sequence.known > switch else 0

    def make_room(self, sequence: Sequence, tokens: int) -> bool:
        """Preempts later sequences until this one has pages for that many tokens. False if it had to go itself."""
        while not self.pages.grow(sequence.pages, tokens):
            self.preempt(latest := next(reversed(self.running)))
            if latest is sequence:
                return False
        return True

    def preempt(self, sequence: Sequence) -> None:
        """It will be prefilled again, from where its pages can still be found."""
        self.remove(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        if sequence in self.running:
            del self.running[sequence]
            self.pages.release(sequence.pages)
            self.slots.release([sequence.slot])
            sequence.cached = sequence.shared_pages = 0
            if self._drafter:
                self._drafter.release(sequence)

    def publish(self, sequence: Sequence) -> None:
        """Lets later sequences find the pages that it has filled."""
        full = min(sequence.cached, len(sequence.tokens)) // PAGE
        while self._shares and sequence.shared_pages < full:
            self.pages.publish(sequence.pages, sequence.shared_pages, sequence.tokens, -sequence.rope_offset)
            sequence.shared_pages += 1

    def keep_states(self, sequence: Sequence) -> None:
        """At one of its checkpoints."""
        prefix = self.pages.prefix_of(sequence.pages[sequence.cached // PAGE - 1])
        if self.slots.free and self.slots.find(prefix) is None:
            self._runner.copy_states(sequence.slot, slot := self.slots.take())
            self.slots.keep(prefix, slot)

    def forget(self) -> None:
        self.pages.forget()
        self.slots.forget()

    def _find(self, sequence: Sequence) -> list[int]:
        """Its last token is always run, for its logits."""
        if not self._shares or sequence.prompt_logprobs is not None:
            return []
        return self.pages.find(sequence.tokens[:-1], -sequence.rope_offset)

    def _with_states(self, pages: list[int]) -> tuple[list[int], int | None]:
        """As many of the pages as can be used, and the slot that has the states after them."""
        if not self._runner.has_states:
            return pages, None
        for count in range(len(pages), 0, -1):
            if (slot := self.slots.find(self.pages.prefix_of(pages[count - 1]))) is not None:
                return pages[:count], slot
        return [], None

    def _has_room(self, newcomer: Sequence, free: int) -> bool:
        """Whether the free pages cover the peak of what all will need, as they grow and as some of them end."""
        if free < 0:
            return False
        sequences = [*self.running, newcomer]
        left = np.array([each.length - len(each.tokens) for each in sequences])
        further = max(HORIZON, self._runner.capacity.pages * PAGE // FURTHEST_SHARE)
        growth = np.minimum(left, [HORIZON if each.request.stop_tokens else further for each in sequences])
        if growth.sum() // PAGE + len(sequences) <= free:
            return True
        order = growth.argsort()
        own = np.array([len(each.tokens) - each.reused for each in sequences])
        change = np.where(growth == left, -own, growth)[order]  # once it has ended, or reached the horizon
        peaks = (growth[order] + PAGE // 2) * np.arange(len(order), 0, -1) + change.cumsum() - change
        return bool(peaks.max() <= free * PAGE)
