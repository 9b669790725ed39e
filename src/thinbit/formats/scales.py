"""Scales and zero points: computing them from the range of values, and the bits that they are stored in.

Scales are stored in integer tensors, so that `model.to(dtype)` cannot round them.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from thinbit.formats.elements import E4M3, Element, exponent_of, from_codes, power_of_two, round_to_grid, to_codes
from thinbit.formats.packing import pack, unpack
from thinbit.formats.schemes import Spec

Parts = Mapping[str, Tensor]
STORAGE = {"float32": torch.int32, "bfloat16": torch.int16, "e8m0": torch.uint8, "e4m3": torch.uint8}
SMALLEST_SCALE = torch.finfo(torch.float32).tiny
"""A group of zeros has no range. This scale keeps its codes at zero instead of 0/0."""
E8M0_NAN = 255


def from_range(low: Tensor, high: Tensor, spec: Spec, *, shareable: bool = False) -> dict[str, Tensor]:
    """The stored min-max scales for ranges from `low` <= 0 to `high` >= 0. NaN or inf gives a non-finite scale.

    `shareable` rounds nvfp4's tensor scale up to a power of two, so that several weights can later share one without
    requantizing. The amax is then no longer exact, which costs accuracy.
    """
    element, amax = spec.element, torch.maximum(low.abs(), high.abs())
    if spec.format.is_mx:
        return {"scales": _mx_exponents(amax, element, spec.rule)}
    if spec.format.has_tensor_scale:
        outer = tensor_scale(amax.amax(), element)
        if shareable:
            outer = power_of_two(exponent_of(outer) + 1)
        codes = to_codes(_divide(amax, element.largest) / outer, E4M3).clamp(min=1)
        return {"scales": codes, "tensor_scale": outer.view(torch.int32)}
    if not element.unsigned:
        scale = _divide(amax, element.largest)
    elif spec.zero_point:
        scale = _divide(high, element.largest) - _divide(low, element.largest)
    else:
        zero = element.symmetric_zero_point
        scale = torch.maximum(_divide(high, element.largest - zero), _divide(low, -zero))
    scale = storable(scale, {}, spec)
    return write(scale, to_codes(-low / scale, element) if spec.zero_point else None, {}, spec)


def tensor_scale(amax: Tensor, element: Element) -> Tensor:
    """nvfp4's per-tensor scale, which brings the largest group scale into E4M3's range."""
    return _divide(amax.view(1), element.largest * E4M3.largest).clamp(min=SMALLEST_SCALE)


def read(parts: Parts, spec: Spec) -> tuple[Tensor, Tensor | None]:
    """The float32 scale and zero point in `value = (element - zero) * scale`."""
    stored, element = parts["scales"], spec.element
    if spec.format.is_mx:
        # Code 0 is 2 ** -127, which float32 holds as a subnormal.
        scale = (stored.int() << 23).clamp(min=1 << 22).view(torch.float32)
        return scale.masked_fill(stored == E8M0_NAN, torch.nan), None
    if spec.format.has_tensor_scale:
        return from_codes(stored, E4M3) * parts["tensor_scale"].view(torch.float32), None
    scale = stored.view(torch.bfloat16 if spec.format.scale == "bfloat16" else torch.float32).float()
    if spec.zero_point:
        return scale, unpack(parts["zeros"], element.bits, scale.shape[1]).float()
    return scale, torch.full_like(scale, element.symmetric_zero_point) if element.unsigned else None


def storable(scale: Tensor, parts: Parts, spec: Spec) -> Tensor:
    """The nearest scales that the format can store, given its tensor scale in `parts`. For MX, pass powers of two."""
    if spec.format.is_mx:
        return scale.clamp(2.0**-127, 2.0**127)
    if spec.format.has_tensor_scale:
        outer = parts["tensor_scale"].view(torch.float32)
        return round_to_grid(scale / outer, E4M3).clamp_(min=2.0 ** (E4M3.min_exponent - E4M3.mantissa_bits)) * outer
    scale = scale.clamp(min=SMALLEST_SCALE)
    return scale.bfloat16().float() if spec.format.scale == "bfloat16" else scale


def write(scale: Tensor, zero: Tensor | None, parts: Parts, spec: Spec) -> dict[str, Tensor]:
    """The inverse of `read`: a copy of `parts` with these `storable` scales and zero points."""
    if spec.format.is_mx:
        stored = (scale.view(torch.int32) >> 23).to(torch.uint8)
    elif spec.format.has_tensor_scale:
        stored = to_codes(scale / parts["tensor_scale"].view(torch.float32), E4M3)
    else:
        stored = scale.bfloat16().view(torch.int16) if spec.format.scale == "bfloat16" else scale.view(torch.int32)
    written = {**parts, "scales": stored}
    if zero is not None and spec.zero_point:
        written["zeros"] = pack(zero.to(torch.uint8), spec.element.bits)
    return written


def _mx_exponents(amax: Tensor, element: Element, rule: str | None) -> Tensor:
    """`floor` is OCP's rule, and may clip the amax. `ceil` is the smallest scale that does not."""
    exponent = (exponent_of(amax) - element.max_exponent).clamp(min=-127)
    if rule == "ceil":
        exponent += amax * power_of_two(-exponent) > element.largest
    return (exponent + 127).masked_fill(~amax.isfinite(), E8M0_NAN).to(torch.uint8)


def _divide(values: Tensor, divisor: float) -> Tensor:
    # On CUDA, dividing by a Python number multiplies by its reciprocal, which gives other bits than the CPU's.
    return values / values.new_full((), divisor)
