"""Rounding a tensor to a format: prune, choose scales, round, pack."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from thinbit.errors import ThinbitError
from thinbit.formats import scales
from thinbit.formats.elements import to_codes
from thinbit.formats.encoded import (
    Encoded,
    in_groups,
    matrix_shape,
    over_shared_rows,
    part_types,
    row_chunks,
    scales_by_row,
    stored_widths,
)
from thinbit.formats.packing import pack
from thinbit.formats.schemes import Spec, for_activations, parse
from thinbit.formats.search import search_scales
from thinbit.formats.sparsity import prune
from thinbit.formats.stacked import Stacked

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
    return _encode(tensor, scheme.weights, search=False)


def encode_weight(weight: Tensor, spec: Spec, *, search: bool = False, sharing: bool = False) -> Encoded:
    """`search` tries other scales for each block. MX always does, as it has only two. The caller checks `unfit`.

    `sharing` is as in `scales.choose`.
    """
    if weight.dim() == 3:
        return Stacked.of(len(weight), (encode_weight(matrix, spec, search=search) for matrix in weight))
    search = search or spec.format.scale == "e8m0"
    return encode_with(weight, spec, partial(choose_scales, spec=spec, search=search, sharing=sharing))


def encode_activations(x: Tensor, spec: Spec) -> Encoded:
    """Never waits for the device. NaN and inf make everything under the same scale decode to NaN."""
    return _encode(x, for_activations(spec), search=False)


def unfit(tensor: Tensor) -> str | None:
    """Why a tensor cannot be encoded, as the rest of a sentence about it."""
    if tensor.dtype not in FLOAT_DTYPES:
        return f"has dtype {tensor.dtype}"
    if tensor.is_meta:
        return "is on the meta device, so it has no values"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is not dense"
    tensor = tensor.detach()
    if not tensor.numel() or torch.stack((tensor.amin().float(), tensor.amax().float())).isfinite().all():
        return None
    nans, infinities = int(tensor.isnan().sum()), int(tensor.float().isinf().sum())
    count, kind = (nans, "NaN") if nans else (infinities, "infinite")
    return f"holds {count} {kind} value{'s' if count > 1 else ''}"


def choose_scales(
    matrix: Tensor, spec: Spec, *, search: bool, importance: Tensor | None = None, sharing: bool = False
) -> dict[str, Tensor]:
    """The stored scales for a matrix of the values that `spec` keeps. `importance` weighs each column's error."""
    element = spec.format.element
    if element is None:
        return {}
    group = _group(matrix, spec)
    ranges = [(values.amin(2), values.amax(2)) for _, values in in_groups(matrix, group)]
    low = -_widest(-torch.cat([low for low, _ in ranges]), spec)
    high = _widest(torch.cat([high for _, high in ranges]), spec)
    parts = scales.choose(low, high, spec, element, sharing=sharing)
    if not search or spec.rule is not None:
        return parts
    return search_scales(matrix, group, parts, low / 2 + high / 2, spec, importance)


def encode_with(tensor: Tensor, spec: Spec, choose: Callable[[Tensor], Mapping[str, Tensor]]) -> Encoded:
    """Rounds to nearest, under the scales that `choose` gives for the matrix of kept values."""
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

    parts |= choose(matrix)
    scale, zero = scales.read(parts, spec, element)
    scale = scales_by_row(scale, spec, len(matrix))
    zero = None if zero is None else scales_by_row(zero, spec, len(matrix))
    for chunk, values in in_groups(matrix, group):
        scaled = values / scale[chunk, :, None]
        if zero is not None:
            scaled = scaled.round_().add_(zero[chunk, :, None])
        parts["codes"][chunk] = pack(to_codes(scaled, element).flatten(1)[:, :width], element.bits)
    return Encoded(spec, shape, parts)


def _encode(tensor: Tensor, spec: Spec, *, search: bool) -> Encoded:
    return encode_with(tensor, spec, partial(choose_scales, spec=spec, search=search))


def _group(kept: Tensor, spec: Spec) -> int:
    return spec.group // (2 if spec.sparse else 1) if spec.group else kept.shape[1]


def _widest(bounds: Tensor, spec: Spec) -> Tensor:
    """The largest of zero and the rows' bounds, over the rows that share a scale."""
    return over_shared_rows(bounds.clamp(min=0), spec, torch.amax)
