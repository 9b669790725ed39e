"""Element types as data, and the one algorithm that rounds to any of them."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Element:
    """How one value is stored. A float is sign, exponent, mantissa, from the high bit down, with subnormals."""

    bits: int
    largest: float
    """The largest finite value."""
    exponent_bits: int = 0
    """Zero for an integer."""
    unsigned: bool = False
    """An integer from 0 to `largest`, from which a zero point is subtracted."""
    dtype: torch.dtype | None = None
    """The torch type with the same bits, if there is one."""

    @property
    def is_integer(self) -> bool:
        return self.exponent_bits == 0

    @property
    def symmetric_zero_point(self) -> int:
        """The code of zero where no zero point is stored: the middle of an unsigned range, such as 8 of 0 to 15."""
        return 1 << (self.bits - 1) if self.unsigned else 0

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal value."""
        return 2 - (1 << (self.exponent_bits - 1))

    @property
    def max_exponent(self) -> int:
        return math.floor(math.log2(self.largest))


def unsigned_integer(bits: int) -> Element:
    return Element(bits=bits, largest=(1 << bits) - 1, unsigned=True)


INT8 = Element(bits=8, largest=127, dtype=torch.int8)
UINT4 = unsigned_integer(4)
E4M3 = Element(bits=8, exponent_bits=4, largest=448, dtype=torch.float8_e4m3fn)
E5M2 = Element(bits=8, exponent_bits=5, largest=57344, dtype=torch.float8_e5m2)
E2M3 = Element(bits=6, exponent_bits=2, largest=7.5)
E3M2 = Element(bits=6, exponent_bits=3, largest=28)
E2M1 = Element(bits=4, exponent_bits=2, largest=6)
FP8_ELEMENTS = (E4M3, E5M2)


def exponent_of(values: Tensor) -> Tensor:
    """floor(log2(v)) of non-negative float32 values, exactly. Zero and subnormals give -127."""
    return (values.view(torch.int32) >> 23) - 127


def power_of_two(exponent: Tensor) -> Tensor:
    """2 ** e as float32, exactly, for int32 e from -126 to 127."""
    return ((exponent + 127) << 23).view(torch.float32)


def to_codes(values: Tensor, element: Element) -> Tensor:
    """Rounds float32 to the nearest element, ties to even, one code per uint8.

    Values out of range saturate, inf included. Floats keep the sign of zero. NaN gives an arbitrary code.
    """
    if element.unsigned:
        return values.round().clamp_(0, element.largest).to(torch.uint8)
    if element.is_integer:
        codes = values.round().clamp_(-element.largest, element.largest).to(torch.int8).view(torch.uint8)
        return codes if element.bits == 8 else codes & ((1 << element.bits) - 1)
    magnitude = values.abs().clamp_(max=element.largest)
    exponent = exponent_of(magnitude).clamp_(element.min_exponent, element.max_exponent)
    # `steps` holds the implicit leading one, so it adds 1 to the exponent field of a normal value, 0 to that of
    # a subnormal, and 2 when rounding carries into the next binade.
    steps = magnitude.mul_(power_of_two(element.mantissa_bits - exponent)).round_().to(torch.uint8)
    field = (exponent - element.min_exponent).to(torch.uint8) << element.mantissa_bits
    sign = values.signbit().to(torch.uint8) << (element.bits - 1)
    return (field + steps) | sign


def round_to_grid(values: Tensor, element: Element, zero: Tensor | None = None) -> Tensor:
    """Quantizes and dequantizes float32 values in place, without forming codes. `zero` is the zero point."""
    if zero is not None:
        return values.round_().add_(zero).clamp_(0, element.largest).sub_(zero)
    values.clamp_(-element.largest, element.largest)
    if element.is_integer:
        return values.round_()
    # The last mantissa bit of `value + magic` is worth one step of the element, so the addition itself rounds.
    binade = (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2.0**element.min_exponent)
    magic = binade.mul_(1.5 * 2 ** (23 - element.mantissa_bits))
    return values.add_(magic).sub_(magic)


def from_codes(codes: Tensor, element: Element) -> Tensor:
    """The float32 value of each code."""
    if element.unsigned:
        return codes.float()
    if element.is_integer:
        spare = 8 - element.bits  # two's complement: the arithmetic shift extends the sign
        signed = codes.view(torch.int8)
        return (signed << spare >> spare if spare else signed).float()
    # torch's own fp8 conversion is slower on the CPU than a table.
    if element.dtype is not None and codes.device.type != "cpu":
        return codes.view(element.dtype).float()
    return _value_table(element, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


@functools.cache
def _value_table(element: Element, device: torch.device) -> Tensor:
    magnitudes = []
    for code in range(1 << (element.bits - 1)):
        field, mantissa = divmod(code, 1 << element.mantissa_bits)
        steps = mantissa + (1 << element.mantissa_bits if field else 0)
        value = math.ldexp(steps, max(field - 1, 0) + element.min_exponent - element.mantissa_bits)
        magnitudes.append(value if value <= element.largest else math.nan)
    return torch.tensor(magnitudes + [-value for value in magnitudes], dtype=torch.float32, device=device)
