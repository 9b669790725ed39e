"""Launching the 8-bit products that end as hopper/by_image.cuh says. x is codes, as [images, tokens, inputs]."""

import functools
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from thinbit.kernels.denoising.plain import Operand, Rounded
from thinbit.kernels.gemm.kernel import Problem
from thinbit.kernels.gemm.sm90.bind import tiling_for
from thinbit.kernels.gemm.sm90.product import aligned_parts, arguments, weight_fields
from thinbit.kernels.gemm.sm90.recipes import ImageEnding, Tiling, recipe_for
from thinbit.kernels.jit.launch import address, load, strided_map, tensor_map

ENDING = struct.Struct("4Q2i")
"""The last fields of `Arguments` in arguments.cuh."""


class ImageProduct:
    """The rows of every tensor start on 16 bytes."""

    def __init__(self, problem: Problem, tiling: Tiling, ending: ImageEnding) -> None:
        self.outputs, self.inputs = problem.shape
        self.recipe, self.tiling = recipe_for(problem.scheme, problem.dtype), tiling
        source = self.recipe.source(tiling, self.outputs, by_image=ending)
        assert source is not None
        self.function = load(source, problem.device, arguments(1))

    def add(self, x: Operand, parts: Sequence[Tensor], bias: Tensor | None, to: Tensor, gate: Tensor | None) -> None:
        """to += gate * y, for a gate of [images, outputs]."""
        parts = aligned_parts(self.recipe, parts)
        gate_fields = (0, 0) if gate is None else (gate.data_ptr(), gate.stride(0))
        self._launch(x, weight_fields(self.recipe, self.outputs, parts, bias), to, (0, 0, 0, *gate_fields))

    def activate(self, x: Operand, parts: Sequence[Tensor], bias: Tensor | None, into: Rounded) -> None:
        """Stores gelu(y). The weight's map is that of `copy_box_even_rows_first`."""
        parts = aligned_parts(self.recipe, parts)
        width, (_, *rest) = parts[0].shape[1], weight_fields(self.recipe, self.outputs, parts, bias)
        sizes, strides = (width, 8, 2, self.outputs // 16), (2 * width, width, 16 * width)
        codes = strided_map(parts[0].data_ptr(), 1, sizes, strides, (128, 8, 2, 4), swizzled=True)
        self._launch(x, (codes, *rest), into.codes, (*map(address, into.fields()), 0, 0))

    def _launch(self, x: Operand, weight: Sequence[bytes | int], y: Tensor, ending: Sequence[int]) -> None:
        (images, tokens, columns), outputs, tiling = x.values.shape, self.outputs, self.tiling
        jobs = images * -(-tokens // tiling.block_m) * -(-outputs // (tiling.block_n * tiling.crew))
        sizes, strides, box = (outputs, tokens, images), (y.stride(1), y.stride(0)), (64, tiling.box_rows, 1)
        self.function(
            min(jobs, self.function.resident_clusters) * tiling.crew,
            tensor_map(x.values.data_ptr(), images * tokens, columns, 1, tiling.block_m),
            strided_map(y.data_ptr(), y.element_size(), sizes, strides, box, swizzled=True),
            *weight,
            *(0, address(x.scales), 0, 0, 0, 0),
            *(images * tokens, self.inputs, outputs, outputs, tiling.eager, 0, 0.0, ENDING.pack(*ending, tokens)),
        )


@functools.lru_cache(1024)
def image_product(problem: Problem, ending: ImageEnding, images: int, tokens: int) -> ImageProduct | None:
    """None where the plain product suits the size better. Also for adding in float16, which has to saturate."""
    recipe, outputs = recipe_for(problem.scheme, problem.dtype), problem.shape[0]
    able = problem.dtype == torch.bfloat16 if ending == "adds" else recipe.is_dense_by_row and outputs % 16 == 0
    tiling = tiling_for(problem, images * tokens, images=images)
    suits = tiling.stores_boxes(outputs) and tokens >= tiling.block_m
    return ImageProduct(problem, tiling, ending) if able and suits else None
