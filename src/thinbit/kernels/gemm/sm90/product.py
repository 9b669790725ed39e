"""Launching a product for one weight shape in one tiling."""

import functools
import struct
from collections.abc import Sequence

from torch import Tensor

from thinbit.kernels.gemm.kernel import Problem
from thinbit.kernels.gemm.sm90.recipes import Recipe, Tiling
from thinbit.kernels.jit.launch import MAP_BYTES, address, aligned, load, tensor_map

NO_MAP = bytes(MAP_BYTES)


@functools.cache
def arguments(weights: int) -> struct.Struct:
    """`Arguments` in arguments.cuh."""
    return struct.Struct(f"{MAP_BYTES}s" * 2 + f"{MAP_BYTES}s{MAP_BYTES}s3Q2i32x" * weights + "6Q4i2hf56s")


def weight_fields(
    recipe: Recipe, outputs: int, parts: Sequence[Tensor], bias: Tensor | None
) -> tuple[bytes | int, ...]:
    """`Weight` in arguments.cuh. A float weight is its only part."""
    codes, positions, scales = parts[0], parts[-1], parts[len(parts) > 1]
    tiled, sparse, start = recipe.instruction.w_in_registers, recipe.instruction.sparse, codes.data_ptr()
    return (
        NO_MAP if tiled else tensor_map(start, outputs, codes.nbytes // outputs, 1, 64),
        tensor_map(positions.data_ptr(), outputs, positions.shape[1], 1, 64, 32) if sparse else NO_MAP,
        start,
        scales.data_ptr(),
        address(bias),
        outputs,
        scales.numel() > 1,
    )


def aligned_parts(recipe: Recipe, parts: Sequence[Tensor]) -> list[Tensor]:
    """As `weight_fields` needs them."""
    parts = [aligned(parts[0]), *parts[1:]]
    if recipe.instruction.sparse:
        parts[-1] = aligned(parts[-1])
    return parts


class Product:
    def __init__(self, problem: Problem, recipe: Recipe, tiling: Tiling) -> None:
        self.outputs, self.inputs = problem.shape
        self.dtype, self.recipe, self.tiling = problem.dtype, recipe, tiling
        self.boxed, source = tiling.stores_boxes(self.outputs), recipe.source(tiling, self.outputs)
        assert source is not None
        self.function = load(source, problem.device, arguments(1))
        self.across = -(-self.outputs // (tiling.block_n * tiling.crew))
        self.most_clusters = self.function.resident_clusters if tiling.split == 1 else 1 << 31

    def __call__(self, x: Tensor, x_scales: Tensor | None, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        """`x` is contiguous, and it and its rows start on 16 bytes. Columns past the weight's must be zero."""
        (rows, columns), outputs, tiling = x.shape, self.outputs, self.tiling
        y, parts = x.new_empty((rows, outputs), dtype=self.dtype), aligned_parts(self.recipe, parts)
        clusters = min(-(-rows // tiling.block_m) * self.across, self.most_clusters)
        self.function(
            clusters * tiling.split * tiling.crew,
            tensor_map(x.data_ptr(), rows, columns, x.element_size(), min(rows, tiling.block_m)),
            tensor_map(y.data_ptr(), rows, outputs, 2, tiling.box_rows) if self.boxed else NO_MAP,
            *weight_fields(self.recipe, outputs, parts, bias),
            *(0, address(x_scales), y.data_ptr(), 0, 0, 0),
            *(rows, self.inputs, outputs, outputs, tiling.eager, 0, 0.0, b""),
        )
        return y
