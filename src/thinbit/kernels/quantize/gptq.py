"""GPTQ's inner loop: quantizing a tile of a weight's columns in turn, each updated for the earlier ones' errors."""

from typing import Any

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.formats.elements import Element, round_to_grid
from thinbit.kernels.jit import host
from thinbit.kernels.jit.program import Program, array
from thinbit.kernels.probes import why_no_triton

TASK_ROWS = 128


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
    if targets.is_cpu and host.missing_tool() is None:
        _on_cpu(element, kept, targets=targets, lower=lower, columns=columns, errors=errors, scale=scale, zero=zero)
    elif targets.is_cuda and why_no_triton(targets.device) is None:
        from thinbit.kernels.quantize.gptq_triton import launch

        with torch.cuda.device(targets.device):
            launch(targets, lower, columns, errors, scale, zero, kept, element=element)
    else:
        in_torch(targets, lower, columns, errors, element, scale, zero, kept)


def in_torch(
    targets: Tensor,
    lower: Tensor,
    columns: Tensor,
    errors: Tensor,
    element: Element,
    scale: Tensor,
    zero: Tensor | None,
    kept: Tensor | None,
) -> None:
    for j, target in enumerate(targets):
        updated = target.addmv(errors[:j].t(), lower[j, :j])
        steps = round_to_grid(updated.div_(scale[j]), element, None if zero is None else zero[j])
        torch.addcmul(columns[j], steps if kept is None else steps.mul_(kept[j]), scale[j], value=-1, out=errors[j])


def _on_cpu(element: Element, kept: Tensor | None, *, errors: Tensor, **inputs: Tensor | None) -> None:
    (count, rows), program = errors.shape, Program()
    inputs = {name: None if each is None else each.float().contiguous() for name, each in inputs.items()}
    fields: dict[str, Any] = {name: array(each) for name, each in inputs.items()}
    fields |= {"errors": array(errors), "kept": kept, "count": count, "rows": rows, "task_rows": TASK_ROWS}
    fields |= {"largest": element.largest, "mantissa_bits": element.mantissa_bits}
    fields["smallest_normal"] = 0 if element.is_integer else 2.0**element.min_exponent
    program.add(host.library("quantize/gptq.c")["quantize_columns"], cdiv(rows, TASK_ROWS), **fields)
    program.run()
