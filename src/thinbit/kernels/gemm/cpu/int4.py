"""int4 weights with group scales times float activations. Bound by reading the weight at one row."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinbit.compat import aten
from thinbit.formats import scales
from thinbit.formats.elements import UINT4
from thinbit.formats.encoded import Encoded, row_chunks
from thinbit.formats.encoding import encode
from thinbit.formats.packing import pack, pad_to, unpack
from thinbit.formats.schemes import FLOAT_SCALES, Scheme, Spec
from thinbit.kernels.gemm.cpu import BFLOAT16_ROUNDING, aligned_bfloat16, finish
from thinbit.kernels.gemm.kernel import Kernel, Problem, Run, Shape

MIDDLE = UINT4.symmetric_zero_point


@dataclass(frozen=True)
class Interleaved:
    """The layout of PyTorch's operator, which depends on the CPU's vector width. Both dimensions are padded.

    codes:  [out / block, in, block / 2] bytes. The two nibbles of a byte belong to rows `distance` apart.
    scales: [groups, out, 2] bfloat16 bits: the scale, and the offset in `value = (code - 8) * scale + offset`.
            With float32 scales, their exact bits follow as [groups, out, 2] more, which only `unpack` reads.
    zeros:  one spare byte. An offset is a multiple of its scale, so the zero point can be read back exactly.
    """

    block: int
    distance: int

    @property
    def name(self) -> str:
        return f"int4-{self.block}-{self.distance}"

    def pack(self, weight: Encoded) -> list[Tensor]:
        rows, columns = weight.shape
        codes = pad_to(unpack(weight.parts["codes"], 4, columns), weight.spec.group or 1)
        codes = pad(codes, (0, 0, 0, -rows % self.block))
        pairs = codes.view(-1, self.block // 2 // self.distance, 2, self.distance, codes.shape[1])
        packed = (pairs[:, :, 0] | pairs[:, :, 1] << 4).flatten(1, 2).transpose(1, 2).contiguous()
        scale, zero = scales.read(weight.parts, weight.spec)
        assert zero is not None
        affine = torch.stack((scale, (MIDDLE - zero) * scale), 2).bfloat16()
        affine = affine.view(torch.int16)
        if weight.spec.format.scale == "float32":
            affine = torch.cat((affine, scale.contiguous()[..., None].view(torch.int16)), 1)
        affine = pad(affine.transpose(0, 1), (0, 0, 0, -rows % self.block)).contiguous()
        return [packed, affine, packed.new_zeros(1)] if weight.spec.zero_point else [packed, affine]

    def unpack(self, parts: Sequence[Tensor], spec: Spec, shape: Shape, rows: Tensor | None = None) -> Encoded:
        packed, columns = parts[0], shape[1]
        rows = torch.arange(shape[0], device=packed.device) if rows is None else rows
        codes = packed.new_empty((len(rows), (columns + 1) // 2))
        for chunk in row_chunks(len(rows), columns, packed.device):
            block, inside = rows[chunk] // self.block, rows[chunk] % self.block
            byte = inside // (2 * self.distance) * self.distance + inside % self.distance
            shift = (inside // self.distance % 2 * 4).to(torch.uint8)
            codes[chunk] = pack(packed[block, :columns, byte] >> shift[:, None] & 15, 4)
        table, groups = parts[1].transpose(0, 1)[rows], packed.shape[1] // (spec.group or 1)
        scale, offset = table[:, :groups].view(torch.bfloat16).unbind(2)
        exact = table[:, groups:].contiguous().view(torch.int32)[..., 0]
        stored = exact if spec.format.scale == "float32" else scale.contiguous().view(torch.int16)
        canonical = {"codes": codes, "scales": stored}
        if spec.zero_point:
            canonical["zeros"] = pack((MIDDLE - offset.float() / scale.float()).round().to(torch.uint8), 4)
        return Encoded(spec, (len(rows), columns), canonical)


LAYOUTS = (Interleaved(64, 32), Interleaved(32, 16), Interleaved(32, 1))
_LAYOUT = {"AVX512": LAYOUTS[0], "AVX2": LAYOUTS[1]}.get(torch.backends.cpu.get_cpu_capability(), LAYOUTS[2])


def _gemm(x: Tensor, parts: Sequence[Tensor], group: int) -> Tensor:
    codes, affine = parts[0], parts[1].view(torch.bfloat16)
    x = aligned_bfloat16(pad_to(x, group))
    if len(affine) * group > x.shape[1]:
        affine = affine[: len(affine) // 2]
    return aten.int4_weight_mm(x, codes.view(affine.shape[1], -1), group, affine)


def _bind(problem: Problem) -> Run:
    outputs, group = problem.shape[0], problem.scheme.weights.group or 0

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        y = _gemm(x, parts, group)
        return finish(y if y.shape[1] == outputs else y[:, :outputs].contiguous(), bias, x.dtype)

    return run


@functools.cache
def _layout_matches() -> bool:
    """PyTorch does not document the layout, so it is checked once against the operator itself."""
    values = torch.randint(0, 16, (128, 32), generator=torch.Generator().manual_seed(0), device="cpu").float()
    values[:, 0] = 15
    identity = torch.eye(32, dtype=torch.bfloat16, device="cpu")
    return torch.equal(_gemm(identity, _LAYOUT.pack(encode(values, "int4:g32")), 32).float(), values.t())


def _serves(scheme: Scheme) -> bool:
    weights = scheme.weights
    supported = weights.format.is_among([UINT4], FLOAT_SCALES) and weights.cover in ("g32", "g64", "g128")
    return supported and not weights.sparse and not scheme.dynamic


KERNEL = Kernel(
    name="cpu_int4",
    device="cpu",
    serves=_serves,
    refusal=lambda _: None if _layout_matches() else "this PyTorch build packs int4 in an unknown layout",
    bind=_bind,
    layout=_LAYOUT,
    rounding=BFLOAT16_ROUNDING,
)
