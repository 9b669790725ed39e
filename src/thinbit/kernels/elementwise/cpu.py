"""Adds decoder.c's operations to a program. Activations are float32 matrices with contiguous rows."""

from typing import Any, get_args

from torch import Tensor

from thinbit.kernels.elementwise.activation import Activation, Name
from thinbit.kernels.elementwise.norm import Norm
from thinbit.kernels.jit import host
from thinbit.kernels.jit.program import Program, array

FILE = "elementwise/decoder.c"


def norm_fields(norm: Norm | None) -> dict[str, Any]:
    if norm is None:
        return {"weight": array(None), "epsilon": 0.0, "offset": 0.0}
    return {"weight": array(norm.weight), "epsilon": norm.epsilon, "offset": norm.offset}


def add_norm(
    program: Program,
    hidden: Tensor,
    y: Tensor | None,
    norm: Norm | None,
    post_norm: Norm | None = None,
    factor: float = 1.0,
    scale: Tensor | None = None,
) -> Tensor:
    """hidden = (hidden + factor * post_norm(y)) * scale, in place. Returns its `norm`, or without one itself."""
    x = program.empty(*hidden.shape) if norm else None
    fields: dict[str, Any] = {"hidden": array(hidden), "y": array(y), "x": array(x), "scale": array(scale)}
    fields |= {"norm": norm_fields(norm), "post_norm": norm_fields(post_norm)}
    program.add(host.library(FILE)["add_norm"], len(hidden), factor=factor, size=hidden.shape[1], **fields)
    return hidden if x is None else x


def activate(program: Program, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    """Gate and up may also be what `Activation.split` makes of interleaved values."""
    y = program.empty(*gate.shape)
    fields: dict[str, Any] = {"gate": array(gate), "up": array(up), "y": array(y), "interleaved": gate.stride(1) == 2}
    fields |= {"kind": get_args(Name).index(activation.name), "alpha": activation.alpha, "limit": activation.limit}
    program.add(host.library(FILE)["activate"], len(y), size=y.shape[1], **fields)
    return y


def copy(
    program: Program, x: Tensor, y: Tensor, factor: float = 1.0, cap: float = 0.0, ids: Tensor | None = None
) -> Tensor:
    """y = x * factor, under any soft cap. x may be of 16 bits. The caller vouches for `ids`, which pick its rows."""
    function = host.library(FILE)["copy"]
    program.add(function, len(y), x=array(x), y=array(y), ids=ids, factor=factor, cap=cap, size=y.shape[1])
    return y
