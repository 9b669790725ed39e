"""Slicing and concatenating quantized matrices without requantizing them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.formats.elements import E4M3, from_codes, to_codes
from thinbit.formats.encoded import SCALE_PARTS, Encoded
from thinbit.formats.encoding import quantize
from thinbit.formats.packing import pack, unpack
from thinbit.formats.schemes import BLOCK
from thinbit.formats.sparsity import kept_width


def cut_rows(weight: Encoded, start: int, stop: int) -> Encoded:
    """A `block` weight that is cut inside a block becomes `g128`."""
    cover = weight.spec.cover
    if cover != "tensor" and (cover != "block" or start % BLOCK):
        return weight.take(slice(start, stop))
    shared = slice(None) if cover == "tensor" else slice(start // BLOCK, cdiv(stop, BLOCK))
    parts = {name: part[shared if name in SCALE_PARTS else slice(start, stop)] for name, part in weight.parts.items()}
    return Encoded(weight.spec, (stop - start, weight.shape[1]), parts)


def column_step(weight: Encoded) -> int:
    """Columns can be cut at multiples of this."""
    return weight.spec.group or (4 if weight.spec.sparse else 1)


def cut_columns(weight: Encoded, start: int, stop: int) -> Encoded:
    spec, parts = weight.spec, dict(weight.parts)
    bits = spec.format.element.bits if spec.format.element else 8

    def cut(name: str, bits: int, first: int, last: int) -> None:
        if name in parts:
            parts[name] = pack(unpack(parts[name], bits, last)[:, first:last].contiguous(), bits)

    kept = (start // 2, kept_width(stop)) if spec.sparse else (start, stop)
    cut("codes", bits, *kept)
    cut("positions", 2, *kept)
    if spec.group:
        groups = (start // spec.group, cdiv(stop, spec.group))
        cut("scales", 8, *groups)
        cut("zeros", bits, *groups)
    return Encoded(spec, (weight.shape[0], stop - start), parts)


def join_rows(weights: Sequence[Encoded]) -> Encoded | None:
    """`tensor` and `block` scales are repeated for each row where needed. None if `share_tensor_scale` fails."""
    if len(weights) == 1:
        return weights[0]
    spec = weights[0].spec
    if spec.cover == "tensor" or (spec.cover == "block" and any(each.shape[0] % BLOCK for each in weights[:-1])):
        weights = [each.take(slice(None)) for each in weights]
    if (shared := share_tensor_scale(weights)) is None:
        return None
    parts = {
        name: part if name == "tensor_scale" else torch.cat([each.parts[name] for each in shared])
        for name, part in shared[0].parts.items()
    }
    return Encoded(shared[0].spec, (len(parts["codes"]), weights[0].shape[1]), parts)


def share_tensor_scale(weights: Sequence[Encoded]) -> list[Encoded] | None:
    """Gives nvfp4 weights the largest of their tensor scales. None if that would change their values noticeably.

    If the tensor scales differ by a power of two, the only group scales that change are those that become subnormal:
    under a ten-thousandth of the largest.
    """
    if not weights[0].spec.format.has_tensor_scale:
        return list(weights)
    own = [each.parts["tensor_scale"].view(torch.float32) for each in weights]
    common, result = torch.stack(own).amax(0), []
    for weight, scale in zip(weights, own, strict=True):
        wanted = from_codes(weight.parts["scales"], E4M3) * (scale / common)
        codes = to_codes(wanted, E4M3)
        if (from_codes(codes, E4M3) - wanted).norm() > 1e-3 * wanted.norm():
            return None
        result.append(replace(weight, parts=weight.parts | {"scales": codes, "tensor_scale": common.view(torch.int32)}))
    return result


def densify(weight: Encoded) -> Encoded:
    """A 2:4 weight as a dense one of the same values."""
    if not weight.spec.sparse:
        return weight
    return under_scales_of(weight, weight.decode(), sparse=False)


def under_scales_of(weight: Encoded, values: Tensor, *, sparse: bool) -> Encoded:
    """Quantizes `values` with the scales and zero points of `weight`."""
    kept = {name: part for name, part in weight.parts.items() if name in (*SCALE_PARTS, "tensor_scale")}
    return quantize(values, replace(weight.spec, sparse=sparse), lambda _: kept)
