"""What calibration learns about a layer's input: the sum of x x' over tokens, its Cholesky factor, and its peaks."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

LOUDEST = 4.0
"""No token counts as more than this many median ones. A language model's first can be a million times as loud."""
BAND = 384
"""The fewest columns in a band of the upper triangle, which is all that is summed."""
SHRINKAGE = 0.6
"""Added to the diagonal, as a share of it, when there are as many tokens as channels. More tokens need less."""
FLOOR = 1e-3
"""Of the mean diagonal. It keeps the weights of a channel that calibration never saw close to what they were."""
PEAKS = 4
"""How many of a token's values are its peaks, in a layer with 64 channels or more for each."""
HIGHEST = 1e4
"""No peak counts as more than this many times the rest of its token."""


@dataclass(frozen=True)
class Factor:
    """A row's error e costs the sum over j of `costs[j] * (e[j] + carry[j, :j] @ e[:j]) ** 2`, with columns in `order`.

    So column j is best rounded from its value plus `carry[j, :j] @ e[:j]`.
    """

    order: Tensor
    carry: Tensor
    costs: Tensor
    energy: Tensor
    """The damped diagonal, in the layer's own order."""

    def in_place(self, ordered: Tensor) -> Tensor:
        """Puts the first dimension back into the layer's own order."""
        return torch.empty_like(ordered).index_copy_(0, self.order, ordered)

    def scaled(self, scales: Tensor) -> Self:
        """For the input divided by `scales`, and the weight's columns multiplied by them."""
        scales = pad(scales, (0, len(self.order) - len(scales)), value=1.0)
        ordered = scales[self.order]
        carry = (self.carry * ordered[:, None]).div_(ordered)
        return replace(self, carry=carry, costs=self.costs / ordered.square(), energy=self.energy / scales.square())


class Moments:
    """Layers that read the same input share one."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.total = torch.zeros((width, width), dtype=torch.float32, device=device)
        self._peaks = self.total.new_zeros(width)
        self.tokens = 0

    def add(self, x: Tensor) -> None:
        """`x` is [tokens, width]."""
        if not len(x):
            return
        x = x.to(self.total)
        norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        typical = norms.masked_fill(norms == 0, torch.nan).nanmedian()
        x = x * (typical * LOUDEST**0.5 / norms).nan_to_num_(1.0, 1.0).clamp_(max=1)
        step = max(BAND, -(-x.shape[1] // 512) * 64)
        with torch.autocast(x.device.type, enabled=False):
            for start in range(0, x.shape[1], step):
                self.total[start : start + step, start:].addmm_(x[:, start : start + step].t(), x[:, start:])
        self._add_peaks(x.square_())
        self.tokens += len(x)

    def _add_peaks(self, squares: Tensor) -> None:
        values, channels = squares.topk(min(PEAKS, squares.shape[1] // 64), dim=1)
        rest = squares.scatter_(1, channels, 0).mean(1, keepdim=True)
        heights = (values / rest).nan_to_num_(0.0, 0.0).clamp_(max=HIGHEST**2)  # a rest of zeros has nothing to lose
        self._peaks += squares.zero_().scatter_(1, channels, heights).sum(0)

    @property
    def peaks(self) -> Tensor:
        """Each channel's square over the mean square of the rest, where it is a peak, averaged over all tokens."""
        return self._peaks / self.tokens

    @property
    def finite(self) -> bool:
        return bool(self.total.diagonal().isfinite().all())

    @property
    def silent(self) -> bool:
        return not self.total.diagonal().any()

    def factor(self, *, together: int = 1, floor: float = FLOOR) -> Factor:
        """The loudest columns come first, while the most others are left to make up for their error.

        Runs of `together` columns stay neighbours, and the width is padded to a multiple of it.
        """
        width = len(self.total)
        matrix = self.total.triu().div_(self.total.diagonal().amax())
        matrix += matrix.triu(1).t()
        if missing := -width % together:
            matrix = pad(matrix, (0, missing, 0, missing))
        diagonal = matrix.diagonal()
        shrinkage = min(SHRINKAGE * (width / self.tokens) ** 0.5, 10.0)
        diagonal += diagonal * shrinkage + diagonal.mean() * floor
        energy = diagonal.clone()
        runs = energy.view(-1, together).sum(1).argsort(descending=True, stable=True)
        order = (runs[:, None] * together + torch.arange(together, device=runs.device)).flatten()
        backwards = order.flip(0)
        matrix = matrix[backwards[:, None], backwards]
        lower, failed = torch.linalg.cholesky_ex(matrix)
        while failed:  # float32's own rounding, with very many tokens. It ends once the diagonal dominates
            matrix.diagonal().mul_(1.25)
            lower, failed = torch.linalg.cholesky_ex(matrix)
        del matrix
        pivots = lower.diagonal().flip(0)
        return Factor(order, lower.t().flip(0, 1).div_(pivots[:, None]).contiguous(), pivots.square(), energy)
