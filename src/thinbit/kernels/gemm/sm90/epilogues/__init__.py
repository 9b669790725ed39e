"""The epilogues. Each is a record here, and a struct in the file of its name, which says what it computes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from thinbit.arithmetic import cdiv
from thinbit.kernels.gemm.kernel import Epilogue

STORE = Epilogue("store")
NORM = Epilogue("norm", by_fragment=True, divides_by_rms=True)
SWIGLU = Epilogue("swiglu", by_fragment=True, divides_by_rms=True, paired=True)
GEGLU = Epilogue("geglu", by_fragment=True, divides_by_rms=True, paired=True)
RESIDUAL = Epilogue("residual", by_fragment=True)
GATED_ADD = Epilogue("gated_add", batched=True, dtypes=(torch.bfloat16,))  # TMA's float16 sum would not saturate
GELU_FP8 = Epilogue("gelu_fp8", batched=True, adjacent_outputs=True)
ADD = Epilogue("add")
ACTIVATE = Epilogue("activate")
ACTIVATE_FP8 = Epilogue("activate_fp8", batched=True, adjacent_outputs=True)


class Activation(NamedTuple):
    """A function, and the fields of the struct in activation.cuh that computes it. None exceeds |x|."""

    function: Callable[[Tensor], Tensor]
    fields: dict[str, float]


def _activation(
    function: Callable[[Tensor], Tensor], linear: float, cubic: float = 0, quintic: float = 0
) -> Activation:
    return Activation(function, {"linear": linear, "cubic": cubic, "quintic": quintic})


ACTIVATIONS = {
    "gelu": _activation(functional.gelu, 0.797507884, 0.037005646, -0.000351516789),  # a fit, within 3e-5
    "gelu_tanh": _activation(partial(functional.gelu, approximate="tanh"), 0.7978845608, 0.0356774081),
    "quick_gelu": _activation(lambda x: x * torch.sigmoid(1.702 * x), 0.851),
    "silu": _activation(functional.silu, 0.5),
    "relu": _activation(functional.relu, 1e30),
}


def squares_for(hidden: Tensor) -> Tensor:
    """Room for RESIDUAL's `squares`, as `squares_in_row` in operands.cuh counts it."""
    return hidden.new_empty((len(hidden), cdiv(hidden.shape[1], 64) * 4), dtype=torch.float32)
