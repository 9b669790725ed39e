"""Rounding a tile of a weight's columns in turn, each after adding what the earlier ones carry into it."""

import functools

import torch
from torch import Tensor

from thinbit.formats.elements import Element, snap
from thinbit.kernels.gemm.triton.entries import missing_tool

TILE = 32


def round_columns(
    targets: Tensor,
    carry: Tensor,
    columns: Tensor,
    errors: Tensor,
    element: Element,
    scale: Tensor,
    zero: Tensor | None,
    kept: Tensor | None,
) -> None:
    """Fills in `errors`: `columns` less their rounded values, which are zero where `kept` is false.

    Column j is rounded from `targets[j] + carry[j, :j] @ errors[:j]`. All but `carry` are contiguous [columns, rows].
    """
    if targets.is_cuda and _has_triton():
        from thinbit.kernels.quantize.gptq_triton import launch

        with torch.cuda.device(targets.device):
            launch(targets, carry, columns, errors, element, scale, zero, kept)
        return
    for j, target in enumerate(targets):
        steps = snap(
            target.addmv(errors[:j].t(), carry[j, :j]).div_(scale[j]), element, None if zero is None else zero[j]
        )
        torch.addcmul(columns[j], steps if kept is None else steps.mul_(kept[j]), scale[j], value=-1, out=errors[j])


@functools.cache
def _has_triton() -> bool:
    return missing_tool() is None
