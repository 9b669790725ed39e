"""The statistics of a layer's input: its Hessian (the sum of x x' over tokens), and its outlier channels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinbit.arithmetic import cdiv

MAX_TOKEN_WEIGHT = 4.0
"""No token's squared norm counts as more than this many median ones. A language model's first can be a million."""
MAX_IMPORTANCE = 64.0
"""The same for a token that is weighted by its gradient."""
BAND = 384
"""Only the upper triangle is accumulated, in bands of at least this many rows."""
DAMPING = 1e-3
"""This share of the mean diagonal is added to the diagonal, so that the weights of idle channels move little."""
SHRINKAGE = 0.6
"""Each diagonal entry also grows by this share of itself, times sqrt(channels / tokens): less data, more damping."""
OUTLIERS = 4
"""How many of a token's largest values count as outliers: one for each 64 channels, up to this many."""
MAX_OUTLIER_RATIO = 1e4
"""No outlier counts as more than this many times the rms of the rest of its token."""


@dataclass(frozen=True)
class Cholesky:
    """The damped Hessian as L' D L, with its columns in `order`, L = `lower` and D = diag(`pivots`).

    A weight row's error e costs the sum over j of `pivots[j] * (e[j] + lower[j, :j] @ e[:j]) ** 2`. So GPTQ quantizes
    column j from its value plus `lower[j, :j] @ e[:j]`.
    """

    order: Tensor
    lower: Tensor
    pivots: Tensor
    diagonal: Tensor
    """Of the damped Hessian, in the layer's own order."""

    def unpermute(self, ordered: Tensor) -> Tensor:
        """Puts the first dimension back into the layer's own order."""
        return torch.empty_like(ordered).index_copy_(0, self.order, ordered)

    def scaled(self, scales: Tensor) -> Self:
        """For the input divided by `scales`, and the weight's columns multiplied by them."""
        scales = pad(scales, (0, len(self.order) - len(scales)), value=1.0)
        ordered = scales[self.order]
        lower = (self.lower * ordered[:, None]).div_(ordered)
        pivots = self.pivots / ordered.square()
        return replace(self, lower=lower, pivots=pivots, diagonal=self.diagonal / scales.square())


def median_of_nonzero(values: Tensor) -> Tensor:
    """NaN if all are zero."""
    return values.masked_fill(values == 0, torch.nan).nanmedian()


class Hessian:
    """Layers that read the same input share one."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.width = width
        self._upper = torch.zeros((width, width), dtype=torch.float32, device=device)
        self._outliers = self._upper.new_zeros(width)
        self.tokens = 0

    @classmethod
    def identity(cls, width: int, device: torch.device) -> Self:
        result = cls(width, device)
        result._upper.diagonal().fill_(1)
        return result

    def add(
        self, x: Tensor, weights: Tensor | None = None, *, limit: float = MAX_TOKEN_WEIGHT, outliers: bool = True
    ) -> None:
        """`x` is [tokens, width]. Each token's squared norm is cut to `limit` median ones, and then gets its weight."""
        if not len(x):
            return
        x = x.to(self._upper)
        norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        factors = (median_of_nonzero(norms) * limit**0.5 / norms).nan_to_num_(1.0, 1.0).clamp_(max=1)
        x = x * (factors if weights is None else factors * weights.to(x).sqrt()[:, None])
        step = max(BAND, cdiv(x.shape[1], 512) * 64)
        with torch.autocast(x.device.type, enabled=False):
            for start in range(0, x.shape[1], step):
                self._upper[start : start + step, start:].addmm_(x[:, start : start + step].t(), x[:, start:])
        if outliers:
            self._add_outliers(x.square_())
        self.tokens += len(x)

    def add_by_importance(self, x: Tensor, importance: Tensor) -> None:
        """With each token's squared gradient, which tells what a large input is really worth."""
        self.add(x.to(self._upper) * importance.to(self._upper).sqrt()[:, None], limit=MAX_IMPORTANCE)

    def add_prior(self, prior: Self, tokens: int) -> None:
        """Counts as so many more tokens, of the same mean size as those that it has."""
        size = 1.0 if self.is_zero else self._upper.trace() * (tokens / self.tokens)
        self._upper += prior._upper * (size / prior._upper.trace())
        self.tokens += tokens

    def _add_outliers(self, squares: Tensor) -> None:
        values, channels = squares.topk(min(OUTLIERS, squares.shape[1] // 64), dim=1)
        rest = squares.scatter_(1, channels, 0).mean(1, keepdim=True)
        # Where the rest are all zero, they have nothing to lose.
        ratios = (values / rest).nan_to_num_(0.0, 0.0).clamp_(max=MAX_OUTLIER_RATIO**2)
        self._outliers += squares.zero_().scatter_(1, channels, ratios).sum(0)

    @property
    def outliers(self) -> Tensor:
        """For each channel, the mean over tokens of (value / rms of the rest) ** 2, or of 0 where it is no outlier."""
        return self._outliers / self.tokens

    @property
    def is_finite(self) -> bool:
        return bool(self._upper.diagonal().isfinite().all())

    @property
    def is_zero(self) -> bool:
        return not self._upper.diagonal().any()

    def cholesky(
        self,
        *,
        together: int = 1,
        damping: float = DAMPING,
        shrinkage: float = SHRINKAGE,
        ordering: Callable[[Tensor], Tensor] | None = None,
    ) -> Cholesky:
        """In act-order: the columns with the largest diagonal come first, while many are left to absorb their error.

        Runs of `together` columns stay neighbours, and the width is padded to a multiple of that. `ordering` makes
        another order from the diagonal.
        """
        width = len(self._upper)
        matrix = self._upper.triu().div_(self._upper.diagonal().amax())
        matrix += matrix.triu(1).t()
        if missing := -width % together:
            matrix = pad(matrix, (0, missing, 0, missing))
        diagonal = matrix.diagonal()
        shrinkage = min(shrinkage * (width / self.tokens) ** 0.5, 10.0)
        diagonal += diagonal * shrinkage + diagonal.mean() * damping
        diagonal = diagonal.clone()
        sums = diagonal.view(-1, together).sum(1)
        runs = ordering(sums) if ordering else sums.argsort(descending=True, stable=True)
        order = (runs[:, None] * together + torch.arange(together, device=runs.device)).flatten()
        # Factoring in reverse order gives L' D L directly, so the Hessian is never inverted.
        reverse = order.flip(0)
        matrix = matrix[reverse[:, None], reverse]
        factor, failed = torch.linalg.cholesky_ex(matrix)
        while failed:  # from float32 rounding, with very many tokens. It ends once the diagonal dominates
            matrix.diagonal().mul_(1.25)
            factor, failed = torch.linalg.cholesky_ex(matrix)
        del matrix
        roots = factor.diagonal().flip(0)
        return Cholesky(order, factor.t().flip(0, 1).div_(roots[:, None]).contiguous(), roots.square(), diagonal)
