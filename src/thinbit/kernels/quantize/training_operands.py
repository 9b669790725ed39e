"""A matrix as the GEMMs of a training step read it, and the rule for its scales.

Each matrix meets two GEMMs, which reduce over different dimensions, so it is quantized twice: rowwise and columnwise.
Every scale is a power of two that clips nothing, so quantizing a dequantized matrix does not change it.

A prologue computes the matrix from the quantize kernel's inputs:

    none             x
    norm_weight      x * weight
    swiglu           silu(gate) * up, from [gate | up]
    swiglu_backward  the gradient of [gate | up], from that of the result and either [gate | up] or its `saved` form
"""

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.formats.elements import Element
from thinbit.formats.schemes import parse

ALIGN = 16
"""FP8 GEMMs need every size to be a multiple of this, so their operands are padded with zeros."""
GROUP = 32


@dataclass(frozen=True, kw_only=True)
class OperandFormat:
    element: Element
    cover: str
    """What shares a scale: tensor, row or g32."""
    step: int
    """A scale's exponent is a multiple of this. The last step's scale for a whole tensor is then usually right."""
    lowest: int
    """The smallest exponent of a scale."""

    @property
    def largest_bits(self) -> int:
        return int(struct.unpack("i", struct.pack("f", self.element.largest))[0])


@functools.cache
def format_of(name: str) -> OperandFormat:
    spec = parse(name).weights
    element = spec.format.element
    assert element is not None
    # Of e4m3's 17 binades this leaves at most one more unused, and of e5m2's 31 at most three.
    step = 1 << (element.exponent_bits - 3) if spec.cover == "tensor" else 1
    return OperandFormat(element=element, cover=spec.cover, step=step, lowest=-127 if spec.cover == "g32" else -120)


class Operand(NamedTuple):
    """[M or N, K]. An operand that nobody asked for is empty."""

    values: Tensor
    """Padded fp8 codes, or bfloat16 that holds MX values exactly."""
    scales: Tensor
    """float32: one, one for each row of `values`, or none for MX. NaN where a value is not finite."""


class Operands(NamedTuple):
    rowwise: Operand
    columnwise: Operand
    """The transpose."""
    saved: Operand
    """SwiGLU's input in mxfp8, for the backward pass: e4m3 codes, and a bfloat16 scale for each 32."""

    def flat(self) -> list[Tensor]:
        return [*self.rowwise, *self.columnwise, *self.saved]


@dataclass
class AmaxHistory:
    """The bits of a tensor's amax at the last call. It predicts the scale, and never changes a result."""

    last: Tensor | None = None


def shape_of(prologue: str, inputs: Sequence[Tensor]) -> tuple[int, int]:
    rows, width = inputs[0].shape
    return rows, {"swiglu": width // 2, "swiglu_backward": width * 2}.get(prologue, width)


def allocate(
    prologue: str, inputs: Sequence[Tensor], format: OperandFormat, *, rowwise: bool, columnwise: bool, save: bool
) -> Operands:
    like, shape = inputs[0], shape_of(prologue, inputs)

    def operand(wanted: bool, *, transposed: bool) -> Operand:
        size = shape if wanted else (0, 0)
        if format.cover == "g32":  # 16-bit GEMMs take either layout
            values = like.new_empty(size, dtype=torch.bfloat16)
            return Operand(values.t() if transposed else values, like.new_empty(0, dtype=torch.float32))
        padded = [cdiv(each, ALIGN) * ALIGN for each in (size[::-1] if transposed else size)]
        count = padded[0] if format.cover == "row" else int(wanted)
        return Operand(like.new_empty(padded, dtype=format.element.dtype), like.new_empty(count, dtype=torch.float32))

    rows = shape[0] if save else 0
    codes = like.new_empty((rows, like.shape[1]), dtype=torch.float8_e4m3fn)
    saved = Operand(codes, like.new_empty((rows, like.shape[1] // GROUP), dtype=torch.bfloat16))
    return Operands(operand(rowwise, transposed=False), operand(columnwise, transposed=True), saved)
