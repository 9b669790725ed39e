"""Codes narrower than a byte, packed along the last dimension as a little-endian bit stream."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinbit.arithmetic import cdiv


def pad_to(tensor: Tensor, multiple: int) -> Tensor:
    """Appends zeros to the last dimension. Returns the tensor itself if none are needed."""
    missing = -tensor.shape[-1] % multiple
    return pad(tensor, (0, missing)) if missing else tensor


def packed_width(count: int, bits: int) -> int:
    codes, size = _unit(bits)
    return cdiv(count, codes) * size


def pack(codes: Tensor, bits: int) -> Tensor:
    """The first code takes the lowest bits. Rows are padded with zeros to a whole unit: 3 bytes for 6 bits."""
    if bits == 8:
        return codes
    count, size = _unit(bits)
    units = pad_to(codes, count).unflatten(-1, (-1, count))
    packed = units.new_zeros((*units.shape[:-1], size))
    for code, byte, shift in _overlaps(bits):
        packed[..., byte] |= _shift_left(units[..., code], shift)
    return torch.flatten(packed, -2)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, one per uint8."""
    if bits == 8:
        return packed
    per_unit, size = _unit(bits)
    units = packed.unflatten(-1, (-1, size))
    pieces: dict[int, Tensor] = {}
    for code, byte, shift in _overlaps(bits):
        piece = _shift_left(units[..., byte], -shift)
        pieces[code] = pieces[code] | piece if code in pieces else piece
    codes = torch.stack([pieces[code] for code in range(per_unit)], -1).flatten(-2)
    return codes[..., :count] & ((1 << bits) - 1)


def _unit(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and how many bytes that is."""
    total = math.lcm(bits, 8)
    return total // bits, total // 8


def _overlaps(bits: int) -> Iterator[tuple[int, int, int]]:
    """Each (code, byte) of a unit that share bits, with the code's first bit relative to the byte's."""
    for code in range(_unit(bits)[0]):
        for byte in range(code * bits // 8, (code * bits + bits - 1) // 8 + 1):
            yield code, byte, code * bits - byte * 8


def _shift_left(values: Tensor, shift: int) -> Tensor:
    return values << shift if shift >= 0 else values >> -shift
