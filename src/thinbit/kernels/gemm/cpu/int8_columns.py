"""A layout of int8 weights that no kernel reads. Models that were stored with `torch.save` may be in it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinbit.arithmetic import cdiv
from thinbit.formats.encoded import Encoded
from thinbit.formats.schemes import Spec
from thinbit.kernels.gemm.kernel import Shape

WIDEST = 192
TRAILER = (1.0, -128.0)


def _strips(outputs: int) -> tuple[int, int]:
    """How many strips, and how wide. Their number is even."""
    count = cdiv(outputs, 2 * WIDEST) * 2
    return count, cdiv(outputs, 16 * count) * 16


@dataclass(frozen=True)
class Columns:
    """Rows of the weight are padded to whole strips.

    codes:  [strips x in, width + 8] bytes: a strip's column plus 128, then the float32 factor 1 and offset -128
    scales: [out] float32 bits
    """

    name: str = "int8-columns"

    def pack(self, weight: Encoded) -> list[Tensor]:
        (outputs, inputs), codes = weight.shape, weight.parts["codes"]
        strips, width = _strips(outputs)
        table = codes.new_empty((strips, inputs, width + 8))
        table[..., :width] = (pad(codes, (0, 0, 0, strips * width - outputs)) ^ 128).view(strips, width, inputs).mT
        table[..., width:] = codes.new_tensor(TRAILER, dtype=torch.float32).view(torch.uint8)
        return [table.flatten(0, 1), weight.parts["scales"].flatten().expand(outputs).clone()]

    def unpack(self, parts: Sequence[Tensor], spec: Spec, shape: Shape, rows: Tensor | None = None) -> Encoded:
        strips, width = _strips(shape[0])
        table, scales = parts[0].view(strips, shape[1], -1), parts[1][:, None]
        if rows is None:
            codes = table[..., :width].mT.flatten(0, 1)[: shape[0]].contiguous()
            scales = scales[:1] if spec.cover == "tensor" else scales
            return Encoded(spec, shape, {"codes": codes ^ 128, "scales": scales})
        chosen = {"codes": table[rows // width, :, rows % width] ^ 128, "scales": scales[rows]}
        return Encoded(spec.per_row(), (len(rows), shape[1]), chosen)


LAYOUT = Columns()
