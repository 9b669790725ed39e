"""fp8 times fp8 through PyTorch's cuBLASLt and CUTLASS GEMMs. Our own kernel quantizes the activations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from thinbit.compat import aten
from thinbit.kernels.gemm.kernel import Problem, Run
from thinbit.kernels.gemm.triton.activations import quantizer


def bind(problem: Problem) -> Run:
    scheme = problem.scheme
    quantize = quantizer(scheme.activations, problem.shape[1])
    by_row, fast = scheme.activations.cover == "row", scheme.accumulation == "fast"

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        codes, scales = quantize(x)
        return aten.scaled_mm(
            codes.view(torch.float8_e4m3fn),
            parts[0].view(torch.float8_e4m3fn).t(),
            scales if by_row else scales[:1],
            parts[1].view(torch.float32).view(1, -1),
            bias=bias,
            out_dtype=x.dtype,
            use_fast_accum=fast,
        )

    return run
