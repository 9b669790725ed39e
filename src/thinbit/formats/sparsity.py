"""2:4 sparsity: of every four neighbours in a row, the two largest in magnitude are kept."""

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.formats.packing import pack, pad_to, unpack


def kept_width(columns: int) -> int:
    return cdiv(columns, 4) * 2


def prune(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The kept values in their order, and their packed 2-bit positions. Of equal values the earlier stays."""
    fours = pad_to(matrix, 4).unflatten(1, (-1, 4))
    positions = fours.abs().argsort(dim=2, descending=True, stable=True)[..., :2].sort(dim=2).values
    return fours.gather(2, positions).flatten(1), pack(positions.flatten(1).to(torch.uint8), 2)


def spread(kept: Tensor, positions: Tensor, columns: int) -> Tensor:
    """Puts the kept values back among zeros."""
    pairs = kept.unflatten(1, (-1, 2))
    index = unpack(positions, 2, kept.shape[1]).unflatten(1, (-1, 2)).long()
    return torch.flatten(pairs.new_zeros((*pairs.shape[:2], 4)).scatter_(2, index, pairs), 1)[:, :columns]
