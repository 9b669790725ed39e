"""Launching a product for one weight shape in one tiling."""

import struct
from collections.abc import Sequence

from torch import Tensor

from thinbit.kernels.hopper.recipes import Recipe, Tiling
from thinbit.kernels.kernel import Problem
from thinbit.kernels.nvrtc.launch import MAP_BYTES, aligned, load, tensor_map

NO_MAP = bytes(MAP_BYTES)
ARGUMENTS = struct.Struct(f"{MAP_BYTES}s" * 4 + "5Q4i8x")
"""`Arguments` in ring.cuh."""


class Product:
    def __init__(self, problem: Problem, recipe: Recipe, tiling: Tiling) -> None:
        self.outputs, self.inputs = problem.shape
        self.dtype, self.tiling = problem.dtype, tiling
        self.boxed, source = tiling.stores_boxes(self.outputs), recipe.source(tiling, self.outputs)
        assert source is not None
        self.function = load(source, problem.device, ARGUMENTS)
        self.across = -(-self.outputs // (tiling.block_n * tiling.crew))
        self.most_clusters = self.function.resident_clusters() if tiling.split == 1 else 1 << 31
        self.tiled, self.sparse = recipe.instruction.w_in_registers, recipe.instruction.sparse
        self.scale_stride = int(problem.scheme.weights.cover != "tensor")

    def __call__(self, x: Tensor, x_scales: Tensor | None, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        """`x` is contiguous, and it and its rows start on 16 bytes. Columns past the weight's must be zero."""
        (rows, columns), outputs, tiling = x.shape, self.outputs, self.tiling
        y, codes = x.new_empty((rows, outputs), dtype=self.dtype), aligned(parts[0])
        positions = aligned(parts[-1]) if self.sparse else None
        clusters = min(-(-rows // tiling.block_m) * self.across, self.most_clusters)
        self.function(
            clusters * tiling.split * tiling.crew,
            tensor_map(x.data_ptr(), rows, columns, x.element_size(), min(rows, tiling.block_m)),
            tensor_map(y.data_ptr(), rows, outputs, 2, tiling.box_rows) if self.boxed else NO_MAP,
            NO_MAP if self.tiled else tensor_map(codes.data_ptr(), outputs, codes.shape[1], 1, 64),
            NO_MAP if positions is None else tensor_map(positions.data_ptr(), outputs, positions.shape[1], 1, 64, 32),
            codes.data_ptr(),
            parts[1].data_ptr(),
            0 if x_scales is None else x_scales.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            y.data_ptr(),
            rows,
            outputs,
            self.inputs,
            self.scale_stride,
        )
        return y
