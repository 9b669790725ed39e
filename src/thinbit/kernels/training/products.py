"""Products of a training step's operands, on cuBLAS where the GPU has FP8 tensor cores and in float32 elsewhere."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from thinbit.kernels.training.backend import accelerated
from thinbit.kernels.training.operands import Operand
from thinbit.kernels.training.plain import widen

FAST_DEPTH = 16384
"""Up to this many terms, the 14 bits that FP8 tensor cores keep of a sum lose far less than rounding the operands."""


def multiply(
    a: Operand, b: Operand, shape: tuple[int, int], dtype: torch.dtype, bias: Tensor | None = None, *, fast: bool
) -> Tensor:
    """a @ b.T + bias, without the padding. `fast` lets a short sum stay in the tensor core."""
    if not (a.values.numel() and b.values.numel()):
        return a.values.new_zeros(shape, dtype=dtype)
    fused_bias = None
    if bias is not None and dtype == torch.bfloat16 and accelerated(a.values):
        fused_bias, bias = pad(bias.to(dtype), (0, len(b.values) - len(bias))), None
    kind = a.values.device.type
    with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
        y = _product(a, b, dtype, fused_bias, fast and a.values.shape[1] <= FAST_DEPTH)
    y = y if y.shape == shape else y[: shape[0], : shape[1]].contiguous()
    y = y if bias is None else y + bias
    return y if y.dtype == dtype else y.to(dtype)


def float_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in at least float32, whatever their dtype."""
    if a.element_size() > 2:
        return a @ b
    return torch.mm(a, b, out_dtype=torch.float32) if accelerated(a) else a.float() @ b.float()


def _product(a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None, fast: bool) -> Tensor:
    narrow, left, right = dtype == torch.bfloat16, a.scales[:, None], b.scales[None]
    if not accelerated(a.values):
        y = widen(a) @ widen(b).t()
    elif a.values.dtype == torch.bfloat16:
        y = linear(a.values, b.values, bias) if narrow else float_product(a.values, b.values.t())
    elif narrow or left.numel() == 1:
        wanted = dtype if dtype.itemsize == 2 else torch.float32
        return torch._scaled_mm(a.values, b.values.t(), left, right, bias, out_dtype=wanted, use_fast_accum=fast)
    else:  # the product with row scales gives only bfloat16
        one = left.new_ones((1, 1))
        y = torch._scaled_mm(a.values, b.values.t(), one, one, out_dtype=torch.float32, use_fast_accum=fast)
    return y.mul_(left).mul_(right) if left.numel() else y
