"""A residual add, its norm, and the quantization of that for an 8-bit GEMM, in one kernel."""

import functools

import torch
from torch import Tensor

from thinbit.arithmetic import round_up
from thinbit.formats.schemes import Spec, for_activations
from thinbit.kernels.elementwise.decoder import AddNorm, add_norm_source
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source
from thinbit.kernels.quantize.run import PADDED_ROWS, element_constants


@functools.cache
def source(spec: Spec, columns: int, dtype: torch.dtype, *, post_norm: bool) -> Source:
    constants = element_constants(dtype, spec) | {"GROUP": spec.group or 0, "COLUMNS": columns, "POST_NORM": post_norm}
    threads = add_norm_source(columns, dtype).threads
    return Source.of("quantize/add_norm_quantize.cu", constants, threads=threads, beside_gemms=True)


def add_norm_quantize(operation: AddNorm, activations: Spec) -> tuple[Tensor, Tensor, Tensor]:
    """The norm, and its codes and scales as `activation_quantizer` lays them out. No scale covers more than a row."""
    hidden, spec = operation.hidden, for_activations(activations)
    rows, columns = hidden.shape
    x, codes = torch.empty_like(hidden), torch.empty_like(hidden, dtype=torch.uint8)
    padded_rows = round_up(rows, PADDED_ROWS)
    scales = hidden.new_empty((columns // spec.group, padded_rows) if spec.group else (rows,), dtype=torch.float32)
    kernel = load(source(spec, columns, hidden.dtype, post_norm=operation.post_norm is not None), hidden.device)
    kernel(rows, add_norm=operation.fields(), x=x, codes=codes, scales=scales, padded_rows=padded_rows)
    return x, codes, scales
