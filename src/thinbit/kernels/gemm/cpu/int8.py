"""int8 weights times float activations. Bound by reading the weight at one row, and by arithmetic past a few."""

from collections.abc import Sequence

import torch
from torch import Tensor

from thinbit.compat import aten
from thinbit.kernels.gemm.cpu import BFLOAT16_ROUNDING, aligned_bfloat16, finish, is_int8_weight_only
from thinbit.kernels.gemm.kernel import Kernel, Problem, Run


def _bind(problem: Problem) -> Run:
    outputs = problem.shape[0]
    per_tensor = problem.scheme.weights.cover == "tensor"

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        codes, scales = parts
        if codes.data_ptr() % 16:  # a view into a mapped file
            codes = codes.clone()
        scales = scales.view(torch.float32).bfloat16().view(-1)
        if per_tensor:
            scales = scales.repeat(outputs)
        return finish(aten.int8_weight_mm(aligned_bfloat16(x), codes.view(torch.int8), scales), bias, x.dtype)

    return run


KERNEL = Kernel(
    name="cpu_int8",
    device="cpu",
    serves=is_int8_weight_only,
    # The operator does not check this: it reads past the end of each row.
    refusal=lambda problem: "in_features must be a multiple of 16" if problem.shape[1] % 16 else None,
    bind=_bind,
    default_rows=64,
    timed_rows=512,
    rounding=BFLOAT16_ROUNDING,
)
