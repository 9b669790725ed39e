"""What a decoder does between its GEMMs: add_norm.cu and gated_activation.cu. Rows must start on 16 bytes."""

import functools
from typing import Any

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


def add_norm(
    hidden: Tensor,
    y: Tensor | None,
    norm: Norm | None,
    post_norm: Norm | None = None,
    factor: float = 1.0,
    scale: Tensor | None = None,
) -> Tensor:
    """hidden = (hidden + factor * post_norm(y)) * scale, in place. Returns its `norm`, or without one itself."""
    x = torch.empty_like(hidden) if norm else None
    kernel = load(add_norm_source(hidden.shape[1], hidden.dtype, post_norm=post_norm is not None), hidden.device)
    norms = {"norm": _fields(norm), "post_norm": _fields(post_norm)}
    kernel(len(hidden), hidden=hidden, y=y, scale=scale, x=x, factor=factor, **norms)
    return hidden if x is None else x


def _fields(norm: Norm | None) -> dict[str, Any]:
    if norm is None:
        return {"weight": None, "epsilon": 0.0, "offset": 0.0}
    return {"weight": norm.weight, "epsilon": norm.epsilon, "offset": norm.offset}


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
