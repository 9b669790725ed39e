"""GGML's block types: which schemes they hold, and the same codes in their layout.

A block is 32 values of a row: a scale, for the `_1` types an offset, and the codes.
"""

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from thinbit.formats.elements import E2M1, INT8, UINT4, unsigned_integer
from thinbit.formats.encoded import Encoded, read_by_row, row_chunks
from thinbit.formats.packing import pack, unpack
from thinbit.formats.schemes import FLOAT_SCALES, Scheme, Spec
from thinbit.nn.sites import Site

BLOCK = 32
UINT5 = unsigned_integer(5)
INTEGER_TYPES = {
    (INT8, False): GGMLQuantizationType.Q8_0,
    (UINT5, False): GGMLQuantizationType.Q5_0,
    (UINT5, True): GGMLQuantizationType.Q5_1,
    (UINT4, False): GGMLQuantizationType.Q4_0,
    (UINT4, True): GGMLQuantizationType.Q4_1,
}
"""By the element, and whether it has stored zero points."""
SCHEMES = ("int8:g32", "int5:g32:sym", "int4:g32:sym")
"""The candidates for tuning. A larger group would save nothing, since the file has a scale for every block."""
SCALE_TOLERANCE = 0.25
"""How many quantization steps the largest code may move, in rms, when its scale becomes a float16."""


def block_type(spec: Spec) -> GGMLQuantizationType | None:
    if spec.format.is_among([E2M1], ["e8m0"]):
        return GGMLQuantizationType.MXFP4
    if spec.format.scale not in FLOAT_SCALES:
        return None
    return INTEGER_TYPES.get((spec.element, spec.zero_point))


def obstacle(spec: Spec, columns: int) -> str | None:
    if block_type(spec) is None:
        return f"it has no type for {spec.format.name}, only for int8, int5, int4 and mxfp4"
    return f"its blocks need a multiple of {BLOCK} inputs, not {columns}" if columns % BLOCK else None


def refusal(site: Site, scheme: Scheme) -> str | None:
    """Why tuning must not give the scheme to the site."""
    if scheme.dynamic or scheme.weights.sparse:
        return "llama.cpp has no sparse weights, and quantizes activations in its own way"
    fault = next(filter(None, (obstacle(scheme.weights, each.shape[-1]) for each in site.weights)), None)
    return fault and f"not in GGUF: {fault}"


def file_bytes(site: Site, scheme: Scheme) -> int:
    """The site's size in the file, for a scheme without a `refusal`."""
    kind = block_type(scheme.weights)
    assert kind is not None
    return site.size // BLOCK * GGML_QUANT_SIZES[kind][1]


def scales_fit(weight: Encoded) -> bool:
    """Whether float16 holds a matrix's scales. Those that are too small to matter beside the others may become zero."""
    spec = weight.spec
    if spec.format.is_mx:
        return True
    scale, zero = read_by_row(weight.parts, spec, weight.shape[0])
    if zero is not None and spec.zero_point and not (scale * zero).half().isfinite().all():
        return False
    # The groups of an all-zero matrix have the smallest float32 as their scale, whose square is zero.
    moved = (scale.half().float() - scale).norm() * (spec.element.largest - spec.element.symmetric_zero_point)
    return bool(moved.isfinite() and moved <= SCALE_TOLERANCE * scale.norm())


def to_blocks(weight: Encoded) -> Tensor:
    """A dense matrix as [rows, bytes]. A scale that covers several blocks is repeated."""
    rows, columns = weight.shape
    chunks = row_chunks(rows, columns, weight.parts["codes"].device)
    return torch.cat([_pack_rows(weight.take(chunk)).cpu() for chunk in chunks])


def _pack_rows(weight: Encoded) -> Tensor:
    spec, (rows, columns) = weight.spec, weight.shape
    bits = spec.element.bits
    codes = unpack(weight.parts["codes"], bits, columns).reshape(rows, -1, BLOCK)
    if spec.format.is_mx:
        fields = [weight.parts["scales"][..., None]]
    else:
        scale, zero = read_by_row(weight.parts, spec, rows)
        halves = [scale, -zero * scale] if zero is not None and spec.zero_point else [scale]
        groups = torch.arange(0, columns, BLOCK, device=codes.device) // (spec.group or columns)
        fields = [torch.stack(halves, -1).half()[:, groups].view(torch.uint8)]
    if bits == 5:  # the fifth bits come first, as one little-endian word
        fields.append(pack(codes >> 4, 1))
    if bits < 8:  # byte i holds code i in its low half, and code i + 16 in its high half
        low, high = (codes & 0xF).chunk(2, -1)
        codes = low | high << 4
    return torch.cat([*fields, codes], -1).flatten(1)
