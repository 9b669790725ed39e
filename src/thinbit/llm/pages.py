"""The host's account of a paged KV cache: which pages are free, who shares them, and which prefix each holds."""

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from thinbit.arithmetic import cdiv
from thinbit.kernels.attention.paging import PAGE as PAGE
from thinbit.kernels.elementwise.upload import Unverified

Table = Sequence[int]
"""A sequence's pages, in order."""


def new_table() -> "array[int]":
    return array("i")


class Capacity(NamedTuple):
    """Pages and slots count from 1. Those numbered 0 take what a pass's padding writes."""

    pages: int
    slots: int
    """One for each running sequence's DeltaNet states, and one for each draft's."""
    length: int
    """Of the longest sequence."""


class Lookahead(NamedTuple):
    """For a piece that is queued behind drafts of its sequence. Each of those that is accepted moves it on by one."""

    behind: Unverified
    guess: Sequence[int]
    """The piece takes its own drafts from here, after skipping one for each."""
    slots: Sequence[int]
    """Those of the earlier piece. One of them has the states to go on from."""


class Piece(NamedTuple):
    """Consecutive tokens of one sequence, in a pass."""

    tokens: Sequence[int]
    """-1 - i stands for token i of an earlier step, which only the device has."""
    start: int
    pages: "array[int]"
    slots: Sequence[int] = (0,)
    """Its DeltaNet states are in the first. With one for each token, each gets the states after that token."""
    logits: int = 1
    """How many of its last tokens need logits."""
    rope_offset: int = 0
    """RoPE takes its angles from this many rows further on in the tables."""
    lookahead: Lookahead | None = None
    """With one, the other fields hold if no draft is accepted."""

    def settled(self, accepted: int) -> "Piece":
        """What the device makes of a piece with a lookahead."""
        assert self.lookahead is not None
        behind, guess, slots = self.lookahead
        tokens = [~(behind.row + accepted), *guess[accepted : accepted + len(self.tokens) - 1]]
        own_slots = [slots[accepted if len(slots) > 1 else 0], *self.slots[1:]]
        return Piece(tokens, self.start + accepted, self.pages, own_slots, self.logits, self.rope_offset)


class PagePool:
    """A full page can be found by its tokens and the page before it, until it is taken for something else."""

    def __init__(self, pages: int) -> None:
        self._empty = list(range(pages, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Pages that nobody uses and that can be found, with the least recently used first."""
        self._users = [0] * (pages + 1)
        self._found: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}
        self._prefixes = [0] * (pages + 1)
        """A number for all the tokens up to a page's end. Unlike the page's own, it is never used again."""
        self._numbers = itertools.count(1)

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def grow(self, table: "array[int]", tokens: int) -> bool:
        """Adds pages until they hold that many tokens, or none if there are too few."""
        missing = cdiv(tokens, PAGE) - len(table)
        if missing > self.free:
            return False
        for _ in range(missing):
            if self._empty:
                page = self._empty.pop()
            else:
                page, _ = self._idle.popitem(last=False)
                del self._found[self._keys.pop(page)]
            self._users[page] = 1
            table.append(page)
        return True

    def release(self, table: "array[int]") -> None:
        """Empties the table. A sequence's last pages are the first to be taken."""
        for page in reversed(table):
            self._users[page] -= 1
            if not self._users[page]:
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._empty.append(page)
        del table[:]

    def find(self, tokens: Sequence[int], root: int) -> list[int]:
        """The pages that hold the longest prefix of the tokens. Only sequences with one `root`, 0 or less, share."""
        pages, prefix = [], root
        for start in range(0, len(tokens) - PAGE + 1, PAGE):
            if (page := self._found.get(_key(prefix, tokens, start))) is None:
                break
            pages.append(page)
            prefix = self._prefixes[page]
        return pages

    def in_use(self, pages: Table) -> int:
        return sum(self._users[page] > 0 for page in pages)

    def share(self, table: "array[int]", pages: Table) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] += 1
        table.extend(pages)

    def publish(self, table: Table, index: int, tokens: Sequence[int], root: int) -> None:
        """Lets others find a page that is full. Call it for a table's pages in order."""
        page, key = table[index], _key(self._prefixes[table[index - 1]] if index else root, tokens, index * PAGE)
        if (twin := self._found.setdefault(key, page)) == page:
            self._keys[page], self._prefixes[page] = key, next(self._numbers)
        else:
            self._prefixes[page] = self._prefixes[twin]

    def prefix_of(self, page: int) -> int:
        """Of a page that was published or found. Pages with one number hold the same tokens, after the same ones."""
        return self._prefixes[page]

    def forget(self) -> None:
        """Nothing that is cached now will be found."""
        self._empty += self._idle
        for each in (self._idle, self._found, self._keys):
            each.clear()


def _key(prefix: int, tokens: Sequence[int], start: int) -> Hashable:
    return prefix, array("i", tokens[start : start + PAGE]).tobytes()


class SlotPool:
    """DeltaNet's states. A spare slot may keep those after a prefix, by its number in the `PagePool`."""

    def __init__(self, slots: int) -> None:
        self._empty = list(range(slots, 0, -1))
        self._kept: OrderedDict[int, int] = OrderedDict()

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._kept)

    def take(self) -> int:
        return self._empty.pop() if self._empty else self._kept.popitem(last=False)[1]

    def release(self, slots: Sequence[int]) -> None:
        self._empty += slots

    def keep(self, prefix: int, slot: int) -> None:
        self._kept[prefix] = slot

    def find(self, prefix: int) -> int | None:
        if prefix in self._kept:
            self._kept.move_to_end(prefix)
        return self._kept.get(prefix)

    def forget(self) -> None:
        self._empty += self._kept.values()
        self._kept.clear()
