"""The input of a pass over a paged cache, as one array of integers whose layout depends only on the pass's `Shape`."""

import functools
import itertools
from array import array
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.attention.paging import PAGE, PART_FIELDS, PROMPT_TILE
from thinbit.llm.pages import Piece

Integers = NDArray[np.int32]
Array = TypeVar("Array", Integers, Tensor)
Divide = Callable[[Integers], Integers]
"""From a part for each decoded piece to the parts that a backend's kernel wants."""
PADDING = Piece((0,), 0, array("i", [0]))
"""A sequence of one token, in the page and slot that no other uses. So every row of a pass holds finite values."""
ROW, COUNT, START, TABLE, ROPE_START, SPLIT, SPLITS = range(7)
TABLE_SLACK = 2
"""The CPU's kernels look this far past a table's end, to prefetch."""


class Shape(NamedTuple):
    """Passes of one shape share a graph. Their rows are the decoded pieces, then prompts, and then padding."""

    rows: int
    depth: int
    """The most tokens in a decoded piece."""
    decoded_parts: int
    prompts: int
    """The most pieces that are not decoded."""


class Sections(NamedTuple, Generic[Array]):
    ids: Array
    sources: Array
    """Where each row's token lies in the whole array: in `ids`, or among the earlier step's, which come before it."""
    positions: Array
    """For RoPE."""
    pages: Array
    slots: Array
    bounds: Array
    """The first row of every piece, and then the count of rows."""
    decoded: Array
    tiles: Array
    """The parts of the prompts."""
    prompt_bounds: Array
    prompt_slots: Array
    """-1 outside the prompts, where `prompt_positions` is 0."""
    prompt_positions: Array
    tables: Array


@functools.cache
def _slices(shape: Shape) -> list[slice]:
    rows, fields, prompts = shape.rows, len(PART_FIELDS), shape.prompts
    sizes = [*[rows] * 5, rows + 1, shape.decoded_parts * fields]
    sizes += [(rows // PROMPT_TILE + prompts) * fields, prompts + 1, rows, rows] if prompts else [0] * 4
    starts = [0, *itertools.accumulate(cdiv(size, 4) * 4 for size in sizes)]  # each on 16 bytes
    return [*(slice(start, start + size) for start, size in zip(starts, sizes, strict=False)), slice(starts[-1], None)]


def sections(shape: Shape, packed: Array) -> Sections[Array]:
    found = Sections(*[packed[each] for each in _slices(shape)])
    return found._replace(**{name: getattr(found, name).reshape(-1, len(PART_FIELDS)) for name in ("decoded", "tiles")})


def packed_size(shape: Shape, pages: int) -> int:
    """`pages` is the length of all the page tables."""
    return int(_slices(shape)[-1].start) + pages + shape.rows + TABLE_SLACK


def pack(pieces: Sequence[Piece], decoded: int, shape: Shape, earlier: int, divide: Divide) -> Integers:
    """The first `decoded` pieces go to the decoding kernels. `earlier` integers come before the result."""
    real, ids = len(pieces), [token for piece in pieces for token in piece.tokens]
    padding = shape.rows - len(ids)
    tokens, starts, tables, slots, _, offsets = zip(*pieces, *[PADDING] * padding, strict=True)
    joined = np.frombuffer(b"".join(tables), np.int32)
    packed = np.zeros(packed_size(shape, len(joined) - padding), np.int32)
    to = sections(shape, packed)
    to.tables[: len(joined)] = joined

    parts = np.zeros((len(tokens), len(PART_FIELDS)), np.int32)
    parts[:, ROW] = [0, *itertools.accumulate(map(len, tokens[:-1]))]
    parts[:, COUNT], parts[:, START], parts[:, ROPE_START] = [*map(len, tokens)], starts, offsets
    parts[:, TABLE] = [0, *itertools.accumulate(map(len, tables[:-1]))]
    parts[:, ROPE_START] += parts[:, START]
    rows = parts if len(parts) == shape.rows else cut(parts, 1)

    to.ids[: len(ids)] = ids
    to.sources[:] = np.where(to.ids < 0, ~to.ids, rows[:, ROW] + earlier)
    to.positions[:] = rows[:, ROPE_START]
    to.pages[:] = joined[rows[:, TABLE] + rows[:, START] // PAGE]
    to.slots[:] = [
        slot for own, new in zip(slots, tokens, strict=True) for slot in (own if len(own) > 1 else [*own] * len(new))
    ]
    to.bounds[: len(parts)], to.bounds[len(parts) :] = parts[:, ROW], shape.rows
    divided = divide(parts if decoded == real else np.concatenate((parts[:decoded], parts[real:])))
    to.decoded[: len(divided)] = divided
    if shape.prompts:
        tiles, own = cut(parts[decoded:real], PROMPT_TILE), slice(parts[decoded, ROW], len(ids))
        to.tiles[: len(tiles)] = tiles[np.argsort(-tiles[:, START])]  # the longest go first
        to.prompt_bounds[: real - decoded], to.prompt_bounds[real - decoded :] = parts[decoded:real, ROW], len(ids)
        to.prompt_slots[:] = -1
        to.prompt_slots[own], to.prompt_positions[own] = to.slots[own], to.positions[own]
    return packed


def repeated(parts: Integers, counts: Integers) -> tuple[Integers, Integers]:
    """Each part that many times, and which of its copies each is."""
    copies = parts.repeat(counts, 0)
    return copies, (np.arange(len(copies)) - (counts.cumsum() - counts).repeat(counts)).astype(np.int32)


def cut(parts: Integers, most: int) -> Integers:
    """Into parts of at most that many tokens."""
    short, index = repeated(parts, (parts[:, COUNT] + most - 1) // most)
    before = index * most
    for field in (ROW, START, ROPE_START):
        short[:, field] += before
    short[:, COUNT] = np.minimum(short[:, COUNT] - before, most)
    return short
