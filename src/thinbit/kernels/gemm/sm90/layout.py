"""The tiled layout: a weight in the order in which the tensor core's threads need it.

A tile holds 64 rows by 128 columns, so one copy fetches it. Both dimensions are padded with zeros. A pair is rows
r and r + 8 of each 16. Four threads share a pair: of every 8 columns, thread t has 2t and 2t + 1 in both rows.

codes:  [rows / 64, columns / 128, bytes of a tile], where a tile is
        [16-byte vector, 128 threads, 16]  each thread's 64 codes, in the order of `_ORDER`
        [32 pairs, 2 rows, groups]         the groups' scales, as they are stored elsewhere, if there are groups
        [32 pairs, groups]                 their zero points, the first row's in the low nibble
scales: [rows] float32 bits: the row's scale, or with groups a power of two that none of them exceeds
zeros:  one spare byte
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinbit.arithmetic import cdiv
from thinbit.formats import scales as scale_formats
from thinbit.formats.elements import Element
from thinbit.formats.encoded import Encoded, row_chunks, scales_by_row
from thinbit.formats.packing import pack, unpack
from thinbit.formats.schemes import BLOCK, Spec
from thinbit.kernels.gemm.kernel import Shape

ROWS, COLUMNS = 64, 128
PAIRS = ROWS // 2
# From (pair, row, tile, step of 16 columns, half of the step, thread, neighbour) to the order in memory. A word's
# low and high 16 bits then hold neighbouring columns, and one shift reaches each register's two codes.
_ORDER = {8: (0, 2, 5, 3, 4, 6, 1), 6: (0, 2, 5, 3, 4, 6, 1), 4: (0, 2, 5, 3, 6, 4, 1)}


@dataclass(frozen=True)
class PackedTile:
    """The sizes in a tile of one format."""

    element: Element
    group: int
    """Columns under one of the tile's scales. 0 if it has none."""
    scale_bytes: int
    zero_point: bool

    @property
    def scales(self) -> int:
        """In one row."""
        return COLUMNS // self.group if self.group else 0

    @property
    def sections(self) -> tuple[int, int, int]:
        """The bytes of its codes, its scales and its zero points."""
        codes = ROWS * COLUMNS * self.element.bits // 8
        return codes, ROWS * self.scales * self.scale_bytes, PAIRS * self.scales * self.zero_point


def tile_of(spec: Spec) -> PackedTile:
    element, scale = spec.format.element, spec.format.scale
    assert element is not None and scale is not None
    # int4 has no kernel without groups, so a row's one scale is repeated.
    group = spec.group or (COLUMNS if element.unsigned else 0)
    return PackedTile(element, group, scale_formats.STORAGE[scale].itemsize if group else 0, spec.zero_point)


