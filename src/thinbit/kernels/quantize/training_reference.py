"""Quantizing a training step's operands, in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, silu

from thinbit.formats.elements import E4M3, exponent_of, from_codes, power_of_two
from thinbit.formats.packing import pad_to
from thinbit.kernels.quantize.training_operands import (
    GROUP,
    AmaxHistory,
    Operand,
    OperandFormat,
    Operands,
    format_of,
    is_gated,
    is_gated_backward,
)

WORD = 0xFFFFFFFF


def quantize(
    prologue: str, inputs: Sequence[Tensor], format: OperandFormat, out: Operands, seed: Tensor | None, _: AmaxHistory
) -> None:
    """Fills the parts of `out` that are not empty. With a seed, MX values are rounded stochastically."""
    matrix = _apply_prologue(prologue, inputs)
    if out.saved.values.numel():
        groups = inputs[0].float().reshape(-1, GROUP)
        scales, inverses = _scales(groups.abs().amax(1, keepdim=True), format_of("mxfp8"))
        out.saved.values.copy_((groups * inverses).view_as(out.saved.values))
        out.saved.scales.copy_(scales.view_as(out.saved.scales))
    bits = None if seed is None else random_bits(matrix, seed)
    if out.rowwise.values.numel():
        _quantize(matrix, format, out.rowwise, None if bits is None else (bits & 0xFFFF) / 65536)
    if out.columnwise.values.numel():
        _quantize(matrix.t(), format, out.columnwise, None if bits is None else (bits.t() >> 16) / 65536)


def transpose(stack: Sequence[Tensor], scales: tuple[Tensor, Tensor] | None, columnwise: Tensor) -> None:
    """Of up to three matrices of padded codes, one above the other.

    With `scales`, they are e4m3. They go from the first, which has one for each row, to the second, its largest.
    """
    codes = torch.cat([each.view(torch.uint8) for each in stack])
    if scales is None:
        columnwise.view(torch.uint8).copy_(codes.t())
    else:
        columnwise.copy_((from_codes(codes, E4M3).half() * (scales[0] / scales[1]).half()[:, None]).t())


def unscaled(operand: Operand) -> Tensor:
    """Its values in float32, without the scales."""
    if operand.values.dtype == torch.bfloat16:
        return operand.values.float()
    element = format_of("fp8" if operand.values.dtype == torch.float8_e4m3fn else "fp8_e5m2").element
    return from_codes(operand.values.view(torch.uint8), element)


def _apply_prologue(prologue: str, inputs: Sequence[Tensor]) -> Tensor:
    if prologue == "stack":
        return torch.cat(list(inputs)).float()
    x = inputs[0].float()
    if prologue == "norm_weight":
        return x * inputs[1].float()
    if is_gated(prologue):
        gate, up = x.chunk(2, 1)
        return _activation(prologue, gate)[0] * up
    if is_gated_backward(prologue):
        gate, up = (inputs[1].float() if len(inputs) == 2 else _dequantize(Operand(*inputs[1:]))).chunk(2, 1)
        activated, slope = _activation(prologue, gate)
        return torch.cat((x * up * slope, x * activated), 1)
    return x


def _activation(prologue: str, gate: Tensor) -> tuple[Tensor, Tensor]:
    """SiLU or GELU, and its derivative."""
    one = torch.ones_like(gate)
    if prologue.startswith("swiglu"):
        return silu(gate), torch.ops.aten.silu_backward(one, gate)
    wide = gate.double()  # in float32, 1 + tanh cancels in GELU's tail
    slope = torch.ops.aten.gelu_backward(one.double(), wide, approximate="tanh")
    return gelu(wide, approximate="tanh").float(), slope.float()


def _dequantize(saved: Operand) -> Tensor:
    return (unscaled(saved).view(-1, GROUP) * saved.scales.float().view(-1, 1)).view(saved.values.shape)


def _scales(amax: Tensor, format: OperandFormat) -> tuple[Tensor, Tensor]:
    """The smallest allowed scales that clip nothing, and their inverses."""
    exponent = ((amax.view(torch.int32) & 0x7FFFFFFF) + (0x7FFFFF - format.largest_bits)) >> 23
    exponent = ((exponent + format.step - 1) & -format.step).clamp(format.lowest, 126)
    scales = power_of_two(exponent).clamp(min=2.0**-127)
    return scales.masked_fill(~amax.isfinite(), torch.nan), power_of_two(-exponent)


def _quantize(matrix: Tensor, format: OperandFormat, out: Operand, noise: Tensor | None) -> None:
    if format.cover != "g32":
        matrix = pad(matrix, (0, out.values.shape[1] - matrix.shape[1], 0, len(out.values) - len(matrix)))
        amax = matrix.abs().amax(1)
        scales, inverses = _scales(amax if format.cover == "row" else amax.amax(0, keepdim=True), format)
        out.values.copy_(matrix * inverses[:, None])
        out.scales.copy_(scales)
        return
    groups = pad_to(matrix, GROUP).reshape(len(matrix), -1, GROUP)
    scales, inverses = _scales(groups.abs().amax(2, keepdim=True), format)
    scaled, element = groups * inverses, format.element
    spacing = power_of_two(exponent_of(scaled.abs()).clamp(min=element.min_exponent) - element.mantissa_bits)
    steps = scaled / spacing
    steps = steps.round_() if noise is None else steps.add_(pad_to(noise, GROUP).reshape(steps.shape)).floor_()
    out.values.copy_((steps * spacing * scales).flatten(1)[:, : matrix.shape[1]])


def random_bits(like: Tensor, seed: Tensor) -> Tensor:
    """32 bits for each element: MurmurHash3's finalizer, over a sequence that starts at the seed."""
    bits = (torch.arange(like.numel(), device=like.device).view(like.shape) * 0x9E3779B1 + seed) & WORD
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & WORD
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & WORD
    return bits ^ (bits >> 16)
