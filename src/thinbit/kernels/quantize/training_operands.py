"""A matrix as the GEMMs of a training step read it, and the rule for its scales.

Each matrix meets two GEMMs, which reduce over different dimensions, so it is quantized twice: rowwise and columnwise.
Every scale is a power of two that clips nothing, so quantizing a dequantized matrix does not change it.

A prologue computes the matrix from the quantize kernel's inputs:

    none             x
    stack            up to three weights, one above the other
    norm_weight      x * weight
    swiglu           silu(gate) * up, from [gate | up]
    swiglu_backward  the gradient of [gate | up], from that of the result and either [gate | up] or its `saved` form

geglu and geglu_backward are those two with GELU, in its tanh form.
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
from thinbit.kernels.allocation import empty

ALIGN = 16
"""FP8 GEMMs need every size to be a multiple of this, so their operands are padded with zeros."""
GROUP = 32
GATED_COLUMNS, GATED_MAX_K = 64, 2048
"""The tile's width in the GEMM that has the activation as its epilogue, and the longest K at which that GEMM wins."""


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
    """A gated activation's input in mxfp8, for the backward pass: e4m3 codes, and a bfloat16 scale for each 32."""

    @classmethod
    def of(cls, flat: Sequence[Tensor]) -> "Operands":
        return cls(Operand(*flat[:2]), Operand(*flat[2:4]), Operand(*flat[4:]))

    def flat(self) -> list[Tensor]:
        return [*self.rowwise, *self.columnwise, *self.saved]


@dataclass
class AmaxHistory:
    """The bits of a tensor's amax at the last call. It predicts the scale, and never changes a result."""

    last: Tensor | None = None
    """int32: those bits, and a zero."""

    def start(self, like: Tensor) -> Tensor:
        """One call's own copy, whose second value takes the new amax. No other stream can change it midway."""
        if self.last is None:
            self.last = like.new_zeros(2, dtype=torch.int32)
        return self.last + 0  # in a CUDA graph, a kernel is quicker than `clone`'s memcpy


def is_gated(prologue: str) -> bool:
    return prologue.endswith("glu")


def is_gated_backward(prologue: str) -> bool:
    return prologue.endswith("glu_backward")


def shape_of(prologue: str, inputs: Sequence[Tensor]) -> tuple[int, int]:
    rows, width = inputs[0].shape
    if prologue == "stack":
        rows = sum(each.shape[0] for each in inputs)
    return rows, width // 2 if is_gated(prologue) else width * 2 if is_gated_backward(prologue) else width


def allocate(
    prologue: str, inputs: Sequence[Tensor], format: OperandFormat, *, rowwise: bool, columnwise: bool, save: bool
) -> Operands:
    like, shape = inputs[0], shape_of(prologue, inputs)

    def operand(wanted: bool, *, transposed: bool) -> Operand:
        size = shape if wanted else (0, 0)
        if format.cover == "g32":  # 16-bit GEMMs take either layout
            values = empty(like, size, torch.bfloat16)
            return Operand(values.t() if transposed else values, empty(like, (0,), torch.float32))
        padded = [cdiv(each, ALIGN) * ALIGN for each in (size[::-1] if transposed else size)]
        count = padded[0] if format.cover == "row" else int(wanted)
        return Operand(empty(like, padded, format.element.dtype), empty(like, (count,), torch.float32))

    rows = shape[0] if save else 0
    codes = empty(like, (rows, like.shape[1]), torch.float8_e4m3fn)
    saved = Operand(codes, empty(like, (rows, like.shape[1] // GROUP), torch.bfloat16))
    return Operands(operand(rowwise, transposed=False), operand(columnwise, transposed=True), saved)
