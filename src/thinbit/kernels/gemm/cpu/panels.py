"""The layout of the SIMD kernels: panels of 32 outputs, in which a vector's lanes belong to neighbouring outputs.

It is the same for every instruction set. Outputs and inputs are padded to multiples of 32 with zeros. A lane is 4
bytes, or 2 for floats of more than 4 bits, and has one code in each byte. A chunk is 8 such lanes of one output.

codes:  [panel, chunk, line, output, byte]. A width is split into planes of 8, 4, 2 and 1 bits, from the low bits up. A
        plane of b bits is b lines, and a byte of its line i holds the chunk's lanes 8i / b and up, the first lowest
scales: [panel, group, output], as they are stored elsewhere, but with one for every row
zeros:  [panel, group, byte]: a byte for each output, or for up to 4 bits, outputs i and i + 16 in the nibbles of byte i
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinbit.arithmetic import cdiv, round_up
from thinbit.formats.elements import E2M1, Element
from thinbit.formats.encoded import Encoded, row_chunks, scales_by_row
from thinbit.formats.packing import pack, pad_to, unpack
from thinbit.formats.schemes import BLOCK, Spec
from thinbit.kernels.gemm.kernel import Shape

PANEL, STEPS = 32, 8


def as_bytes(element: Element) -> bool:
    """Whether its values, or twice those, are 8-bit integers."""
    return element.is_integer or element == E2M1


def _depth(element: Element) -> int:
    return 4 if as_bytes(element) else 2


def _planes(bits: int) -> Iterator[tuple[int, int]]:
    """Each plane's bits, and those below it."""
    return ((width, bits - bits % (2 * width)) for width in (8, 4, 2, 1) if bits & width)


@dataclass(frozen=True)
class Panels:
    name: str = "panels"

    def pack(self, weight: Encoded) -> list[Tensor]:
        spec, (rows, columns), stored = weight.spec, weight.shape, weight.parts
        element, width = spec.element, round_up(columns, PANEL)
        codes = stored["codes"].new_empty((cdiv(rows, PANEL), width * PANEL * element.bits // 8))
        for chunk in () if codes.is_meta else row_chunks(len(codes), PANEL * columns // 4, codes.device):
            own = unpack(stored["codes"][chunk.start * PANEL : chunk.stop * PANEL], element.bits, columns)
            codes[chunk] = _to_lines(pad_to(own, PANEL), element)
        scales = pad_to(scales_by_row(stored["scales"], spec, rows), cdiv(PANEL, spec.group or PANEL))
        parts = [codes, _by_panel(scales).contiguous()]
        if spec.zero_point:
            zeros = _by_panel(scales_by_row(unpack(stored["zeros"], element.bits, parts[1].shape[1]), spec, rows))
            parts.append((zeros if element.bits > 4 else zeros[..., :16] | zeros[..., 16:] << 4).contiguous())
        return [*parts, stored["tensor_scale"]] if spec.format.has_tensor_scale else parts

    def unpack(self, parts: Sequence[Tensor], spec: Spec, shape: Shape, rows: Tensor | None = None) -> Encoded:
        element, columns = spec.element, shape[1]
        index = torch.arange(shape[0], device=parts[0].device) if rows is None else rows
        lines = parts[0].view(len(parts[0]), -1, element.bits, PANEL, _depth(element))
        chunks = row_chunks(max(len(index), 1), columns // 4 + 1, index.device)
        pieces = (_from_lines(lines[index[chunk] // PANEL, :, :, index[chunk] % PANEL]) for chunk in chunks)
        result = {"codes": torch.cat([pack(piece[:, :columns], element.bits) for piece in pieces])}
        scaled = index if rows is not None else index[:: {"tensor": shape[0], "block": BLOCK}.get(spec.cover, 1)]
        panels, outputs = scaled // PANEL, scaled % PANEL
        result["scales"] = parts[1][panels, : cdiv(columns, spec.group or columns), outputs]
        if spec.zero_point:
            zeros = parts[2][panels, :, outputs % parts[2].shape[2]]
            nibbles = zeros if element.bits > 4 else zeros >> (outputs[:, None] // 16 * 4).to(torch.uint8) & 15
            result["zeros"] = pack(nibbles, element.bits)
        if spec.format.has_tensor_scale:
            result["tensor_scale"] = parts[2]
        return Encoded(spec if rows is None else spec.per_row(), (len(index), columns), result)


PANELS = Panels()


def _by_panel(matrix: Tensor) -> Tensor:
    """From [row, column] to [panel, column, output]."""
    return torch.unflatten(pad(matrix, (0, 0, 0, -len(matrix) % PANEL)), 0, (-1, PANEL)).mT


def _to_lines(codes: Tensor, element: Element) -> Tensor:
    lanes = _by_panel(codes).unflatten(1, (-1, STEPS, _depth(element))).mT
    planes = []
    for bits, below in _planes(element.bits):
        fields = (lanes >> below & (1 << bits) - 1).unflatten(2, (bits, -1)).unbind(3)
        planes.append(sum((field << place * bits for place, field in enumerate(fields[1:], 1)), fields[0]))
    return torch.cat(planes, 2).flatten(1)


def _from_lines(lines: Tensor) -> Tensor:
    """From [row, chunk, line, byte] to a code for each input."""
    planes = []
    for bits, below in _planes(lines.shape[2]):
        own = lines[:, :, below : below + bits]
        planes.append(torch.stack([(own >> at & (1 << bits) - 1) << below for at in range(0, 8, bits)], 3).flatten(1))
    return sum(planes[1:], planes[0])
