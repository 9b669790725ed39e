"""The input of a pass over a paged cache, as one array of integers whose layout depends only on the pass's `Shape`."""

import functools
import itertools
from array import array
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.attention.paging import PAGE, PART_FIELDS, PROMPT_TILE
from thinbit.kernels.elementwise.upload import Dependent
from thinbit.llm.pages import Piece

Part = tuple[int, ...]
"""Its PART_FIELDS."""
Divide = Callable[[list[Part]], list[Part]]
"""From a part for each decoded piece to the parts that a backend's kernel wants."""
PADDING = Piece((0,), 0, array("i", [0]))
"""A sequence of one token, in the page and slot that no other uses. So every row of a pass holds finite values."""
ROW, COUNT, START, ROPE_START, SPLIT = map(PART_FIELDS.index, ("row", "count", "start", "rope_start", "split"))
TABLE_SLACK = 2
"""The CPU's kernels look this far past a table's end, to prefetch."""


class Shape(NamedTuple):
    """Passes of one shape share a graph. Their rows are the decoded pieces, then prompts, and then padding."""

    rows: int
    depth: int
    """1 if every decoded piece is one token. On a GPU, none has more than this."""
    decoded_parts: int
    prompts: int
    """The most pieces that are not decoded."""


class Sections(NamedTuple):
    ids: Tensor
    positions: Tensor
    """For RoPE."""
    pages: Tensor
    slots: Tensor
    bounds: Tensor
    """The first row of every piece, and then the count of rows."""
    decoded: Tensor
    tiles: Tensor
    """The parts of the prompts."""
    prompt_bounds: Tensor
    prompt_slots: Tensor
    """-1 outside the prompts, where `prompt_positions` is 0."""
    prompt_positions: Tensor
    tables: Tensor


