"""Launching the products of a decoding step, which take its norms, SwiGLU and residuals in. See fused.cuh."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from thinbit.formats.schemes import Scheme
from thinbit.kernels.gemm.kernel import Problem
from thinbit.kernels.gemm.sm90.bind import input_cast
from thinbit.kernels.gemm.sm90.fused_tilings import fused_tiling
from thinbit.kernels.gemm.sm90.product import NO_MAP, arguments, weight_fields
from thinbit.kernels.gemm.sm90.recipes import Fusion, Tiling, recipe_for, widening_source
from thinbit.kernels.jit.launch import address, load, tensor_map


class Weight(NamedTuple):
    """Its tensors are contiguous, and start on 16 bytes."""

    outputs: int
    parts: Sequence[Tensor]
    bias: Tensor | None


class HalfNormed(NamedTuple):
    """A hidden state times a norm's gains. `squares` gives its rms; None means that it is already divided by that."""

    x: Tensor
    squares: Tensor | None = None
    epsilon: float = 0.0


def normed(scheme: Scheme, weights: Sequence[Weight], x: HalfNormed, out: Tensor) -> None:
    """The weights' products, side by side in `out`."""
    _launch(scheme, Fusion("normed", len(weights)), weights, x, out)


def gated(scheme: Scheme, weights: Sequence[Weight], x: HalfNormed) -> Tensor:
    """silu(gate) * up, from two weights, or from one whose halves are whole tiles."""
    out = x.x.new_empty((len(x.x), sum(weight.outputs for weight in weights) // 2))
    _launch(scheme, Fusion("gated", len(weights)), weights, x, out)
    return out


def add(scheme: Scheme, weight: Weight, x: Tensor, hidden: Tensor) -> None:
    """Adds the product to `hidden`."""
    _launch(scheme, Fusion("residual"), [weight], HalfNormed(x), hidden)


def add_and_half_norm(
    scheme: Scheme, weight: Weight, x: Tensor, hidden: Tensor, gains: Tensor, epsilon: float
) -> HalfNormed:
    """For bfloat16: until it is divided by its rms, the result may be too large for float16."""
    rows, width = hidden.shape
    squares, amplified = hidden.new_empty((rows, -(-width // 64) * 4), dtype=torch.float32), torch.empty_like(hidden)
    _launch(scheme, Fusion("residual"), [weight], HalfNormed(x, squares), hidden, gains, amplified)
    return HalfNormed(amplified, squares, epsilon)


def pick_rows(scheme: Scheme, parts: Sequence[Tensor], rows: Tensor, out: Tensor) -> None:
    """Of a weight in the tiled layout. The caller vouches for `rows`, which are int64."""
    function = load(widening_source(Scheme(scheme.weights), out.dtype, "pick_rows"), out.device)
    function(len(rows) * parts[0].shape[1], *map(address, (parts[0], parts[1], rows, out)), out.shape[1])


def _launch(
    scheme: Scheme,
    fusion: Fusion,
    weights: Sequence[Weight],
    x: HalfNormed,
    out: Tensor,
    gains: Tensor | None = None,
    amplified: Tensor | None = None,
) -> None:
    (rows, inputs), outputs = x.x.shape, sum(-(-weight.outputs // 64) * 64 for weight in weights)
    problem = Problem(scheme, (outputs, inputs), out.dtype, out.device)
    kernel = _kernel(problem, *fused_tiling(problem, fusion, rows))
    operand, x_scales = kernel.cast(x.x)
    kernel.function(
        -(-outputs // kernel.tiling.block_n) * kernel.tiling.split,
        tensor_map(operand.data_ptr(), rows, operand.shape[1], operand.element_size(), rows),
        NO_MAP,
        *(field for weight in weights for field in weight_fields(kernel.recipe, *weight)),
        *map(address, (operand, x_scales, out, x.squares, gains, amplified)),
        *(rows, inputs, outputs, out.stride(0), kernel.tiling.eager, kernel.tiling.flight, x.epsilon, b""),
    )


class _Kernel:
    def __init__(self, problem: Problem, fusion: Fusion, tiling: Tiling) -> None:
        scheme = problem.scheme
        self.tiling, self.recipe = tiling, recipe_for(scheme, problem.dtype)
        source = self.recipe.source(tiling, problem.shape[0], fusion)
        assert source is not None
        self.function = load(source, problem.device, arguments(fusion.weights))
        # Each row gets a scale of its own, as it would if its prompt ran alone.
        if scheme.activations.cover == "tensor":
            problem = replace(problem, scheme=replace(scheme, activations=replace(scheme.activations, cover="row")))
        self.cast = input_cast(problem)


_kernel = functools.cache(_Kernel)
