"""The two kernels that run on every device. Both dequantize the weight on each call, so they are slower than float."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from thinbit.formats.encoded import row_chunks
from thinbit.formats.encoding import encode_activations
from thinbit.kernels.gemm.kernel import CANONICAL, Kernel, Problem, Run, narrow
from thinbit.kernels.quantize.dispatch import dequantize


def _bind_reference(problem: Problem) -> Run:
    """Defines every scheme's result: both operands are quantized, then multiplied in float32."""
    scheme = problem.scheme

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        weight = CANONICAL.unpack(parts, scheme.weights, problem.shape)
        activations = encode_activations(x, scheme.activations).decode() if scheme.dynamic else x.float()
        y = x.new_empty((len(x), problem.shape[0]))
        for chunk in row_chunks(*problem.shape, x.device):
            result = linear(activations, weight.take(chunk).decode(), None if bias is None else bias[chunk].float())
            y[:, chunk] = narrow(result, x.dtype)
        return y

    return run


def _bind_dequantized(problem: Problem) -> Run:
    """What a float layer would compute with the dequantized weight. With many rows, dequantizing costs little."""

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return linear(x, dequantize(CANONICAL.unpack(parts, problem.scheme.weights, problem.shape), x.dtype), bias)

    return run


def _refuse_dequantized(problem: Problem) -> str | None:
    if problem.dtype == torch.float16 and problem.device.type == "cpu":
        return "float16 GEMMs are slower than float32 ones on most CPUs"
    return None


# Both are built on `formats`, so they run every format that it can describe.
REFERENCE = Kernel(name="reference", serves=lambda _: True, bind=_bind_reference)
DEQUANTIZED = Kernel(
    name="decoded", serves=lambda scheme: not scheme.dynamic, bind=_bind_dequantized, refusal=_refuse_dequantized
)
