"""LoRA's three kinds of GEMM in a training step, in plain torch. Their operands are rounded to bfloat16."""

from typing import NamedTuple

from torch import Tensor

from thinbit.kernels.quantize.training_operands import Operand
from thinbit.kernels.quantize.training_reference import random_bits, unscaled


class Dropout(NamedTuple):
    """Zeroes values of an adapter's input. The mask follows from the seed, so it is never stored."""

    probability: float = 0.0
    seed: Tensor | None = None

    @property
    def threshold(self) -> int:
        """A value is kept if its 24 random bits reach this."""
        return round(self.probability * 2**24)


def shrink(x: Operand, small: Tensor, factor: float, dropout: Dropout, out: Tensor, *, over_rows: bool) -> None:
    """out = factor * dropout(x) @ small, or with `over_rows`, its transpose @ small. x has no padding.

    `out` is float32, and either it or its transpose is contiguous.
    """
    values = _drop(unscaled(x), dropout) * (x.scales[:, None] if len(x.scales) else 1)
    out.copy_((values.t() if over_rows else values) @ small.bfloat16().float() * factor)


def expand(low_rank: Tensor, small: Tensor, dropout: Dropout, source: Tensor, target: Tensor) -> None:
    """target = source + dropout(low_rank @ small.T). The two may be one tensor."""
    target.copy_(source + _drop(low_rank.bfloat16().float() @ small.bfloat16().float().t(), dropout))


def _drop(values: Tensor, dropout: Dropout) -> Tensor:
    if dropout.seed is None:
        return values
    return values.where(random_bits(values, dropout.seed) >> 8 >= dropout.threshold, 0)
