"""A matrix as the products of a training step read it, and the rule for its scales.

Each matrix meets two products, which reduce over different dimensions, so it is rounded twice. Every scale is a power
of two that clips nothing: rounding then commutes with scaling, and a matrix that is rounded again does not change.
"""

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from thinbit.formats.elements import Element
from thinbit.formats.schemes import parse

Source = Literal["plain", "gained", "swiglu", "swiglu_gradient"]
"""How the matrix is computed from a cast's inputs:

    plain            x
    gained           x * gains
    swiglu           silu(gate) * up, from [gate | up]
    swiglu_gradient  the gradient of [gate | up], from that of the result and either [gate | up] or its `Kept` form
"""
ALIGN = 16
"""FP8 products need every size to be a multiple of this, so their operands are padded with zeros."""
GROUP = 32
KEPT = "mxfp8"


@dataclass(frozen=True, kw_only=True)
class Rounding:
    element: Element
    cover: str
    """tensor, row or g32."""
    step: int
    """A scale's exponent is a multiple of this. The last step's scale for a whole tensor is then usually right."""
    lowest: int
    """The smallest exponent."""

    @property
    def largest_bits(self) -> int:
        return int(struct.unpack("i", struct.pack("f", self.element.largest))[0])


@functools.cache
def rounding_of(name: str) -> Rounding:
    spec = parse(name).weights
    element = spec.format.element
    assert element is not None
    # Of e4m3's 17 binades this leaves at most one more unused, and of e5m2's 31 at most three.
    step = 1 << element.exponent_bits - 3 if spec.cover == "tensor" else 1
    return Rounding(element=element, cover=spec.cover, step=step, lowest=-127 if spec.cover == "g32" else -120)


class Operand(NamedTuple):
    """[kept dimension, reduced dimension]. An operand that nobody asked for is empty."""

    values: Tensor
    """Padded fp8 codes, or bfloat16 that holds MX values exactly."""
    scales: Tensor
    """float32: one, one for each row of `values`, or none for MX. NaN where a value is not finite."""


class Kept(NamedTuple):
    """SwiGLU's input in 8 bits, for the backward pass: e4m3 codes, and a bfloat16 scale for each 32."""

    codes: Tensor
    scales: Tensor


class Cast(NamedTuple):
    across: Operand
    """The matrix itself."""
    down: Operand
    """Its transpose."""
    kept: Kept

    def flat(self) -> list[Tensor]:
        return [*self.across, *self.down, *self.kept]

    @classmethod
    def of(cls, flat: Sequence[Tensor]) -> "Cast":
        return cls(Operand(*flat[:2]), Operand(*flat[2:4]), Kept(*flat[4:]))


class Heads(NamedTuple):
    """How attention divides [q | k | v]."""

    q_count: int
    kv_count: int
    length: int
    """Of each sequence. The rows hold one after another."""
    scale: float
    """Of the scores."""


@dataclass
class Guess:
    """The bits of the largest magnitude that a cast met last time. It saves time, and never changes a result."""

    peak: Tensor | None = None


def shape_of(source: str, inputs: Sequence[Tensor]) -> tuple[int, int]:
    rows, width = inputs[0].shape
    return rows, {"swiglu": width // 2, "swiglu_gradient": width * 2}.get(source, width)


def allocate(source: str, inputs: Sequence[Tensor], rounding: Rounding, across: bool, down: bool, keep: bool) -> Cast:
    (rows, width), like = shape_of(source, inputs), inputs[0]

    def operand(wanted: bool, transposed: bool) -> Operand:
        size = (rows, width) if wanted else (0, 0)
        if rounding.cover == "g32":  # 16-bit products take either layout
            values = like.new_empty(size, dtype=torch.bfloat16)
            return Operand(values.t() if transposed else values, like.new_empty(0, dtype=torch.float32))
        padded = [(each + ALIGN - 1) // ALIGN * ALIGN for each in (size[::-1] if transposed else size)]
        count = padded[0] if rounding.cover == "row" else int(wanted)
        return Operand(like.new_empty(padded, dtype=rounding.element.dtype), like.new_empty(count, dtype=torch.float32))

    count = rows if keep else 0
    codes = like.new_empty((count, like.shape[1]), dtype=torch.float8_e4m3fn)
    kept = Kept(codes, like.new_empty((count, like.shape[1] // GROUP), dtype=torch.bfloat16))
    return Cast(operand(across, False), operand(down, True), kept)
