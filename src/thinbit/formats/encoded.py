"""A quantized tensor in the canonical layout, which files hold, and how it is dequantized."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.errors import ThinbitError
from thinbit.formats import scales
from thinbit.formats.elements import from_codes
from thinbit.formats.packing import packed_width, pad_to, unpack
from thinbit.formats.schemes import BLOCK, Spec
from thinbit.formats.sparsity import kept_width, spread

SCALE_PARTS = ("scales", "zeros")
PartTypes = dict[str, tuple[tuple[int, ...], torch.dtype | None]]


@dataclass(frozen=True, eq=False, repr=False)
class Encoded:
    """What `thinbit.encode` returns. Leading dimensions are flattened into rows; scales run along the last one."""

    spec: Spec
    shape: tuple[int, ...]
    parts: dict[str, Tensor]
    """The stored tensors, as `part_types` lists them."""

    @property
    def nbytes(self) -> int:
        """The size of the codes, scales, zero points and positions together."""
        return sum(part.nbytes for part in self.parts.values())

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Dequantizes. A value that quantization pushed past the range of `dtype` saturates."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise ThinbitError(f"decode: dtype must be a floating-point type such as torch.float32, not {dtype}.")
        rows, columns = matrix_shape(self.shape)
        device = self.parts["codes"].device
        out = torch.empty((rows, columns), dtype=dtype, device=device)
        limit = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
        for chunk in row_chunks(rows, columns, device):
            out[chunk] = self.take(chunk)._dequantize().clamp(-limit, limit)
        return out.view(self.shape)

    def take(self, rows: slice | Tensor) -> "Encoded":
        """Some rows, chosen by a slice or by int64 indices, as a matrix with the same values."""
        parts = {}
        for name, part in self.parts.items():
            if name in SCALE_PARTS:
                part = scales_by_row(part, self.spec, len(self.parts["codes"]))
            parts[name] = part if name == "tensor_scale" else part[rows]
        return Encoded(self.spec.per_row(), (len(parts["codes"]), matrix_shape(self.shape)[1]), parts)

    def _dequantize(self) -> Tensor:
        """To float32, for a matrix in which each row has its own scales."""
        spec, columns, element = self.spec, self.shape[1], self.spec.format.element
        width, group = stored_widths(spec, columns)
        if element is None:
            values = self.parts["codes"].float()
        else:
            scale, zero = scales.read(self.parts, spec)
            values = from_codes(unpack(self.parts["codes"], element.bits, width), element)
            values = pad_to(values, group).unflatten(1, (-1, group))
            if zero is not None:
                values -= zero[..., None]
            values = values.mul_(scale[..., None]).flatten(1)[:, :width]
        return spread(values, self.parts["positions"], columns) if spec.sparse else values

    def __repr__(self) -> str:
        return f"Encoded('{self.spec}', shape={self.shape}, nbytes={self.nbytes})"


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def stored_widths(spec: Spec, columns: int) -> tuple[int, int]:
    """How many values a row stores, and how many of them one scale covers."""
    width = kept_width(columns) if spec.sparse else columns
    return width, stored_group(spec, width)


def stored_group(spec: Spec, width: int) -> int:
    """How many of a row's `width` stored values share a scale. 2:4 stores half of each group."""
    if spec.group is None:
        return max(width, 1)
    return spec.group // 2 if spec.sparse else spec.group


def scales_by_row(part: Tensor, spec: Spec, rows: int) -> Tensor:
    """Repeats scales that cover several rows, so that each row has its own."""
    if spec.cover == "block":
        return part[:, None].expand(-1, BLOCK, -1).flatten(0, 1)[:rows]
    return part.expand(rows, -1) if spec.cover == "tensor" else part


def read_by_row(parts: scales.Parts, spec: Spec, rows: int) -> tuple[Tensor, Tensor | None]:
    """`scales.read`, with both results as [rows, groups]."""
    scale, zero = scales.read(parts, spec)
    return scales_by_row(scale, spec, rows), None if zero is None else scales_by_row(zero, spec, rows)


def over_shared_rows(values: Tensor, spec: Spec, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Reduces over the rows that share a scale. It pads with zeros, so `values` must not be negative."""
    if spec.cover == "block":
        return reduce(torch.unflatten(pad_to(values.t(), BLOCK), 1, (-1, BLOCK)), 2).t().contiguous()
    return reduce(values, 0)[None] if spec.cover == "tensor" else values


def in_groups(matrix: Tensor, group: int) -> Iterator[tuple[slice, Tensor]]:
    """Yields a few rows at a time, as float32 [rows, groups, group size], which may be a view of the matrix."""
    for chunk in row_chunks(len(matrix), matrix.shape[1], matrix.device):
        yield chunk, torch.unflatten(pad_to(matrix[chunk].float().contiguous(), group), 1, (-1, group))


def row_chunks(rows: int, columns: int, device: torch.device) -> list[slice]:
    """Slices that keep float32 temporaries small: inside the cache on a CPU, a fraction of a large layer elsewhere."""
    if not columns:
        return []
    step = max(1, (1 << 18 if device.type == "cpu" else 1 << 23) // columns)
    return [slice(start, start + step) for start in range(0, rows, step)]


def part_types(spec: Spec, shape: tuple[int, ...]) -> PartTypes:
    """The shape and dtype of each stored tensor, in order. A dtype of None is any floating-point type."""
    rows, columns = matrix_shape(shape)
    width, group = stored_widths(spec, columns)
    element, scale = spec.format.element, spec.format.scale
    types: PartTypes = {"codes": ((rows, width), None)}
    if element is not None and scale is not None:
        scale_rows = {"tensor": min(rows, 1), "block": cdiv(rows, BLOCK)}.get(spec.cover, rows)
        groups = cdiv(width, group)
        types["codes"] = ((rows, packed_width(width, element.bits)), torch.uint8)
        types["scales"] = ((scale_rows, groups), scales.STORAGE[scale])
        if spec.zero_point:
            types["zeros"] = ((scale_rows, packed_width(groups, element.bits)), torch.uint8)
        if spec.format.has_tensor_scale:
            types["tensor_scale"] = ((1,), torch.int32)
    if spec.sparse:
        types["positions"] = ((rows, packed_width(width, 2)), torch.uint8)
    return types