@dataclass(frozen=True)
class Tiled:
    name: str = "tiled"

    def pack(self, weight: Encoded) -> list[Tensor]:
        tile, (rows, columns) = tile_of(weight.spec), weight.shape
        tiles = weight.parts["codes"].new_empty((cdiv(rows, ROWS), cdiv(columns, COLUMNS), sum(tile.sections)))
        for chunk in row_chunks(len(tiles), ROWS * columns // 4, tiles.device):
            tiles[chunk] = _to_tiles(weight.take(slice(chunk.start * ROWS, chunk.stop * ROWS)), tile)
        others = {"zeros": tiles.new_zeros(1), "tensor_scale": weight.parts.get("tensor_scale", tiles)}
        return [tiles, _row_scales(weight, tile), *(part for name, part in others.items() if name in weight.parts)]

    def unpack(self, parts: Sequence[Tensor], spec: Spec, shape: Shape, rows: Tensor | None = None) -> Encoded:
        index = torch.arange(shape[0], device=parts[0].device) if rows is None else rows
        chunks = row_chunks(max(len(index), 1), shape[1] // 2 + 1, index.device)
        pieces = [_from_tiles(parts[0], index[chunk], spec, shape[1]) for chunk in chunks]
        result = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
        if "scales" not in result:
            result["scales"] = parts[1][index, None]
        if spec.format.scale == "e4m3":
            result["tensor_scale"] = parts[2]
        if rows is not None:
            spec = replace(spec, cover={"tensor": "row", "block": f"g{BLOCK}"}.get(spec.cover, spec.cover))
        elif step := {"tensor": shape[0], "block": BLOCK}.get(spec.cover):
            result |= {name: result[name][::step].clone() for name in ("scales", "zeros") if name in result}
        return Encoded(spec, (len(index), shape[1]), result)


TILED = Tiled()


def _row_scales(weight: Encoded, tile: PackedTile) -> Tensor:
    spec, rows = weight.spec, weight.shape[0]
    if not tile.group or spec.format.scale == "e4m3":
        return weight.parts.get("tensor_scale", weight.parts["scales"]).flatten().expand(rows).clone()
    stored = weight.parts["scales"]
    magnitudes = stored & torch.iinfo(stored.dtype).max  # another library's int8 scales may be negative
    largest = scales_by_row(magnitudes.amax(1, keepdim=True), spec, rows).flatten().int()
    if spec.format.scale == "e8m0":
        return largest.clamp(min=1) << 23
    bits = largest << (16 if spec.format.scale == "bfloat16" else 0)
    return ((bits + (1 << 23) - 1) >> 23).clamp(1, 253) << 23


def _to_tiles(weight: Encoded, tile: PackedTile) -> Tensor:
    """`weight` has scales for each of its rows."""
    (rows, columns), bits = weight.shape, tile.element.bits
    across = cdiv(columns, COLUMNS)

    def by_pair(matrix: Tensor, width: int) -> Tensor:
        """[pair, row, tile, width]"""
        padded = pad(matrix, (0, across * width - matrix.shape[1], 0, -rows % ROWS))
        return padded.reshape(-1, 2, 8, across, width).transpose(1, 2).flatten(0, 1)

    def by_tile(pairs: Tensor) -> Tensor:
        """From [pair, tile, ...] to [64 rows, tile, pair, ...]"""
        return pairs.reshape(-1, PAIRS, *pairs.shape[1:]).transpose(1, 2)

    def of_groups(matrix: Tensor) -> Tensor:
        return by_pair(matrix if weight.spec.group else matrix[:, :1].expand(-1, across), tile.scales)

    codes = by_pair(unpack(weight.parts["codes"], bits, columns), COLUMNS)
    threads = codes.reshape(-1, 2, across, 8, 2, 4, 2).permute(_ORDER[bits]).flatten(3)
    vectors = by_tile(_to_bytes(threads, tile.element)).unflatten(4, (-1, 16))
    sections = [vectors.permute(0, 1, 4, 2, 3, 5).flatten(2)]
    if tile.group:
        scales = by_tile(of_groups(weight.parts["scales"]).transpose(1, 2)).flatten(2)
        sections.append(scales.contiguous().view(torch.uint8))
    if tile.zero_point:
        zeros = of_groups(unpack(weight.parts["zeros"], 4, weight.parts["scales"].shape[1]))
        sections.append(by_tile(zeros[:, 0] | zeros[:, 1] << 4).flatten(2))
    return torch.cat(sections, 2)


def _from_tiles(tiles: Tensor, rows: Tensor, spec: Spec, columns: int) -> dict[str, Tensor]:
    """The canonical parts of some rows, each with scales of its own."""
    tile, across = tile_of(spec), tiles.shape[1]
    bits, down, pair, second = tile.element.bits, rows // ROWS, rows % ROWS // 16 * 8 + rows % 8, rows // 8 % 2
    codes, scales, zeros = tiles.split(list(tile.sections), 2)
    vectors = codes.unflatten(2, (-1, PAIRS, 4, 16))[down, :, :, pair]
    threads = _from_bytes(vectors.transpose(2, 3).flatten(3), tile.element)
    order = _ORDER[bits]
    both = threads.view(len(rows), across, 4, 8, 2, 2, 2).permute([order.index(axis) for axis in range(7)])
    own = both[torch.arange(len(rows), device=rows.device), second].flatten(1)
    result = {"codes": pack(own[:, :columns], bits)}
    groups = cdiv(columns, spec.group) if spec.group else 1
    if tile.group:
        assert spec.format.scale is not None
        stored = scales.unflatten(2, (PAIRS, 2, -1))[down, :, pair, second].flatten(1).contiguous()
        result["scales"] = stored.view(scale_formats.STORAGE[spec.format.scale])[:, :groups]
    if tile.zero_point:
        nibbles = zeros.unflatten(2, (PAIRS, -1))[down, :, pair].flatten(1)[:, :groups]
        result["zeros"] = pack(nibbles >> (4 * second[:, None]).to(torch.uint8) & 15, 4)
    return result


def _to_bytes(codes: Tensor, element: Element) -> Tensor:
    """fp4's sign becomes its lowest bit. Of 16 fp6 codes, 12 take the top of a byte and 4 share what is left."""
    if element.bits == 6:
        words = codes.unflatten(-1, (-1, 4, 4))
        spare = [words[..., 3, :] >> shift & 3 for shift in (4, 2, 0)]
        return torch.flatten(words[..., :3, :] << 2 | torch.stack(spare, -2), -3)
    if element.bits == 4 and element.exponent_bits:
        codes = (codes << 1 | codes >> 3) & 15
    return pack(codes, element.bits)


def _from_bytes(stored: Tensor, element: Element) -> Tensor:
    if element.bits == 6:
        words = stored.unflatten(-1, (-1, 3, 4))
        spare = words & 3
        fourth = spare[..., :1, :] << 4 | spare[..., 1:2, :] << 2 | spare[..., 2:, :]
        return torch.cat((words >> 2, fourth), -2).flatten(-3)
    codes = unpack(stored, element.bits, 64).contiguous()
    return (codes >> 1 | codes << 3) & 15 if element.bits == 4 and element.exponent_bits else codes