@functools.cache
def _slices(shape: Shape) -> list[slice]:
    rows, fields, prompts = shape.rows, len(PART_FIELDS), shape.prompts
    sizes = [*[rows] * 4, rows + 1, shape.decoded_parts * fields]
    sizes += [(rows // PROMPT_TILE + prompts) * fields, prompts + 1, rows, rows] if prompts else [0] * 4
    starts = [0, *itertools.accumulate(cdiv(size, 4) * 4 for size in sizes)]  # each on 16 bytes
    return [*(slice(start, start + size) for start, size in zip(starts, sizes, strict=False)), slice(starts[-1], None)]


def sections(shape: Shape, packed: Tensor) -> Sections:
    found = Sections(*[packed[each] for each in _slices(shape)])
    return found._replace(**{name: getattr(found, name).reshape(-1, len(PART_FIELDS)) for name in ("decoded", "tiles")})


def packed_size(shape: Shape, pages: int) -> int:
    """`pages` is the length of all the page tables."""
    return (
        int(_slices(shape)[-1].start) + pages + shape.rows + TABLE_SLACK + 3
    )  # it may be copied in pieces of 16 bytes


def pack(pieces: Sequence[Piece], decoded: int, shape: Shape, divide: Divide) -> "array[int]":
    """The first `decoded` pieces go to the decoding kernels."""
    real, ids = len(pieces), [token for piece in pieces for token in piece.tokens]
    tokens, padding = len(ids), shape.rows - len(ids)
    parts: list[Part] = []
    positions, pages, slots, tables = array("i"), array("i"), array("i"), array("i")
    for own, start, table, own_slots, _, offset, _ in itertools.chain(pieces, [PADDING] * padding):
        count = len(own)
        parts.append((len(pages), count, start, len(tables), start + offset, 0, 1, 0))
        tables += table
        if count == 1:
            positions.append(start + offset)
            pages.append(table[start // PAGE])
            slots.append(own_slots[0])
        else:
            positions.extend(range(start + offset, start + offset + count))
            pages.extend([table[position // PAGE] for position in range(start, start + count)])
            slots.extend(own_slots if len(own_slots) > 1 else [own_slots[0]] * count)
    ids += [0] * padding
    bounds = [part[ROW] for part in parts] + [shape.rows] * (shape.rows + 1 - len(parts))
    values: list[Sequence[int]] = [ids, positions, pages, slots, bounds]
    values.append(_flat(divide(parts[:decoded] + parts[real:])))
    if shape.prompts:
        first, ends = parts[decoded][ROW], [tokens] * (shape.prompts + 1 - (real - decoded))
        tiles = sorted(cut(parts[decoded:real], PROMPT_TILE), key=itemgetter(START), reverse=True)
        values += [_flat(tiles), bounds[decoded:real] + ends]
        values += [[*[-1] * first, *slots[first:tokens], *[-1] * padding], [*[0] * first, *positions[first:tokens]]]

    places = _slices(shape)
    packed = array("i", bytes(4 * places[-1].start))
    for place, section in zip(places, values, strict=False):
        packed[place.start : place.start + len(section)] = array("i", section)
    return packed + tables + array("i", [0] * TABLE_SLACK)


def dependents(pieces: Sequence[Piece], shape: Shape, packed: "array[int]") -> list[Dependent]:
    """What in `packed` changes with the drafts that an earlier step accepts. `pieces` are the decoded ones."""
    if not any(piece.lookahead for piece in pieces):
        return []
    ids, positions, pages, slots, _, decoded, *_ = (each.start for each in _slices(shape))
    found: list[Dependent] = []
    row, fields = 0, len(PART_FIELDS)
    for piece, (first, last) in zip(pieces, _parts_of(pieces, shape, packed), strict=True):
        end = row + len(piece.tokens)
        if piece.lookahead:
            behind, guess, earlier_slots = piece.lookahead
            reach = range(piece.start, piece.start + len(piece.tokens) + len(behind.drafts))
            last_tokens = range(~behind.row, ~(behind.row + len(behind.drafts) + 1), -1)
            found.append(Dependent(behind, range(ids + row, ids + row + 1), last_tokens))
            found.append(Dependent(behind, range(positions + row, positions + end)))
            found.append(Dependent(behind, range(pages + row, pages + end), [piece.pages[at // PAGE] for at in reach]))
            for field in (decoded + START, decoded + ROPE_START):
                found.append(Dependent(behind, range(field + first * fields, field + last * fields + 1, fields)))
            if len(piece.tokens) > 1:
                found.append(Dependent(behind, range(ids + row + 1, ids + end), guess))
            if len(earlier_slots) > 1:
                found.append(Dependent(behind, range(slots + row, slots + row + 1), earlier_slots))
        row = end
    return found


def _parts_of(pieces: Sequence[Piece], shape: Shape, packed: "array[int]") -> list[tuple[int, int]]:
    """The first and the last part of each decoded piece. Those between are its own too."""
    owners = [index for index, piece in enumerate(pieces) for _ in piece.tokens]
    parts, fields = packed[_slices(shape)[Sections._fields.index("decoded")]], len(PART_FIELDS)
    firsts: dict[int, int] = {}
    lasts: dict[int, int] = {}
    for index, (row, count) in enumerate(zip(parts[ROW::fields], parts[COUNT::fields], strict=True)):
        if not count:
            break
        if row < len(owners):
            firsts.setdefault(owners[row], index)
            lasts[owners[row]] = index
    return [(firsts[owner], lasts[owner]) for owner in range(len(pieces))]


def cut(parts: Iterable[Part], most: int) -> list[Part]:
    """Into parts of at most that many tokens."""
    return [
        (row + before, min(count - before, most), start + before, table, rope_start + before, 0, 1, 0)
        for row, count, start, table, rope_start, *_ in parts
        for before in range(0, count, most)
    ]


def _flat(parts: Iterable[Part]) -> list[int]:
    return list(itertools.chain.from_iterable(parts))
