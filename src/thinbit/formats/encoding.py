"""Rounding a tensor to a format: prune, choose scales, round, pack."""

from dataclasses import replace

import torch
from torch import Tensor

from thinbit.errors import ThinbitError
from thinbit.formats import scales
from thinbit.formats.elements import Element, from_codes, to_codes
from thinbit.formats.encoded import Encoded, matrix_shape, part_types, row_chunks, scales_by_row, stored_widths
from thinbit.formats.packing import pack, pad_to
from thinbit.formats.schemes import BLOCK, RULES, Spec, for_activations, parse
from thinbit.formats.sparsity import prune

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def encode(tensor: Tensor, format: str) -> Encoded:
    """What `thinbit.encode` computes, in plain torch."""
    scheme = parse(format)
    if scheme.dynamic:
        raise ThinbitError(f"format '{format}': encode stores one tensor, so it takes one side, '{scheme.weights}'.")
    if not isinstance(tensor, Tensor):
        raise ThinbitError(f"encode: expected a torch.Tensor, got {type(tensor).__name__}.")
    if fault := unfit(tensor):
        raise ThinbitError(f"encode: the tensor {fault}. Pass a dense tensor of finite floats.")
    return _encode(tensor, scheme.weights, least_error=False)


def encode_weight(weight: Tensor, spec: Spec) -> Encoded:
    """With no MX rule named, each block takes the rule that loses less. The caller checks `unfit`."""
    return _encode(weight, spec, least_error=spec.format.scale == "e8m0" and spec.rule is None)


def encode_activations(x: Tensor, spec: Spec) -> Encoded:
    """Never waits for the device. NaN and inf make everything under the same scale decode to NaN."""
    return _encode(x, for_activations(spec), least_error=False)


def unfit(tensor: Tensor) -> str | None:
    """Why a tensor cannot be encoded, as the rest of a sentence about it."""
    if tensor.dtype not in FLOAT_DTYPES:
        return f"has dtype {tensor.dtype}"
    if tensor.is_meta:
        return "is on the meta device, so it has no values"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is not dense"
    tensor = tensor.detach()
    if not tensor.numel() or torch.stack((tensor.amin(), tensor.amax())).float().isfinite().all():
        return None
    nans, infinities = int(tensor.isnan().sum()), int(tensor.float().isinf().sum())
    count, kind = (nans, "NaN") if nans else (infinities, "infinite")
    return f"holds {count} {kind} value{'s' if count > 1 else ''}"


def _encode(tensor: Tensor, spec: Spec, *, least_error: bool) -> Encoded:
    shape = tuple(tensor.shape)
    matrix = tensor.detach().reshape(matrix_shape(shape))
    parts = {
        name: matrix.new_zeros(size, dtype=dtype or matrix.dtype)
        for name, (size, dtype) in part_types(spec, shape).items()
    }
    chunks = row_chunks(*matrix_shape(shape), matrix.device)
    if not chunks:
        return Encoded(spec, shape, parts)
    width, group = stored_widths(spec, matrix.shape[1])
    if spec.sparse:
        dense, matrix = matrix, matrix.new_empty((len(matrix), width))
        for chunk in chunks:
            matrix[chunk], parts["positions"][chunk] = prune(dense[chunk])
    element = spec.format.element
    if element is None:
        parts["codes"].copy_(matrix)
        return Encoded(spec, shape, parts)

    def groups(chunk: slice) -> Tensor:
        return torch.unflatten(pad_to(matrix[chunk].float().contiguous(), group), 1, (-1, group))

    ranges = [(values.amin(2), values.amax(2)) for values in map(groups, chunks)]
    low = -_widest(-torch.cat([low for low, _ in ranges]), spec)
    high = _widest(torch.cat([high for _, high in ranges]), spec)
    parts |= scales.choose(low, high, spec, element)
    if least_error:
        floor, ceil = (scales.choose(low, high, replace(spec, rule=rule), element)["scales"] for rule in RULES)
        for chunk in chunks:
            losses = [_loss(groups(chunk), rule[chunk], floor[chunk], spec, element) for rule in (floor, ceil)]
            parts["scales"][chunk] = torch.where(losses[1] < losses[0], ceil[chunk], floor[chunk])

    scale, zero = scales.read(parts, spec, element)
    scale = scales_by_row(scale, spec, len(matrix))
    zero = None if zero is None else scales_by_row(zero, spec, len(matrix))
    for chunk in chunks:
        scaled = groups(chunk) / scale[chunk, :, None]
        if zero is not None:
            scaled = scaled.round_().add_(zero[chunk, :, None])
        parts["codes"][chunk] = pack(to_codes(scaled, element).flatten(1)[:, :width], element.bits)
    return Encoded(spec, shape, parts)


def _widest(bounds: Tensor, spec: Spec) -> Tensor:
    """The largest of zero and the rows' bounds, over the rows that share a scale."""
    bounds = bounds.clamp(min=0)
    if spec.cover == "block":
        return torch.unflatten(pad_to(bounds.t(), BLOCK), 1, (-1, BLOCK)).amax(2).t().contiguous()
    return bounds.amax(0, keepdim=True) if spec.cover == "tensor" else bounds


def _loss(groups: Tensor, stored: Tensor, unit: Tensor, spec: Spec, element: Element) -> Tensor:
    """Each group's squared error under the `stored` scales, in multiples of `unit` so that squares stay in range."""
    scale, unit = (scales.read({"scales": codes}, spec, element)[0][..., None] for codes in (stored, unit))
    scaled = groups / scale
    return ((from_codes(to_codes(scaled, element), element) - scaled) * (scale / unit)).square_().sum(2)
