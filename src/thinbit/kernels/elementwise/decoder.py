"""What a decoder does between its GEMMs: add_norm.cu and gated_activation.cu. Rows must start on 16 bytes."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.elementwise.activation import Activation
from thinbit.kernels.elementwise.norm import Norm
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source

MAX_COLUMNS = 1 << 15


@functools.cache
def add_norm_source(columns: int, dtype: torch.dtype, *, post_norm: bool = False) -> Source:
    threads = 32 * min(16, cdiv(columns, 256))
    constants = {"FLOAT16": dtype == torch.float16, "COLUMNS": columns, "POST_NORM": post_norm}
    return Source.of("elementwise/add_norm.cu", constants, threads=threads, beside_gemms=True)


class AddNorm(NamedTuple):
    """sum = (hidden + factor * post_norm(y)) * scale, and then its `norm`. Whatever is None is left out."""

    hidden: Tensor
    y: Tensor | None
    sum: Tensor
    norm: Norm | None
    post_norm: Norm | None
    factor: float
    scale: Tensor | None

    def fields(self) -> dict[str, Any]:
        """The struct in add_norm.cuh."""
        return self._asdict() | {"norm": _fields(self.norm), "post_norm": _fields(self.post_norm)}

    def run(self) -> Tensor:
        """Returns the norm, or without one the sum."""
        hidden, x = self.hidden, torch.empty_like(self.hidden) if self.norm else None
        source = add_norm_source(hidden.shape[1], hidden.dtype, post_norm=self.post_norm is not None)
        load(source, hidden.device)(len(hidden), add_norm=self.fields(), x=x)
        return self.sum if x is None else x


def add_norm(
    hidden: Tensor,
    y: Tensor | None,
    norm: Norm | None,
    post_norm: Norm | None = None,
    factor: float = 1.0,
    scale: Tensor | None = None,
) -> Tensor:
    """`AddNorm` in place."""
    return AddNorm(hidden, y, hidden, norm, post_norm, factor, scale).run()


def _fields(norm: Norm | None) -> dict[str, Any] | None:
    return None if norm is None else {"weight": norm.weight, "epsilon": norm.epsilon, "offset": norm.offset}


THREADS = 256


@functools.cache
def activation_source(activation: Activation, dtype: torch.dtype) -> Source:
    constants = {"FLOAT16": dtype == torch.float16, **activation.constants()}
    return Source.of("elementwise/gated_activation.cu", constants, threads=THREADS, beside_gemms=True)


def activate(
    activation: Activation, gate: Tensor, up: Tensor, bias: Tensor | None = None, experts: Tensor | None = None
) -> Tensor:
    """Each row first gets the `bias` of its expert, which is laid out as gate and up are before `Activation.split`."""
    out = gate.new_empty(gate.shape)
    vectors = out.numel() // 8
    sizes = {"vectors": vectors, "row_vectors": out.shape[1] // 8}
    sizes |= {"gate_stride": gate.stride(0) // 8, "up_stride": up.stride(0) // 8}
    kernel = load(activation_source(activation, out.dtype), out.device)
    kernel(cdiv(vectors, THREADS), gate=gate, up=up, bias=bias, experts=experts, out=out, **sizes)
    return out
