"""The GEMMs of a training step: on cuBLAS where the GPU has FP8 tensor cores, and in float32 elsewhere."""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from thinbit.compat.aten import scaled_mm
from thinbit.kernels.allocation import empty
from thinbit.kernels.quantize.training_operands import Operand
from thinbit.kernels.quantize.training_reference import unscaled
from thinbit.kernels.training_backend import why_emulated, why_scaled_afterwards

FAST_ACCUM_MAX_K = 16384
"""Up to this K, the 14-bit accumulators of FP8 tensor cores lose far less than quantizing the operands does."""


def gemm(
    a: Operand, b: Operand, shape: tuple[int, int], dtype: torch.dtype, bias: Tensor | None = None, *, fast_accum: bool
) -> Tensor:
    """a @ b.T + bias, without the padding. Call it outside autocast."""
    if not (a.values.numel() and b.values.numel()):
        return a.values.new_zeros(shape, dtype=dtype)
    device, fused_bias = a.values.device, None
    if bias is not None and dtype == torch.bfloat16 and not why_emulated(device) and _scales_fit(a, b, dtype):
        fused_bias = pad(bias.to(dtype), (0, len(b.values) - len(bias)))
    y = _padded_gemm(a, b, dtype, fused_bias, fast_accum and a.values.shape[1] <= FAST_ACCUM_MAX_K)
    if y.shape != shape:
        y = y[: shape[0], : shape[1]].contiguous()
    if bias is not None and fused_bias is None:
        y = y + bias
    return y if y.dtype == dtype else y.to(dtype)


def float_gemm(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in at least float32, whatever their dtype."""
    if a.element_size() > 2:
        return a @ b
    return a.float() @ b.float() if why_emulated(a.device) else torch.mm(a, b, out_dtype=torch.float32)


def add_float_gemm(total: Tensor, a: Tensor, b: Tensor, *, first: bool) -> None:
    """total += a @ b in float32. If this is the `first` term, what `total` held is not read."""
    if a.element_size() == 2 and not why_emulated(a.device):
        torch.addmm(total, a, b, out_dtype=torch.float32, beta=int(not first), out=total)
    else:
        total.addmm_(a.float(), b.float(), beta=int(not first))


def _scales_fit(a: Operand, b: Operand, dtype: torch.dtype) -> bool:
    """Whether the GEMM itself can apply the scales. With row scales, scaled_mm gives only bfloat16."""
    if a.scales.numel() <= 1 and b.scales.numel() <= 1:
        return True
    return dtype == torch.bfloat16 and not why_scaled_afterwards(a.values.device)


def _padded_gemm(a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None, fast_accum: bool) -> Tensor:
    scale_a, scale_b = a.scales[:, None], b.scales[None]
    if why_emulated(a.values.device):
        y = unscaled(a) @ unscaled(b).t()
    elif a.values.dtype == torch.bfloat16:
        y = linear(a.values, b.values, bias) if dtype == torch.bfloat16 else float_gemm(a.values, b.values.t())
    elif _scales_fit(a, b, dtype):
        out_dtype = dtype if dtype.itemsize == 2 else torch.float32
        if scale_a.numel() > 1:  # cuBLAS takes row scales on both sides or on neither
            scale_b = scale_b.expand(1, len(b.values)).contiguous()
        y = empty(a.values, (len(a.values), len(b.values)), out_dtype)
        return scaled_mm(a.values, b.values.t(), scale_a, scale_b, bias, None, out_dtype, fast_accum, out=y)
    else:
        one = scale_a.new_ones((1, 1))
        y = scaled_mm(a.values, b.values.t(), one, one, out_dtype=torch.float32, use_fast_accum=fast_accum)
    return y.mul_(scale_a).mul_(scale_b) if scale_a.numel() else y
