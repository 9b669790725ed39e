"""GPTQ's inner loop: quantizing a tile of a weight's columns in turn, each updated for the earlier ones' errors."""

import torch
from torch import Tensor

from thinbit.formats.elements import Element, round_to_grid
from thinbit.kernels.gemm.triton.entries import missing_tool


def quantize_columns(
    targets: Tensor,
    lower: Tensor,
    columns: Tensor,
    errors: Tensor,
    element: Element,
    scale: Tensor,
    zero: Tensor | None,
    kept: Tensor | None,
) -> None:
    """Fills in `errors`: `columns` minus their quantized values, which are zero where `kept` is false.

    Column j is quantized from `targets[j] + lower[j, :j] @ errors[:j]`. All but `lower` are contiguous [columns, rows].
    """
    if targets.is_cuda and missing_tool() is None:
        from thinbit.kernels.quantize.gptq_triton import launch

        with torch.cuda.device(targets.device):
            launch(targets, lower, columns, errors, scale, zero, kept, element=element)
        return
    for j, target in enumerate(targets):
        updated = target.addmv(errors[:j].t(), lower[j, :j])
        steps = round_to_grid(updated.div_(scale[j]), element, None if zero is None else zero[j])
        torch.addcmul(columns[j], steps if kept is None else steps.mul_(kept[j]), scale[j], value=-1, out=errors[j])
