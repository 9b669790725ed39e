"""Quantizing a tensor: prune, choose scales, round to nearest, pack."""

from collections.abc import Callable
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
    read_by_row,
    row_chunks,
    stored_group,
    stored_widths,
)
from thinbit.formats.packing import pack
from thinbit.formats.schemes import Spec, for_activations, parse
from thinbit.formats.search import search_scales
from thinbit.formats.sparsity import prune
from thinbit.formats.stacked import Stacked, separable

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
    return quantize(tensor, scheme.weights, partial(choose_scales, spec=scheme.weights))


def encode_weight(weight: Tensor, spec: Spec, *, search: bool = False, shareable: bool = False) -> Encoded:
    """Round-to-nearest for a matrix, or a stack of experts. The caller checks `unfit` first.

    `search` tries several scales for each group. MX always does, as it has only two. For `shareable`, see
    `scales.from_range`.
    """
    if weight.dim() == 3 and weight.is_cuda and separable(spec, weight.shape[1]):  # small experts would wait for Python
        return Stacked.cut(len(weight), encode_weight(weight.flatten(0, 1), spec, search=search))
    if weight.dim() == 3:
        return Stacked.of(len(weight), (encode_weight(matrix, spec, search=search) for matrix in weight))
    search = search or spec.format.is_mx
    return quantize(weight, spec, partial(choose_scales, spec=spec, search=search, shareable=shareable))


def encode_activations(x: Tensor, spec: Spec) -> Encoded:
    """Never synchronizes with the device. NaN or inf makes all values that share its scale dequantize to NaN."""
    spec = for_activations(spec)
    return quantize(x, spec, partial(choose_scales, spec=spec))


def unfit(tensor: Tensor) -> str | None:
    """Why a tensor cannot be quantized, such as "holds 2 NaN values". None if it can."""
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
    matrix: Tensor, spec: Spec, *, search: bool = False, importance: Tensor | None = None, shareable: bool = False
) -> dict[str, Tensor]:
    """The stored scales for a matrix, which for 2:4 is already pruned. `importance` weighs each column's error."""
    group = stored_group(spec, matrix.shape[1])
    ranges = [(values.amin(2), values.amax(2)) for _, values in in_groups(matrix, group)]
    lows, highs = map(torch.cat, zip(*ranges, strict=True))
    # Each range includes zero, and spans all the rows that share its scale.
    low = -over_shared_rows((-lows).clamp(min=0), spec, torch.amax)
    high = over_shared_rows(highs.clamp(min=0), spec, torch.amax)
    parts = scales.from_range(low, high, spec, shareable=shareable)
    if not search or spec.rule is not None:
        return parts
    return search_scales(matrix, group, parts, low / 2 + high / 2, spec, importance)


def quantize(tensor: Tensor, spec: Spec, scales_for: Callable[[Tensor], scales.Parts]) -> Encoded:
    """Round-to-nearest, with the scales that `scales_for` returns for the matrix after any pruning."""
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

    parts |= scales_for(matrix)
    scale, zero = read_by_row(parts, spec, len(matrix))
    for chunk, values in in_groups(matrix, group):
        scaled = values / scale[chunk, :, None]
        if zero is not None:
            scaled = scaled.round_().add_(zero[chunk, :, None])
        parts["codes"][chunk] = pack(to_codes(scaled, element).flatten(1)[:, :width], element.bits)
    return Encoded(spec, shape, parts)
