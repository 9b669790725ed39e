"""The epilogues. Each is a record here, and a struct in the file of its name, which says what it computes."""

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.gemm.kernel import Epilogue

STORE = Epilogue("store")
NORM = Epilogue("norm", by_fragment=True, divides_by_rms=True)
SWIGLU = Epilogue("swiglu", by_fragment=True, divides_by_rms=True, paired=True)
GEGLU = Epilogue("geglu", by_fragment=True, divides_by_rms=True, paired=True)
RESIDUAL = Epilogue("residual", by_fragment=True)
GATED_ADD = Epilogue("gated_add", batched=True, dtypes=(torch.bfloat16,))  # TMA's float16 sum would not saturate
GELU_FP8 = Epilogue("gelu_fp8", batched=True, adjacent_outputs=True)


def squares_for(hidden: Tensor) -> Tensor:
    """Room for RESIDUAL's `squares`, as `squares_in_row` in operands.cuh counts it."""
    return hidden.new_empty((len(hidden), cdiv(hidden.shape[1], 64) * 4), dtype=torch.float32)
