"""CPU kernels: thinbit's own in C, and for a machine that cannot compile those, three on PyTorch's operators."""

import torch
from torch import Tensor

from thinbit.formats.elements import INT8
from thinbit.formats.schemes import Scheme
from thinbit.kernels.gemm.kernel import narrow

BFLOAT16_ROUNDING = "computes with bfloat16 activations, scales and results"


def is_int8_weight_only(scheme: Scheme) -> bool:
    return scheme.weights.is_rowwise(INT8) and not scheme.dynamic


def aligned_bfloat16(x: Tensor) -> Tensor:
    """The packed operators are 10 to 50 times slower on other dtypes, and fault on unaligned addresses."""
    if x.dtype != torch.bfloat16:
        return x.bfloat16()
    return x.clone() if x.data_ptr() % 64 else x


def finish(y: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The epilogue. It adds the bias in float32, so that it is not rounded to bfloat16."""
    if dtype != torch.bfloat16:
        y = y.float()
    return narrow(y if bias is None else y.add_(bias), dtype)
