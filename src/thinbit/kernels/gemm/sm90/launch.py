"""The one launcher of every GEMM with an epilogue."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinbit.formats.schemes import for_activations
from thinbit.kernels.gemm.kernel import Operand, Problem, Weight
from thinbit.kernels.gemm.sm90.config import MOST_SHARES, Config, SmallConfig, Tiling
from thinbit.kernels.gemm.sm90.mainloops import mainloop_for
from thinbit.kernels.jit.launch import Function, aligned, load, strided_map, tensor_map
from thinbit.kernels.quantize import run as quantizers
from thinbit.kernels.quantize.run import Conversion

UNUSED_MAP = b""


class Gemm:
    """A `FusedRun`. It is compiled on its first call."""

    def __init__(self, config: Config | SmallConfig) -> None:
        problem, source = config.problem, config.source()
        assert source is not None, f"{config} does not fit in shared memory"
        self.source = source
        self.outputs, self.inputs = problem.shape
        self.epilogue, self.instruction = config.epilogue, mainloop_for(problem.scheme, problem.dtype).instruction
        if isinstance(config, Config):
            self.tiling, self.blocks = config.tiling, 0
            self.persistent, self.box_rows = not config.reduces, 16 if config.x_left else config.box_rows
        else:
            self.tiling, self.blocks = Tiling(8, 1, 1), config.blocks
            self.persistent, self.box_rows = False, 0
        # In decoding, each row gets a scale of its own, as it would if its prompt ran alone.
        if self.epilogue.by_fragment and problem.scheme.activations.cover == "tensor":
            by_row = replace(problem.scheme.activations, cover="row")
            problem = replace(problem, scheme=replace(problem.scheme, activations=by_row))
        self.problem = problem

    @functools.cached_property
    def function(self) -> Function:
        return load(self.source, self.problem.device)

    @property
    def workspace_bytes(self) -> int:
        tiling = self.tiling
        return tiling.workspace_bytes and tiling.workspace_bytes * tiling.multicast * self.function.resident_clusters

    @functools.cached_property
    def prepare(self) -> Callable[[Tensor], tuple[Tensor, Tensor | None]]:
        return input_quantizer(self.problem)

    def __call__(self, x: Operand, weights: Sequence[Weight], y: Tensor, /, **epilogue: Any) -> None:
        """Codes in x are contiguous. Their rows start on 16 bytes, and so do those of a batched y."""
        values, scales = self.prepare(x.values) if x.scales is None else (x.values, x.scales)
        blocks, operands = self._launch(x, values, scales, weights, y)
        workspace = y.new_empty(self.workspace_bytes, dtype=torch.uint8) if self.tiling.stream_k else None
        self.function(blocks, gemm=operands, epilogue=epilogue, workspace=workspace)

    def bound(
        self, x: Operand, weights: Sequence[Weight], y: Tensor, workspace: Tensor | None = None, /, **epilogue: Any
    ) -> Callable[[], None]:
        """The launch, for aligned weights and an x that is as the mainloop reads it. It holds only their addresses."""
        blocks, operands = self._launch(x, x.values, x.scales, weights, y)
        return self.function.bound(blocks, gemm=operands, epilogue=epilogue, workspace=workspace)

    def _launch(
        self, x: Operand, values: Tensor, scales: Tensor | None, weights: Sequence[Weight], y: Tensor
    ) -> tuple[int, dict[str, Any]]:
        tiling, batch_rows, columns = self.tiling, *values.shape[-2:]
        rows = values.numel() // columns
        batch = rows // batch_rows if self.epilogue.batched else 1
        clusters = batch * tiling.work_tiles(rows // batch, self.outputs)
        if self.persistent:
            clusters = min(clusters * (MOST_SHARES if tiling.stream_k else 1), self.function.resident_clusters)
        operands = {
            "x_map": tensor_map(values.data_ptr(), rows, columns, values.element_size(), min(rows, tiling.block_m)),
            "y_map": self._y_map(y, rows) if self.box_rows else UNUSED_MAP,
            "weights": [self._weight(*weight) for weight in weights],
            "x": values,
            "x_scales": scales,
            "x_squares": x.squares,
            "y": y,
            "rows": rows,
            "inputs": self.inputs,
            "outputs": self.outputs,
            "y_stride": y.stride(-2),
            "batch_rows": batch_rows,
            "epsilon": x.epsilon,
            "early_launch": tiling.early_launch,
            "in_flight_kb": tiling.in_flight_kb,
            "prologue": x.prologue and x.prologue.fields(),
        }
        return self.blocks or clusters * tiling.split_k * tiling.multicast, operands

    def _y_map(self, y: Tensor, rows: int) -> bytes:
        if self.epilogue.by_fragment:  # y may be some of a matrix's columns; `takes_boxes` in gemm.cuh checks the same
            if y.data_ptr() % 16 or y.stride(0) % 8:
                return UNUSED_MAP
            return strided_map(y.data_ptr(), 2, (y.shape[1], rows), (y.stride(0),), (64, self.box_rows), swizzled=True)
        if not self.epilogue.batched:
            return tensor_map(y.data_ptr(), rows, self.outputs, 2, self.box_rows)
        sizes, strides = (self.outputs, y.shape[1], y.shape[0]), (y.stride(1), y.stride(0))
        return strided_map(y.data_ptr(), y.element_size(), sizes, strides, (64, self.box_rows, 1), swizzled=True)

    def _weight(self, outputs: int, parts: Sequence[Tensor], bias: Tensor | None) -> dict[str, Any]:
        data, scales = aligned(parts[0]), parts[1] if len(parts) > 1 else None
        codes = positions = UNUSED_MAP
        metadata = None
        if self.epilogue.adjacent_outputs:  # for `tma_load_even_rows_first`
            width = data.shape[1]
            sizes, strides = (width, 8, 2, outputs // 16), (2 * width, width, 16 * width)
            codes = strided_map(data.data_ptr(), 1, sizes, strides, (128, 8, 2, 4), swizzled=True)
        elif not self.instruction.w_in_registers:
            codes = tensor_map(data.data_ptr(), outputs, data.nbytes // outputs, 1, 64)
        if self.instruction.sparse:
            metadata = aligned(parts[-1])
            positions = tensor_map(metadata.data_ptr(), outputs, metadata.shape[1], 1, 64, 32)
        return {
            "codes": codes,
            "positions": positions,
            "data": data,
            "metadata": metadata,
            "scales": scales,
            "bias": bias,
            "outputs": outputs,
            "scale_stride": scales is not None and scales.numel() > 1,
        }


def input_quantizer(problem: Problem) -> Callable[[Tensor], tuple[Tensor, Tensor | None]]:
    """From a float matrix to what the mainloop reads, and its scales."""
    scheme, inputs = problem.scheme, problem.shape[1]
    if scheme.dynamic:
        conversion = Conversion(for_activations(scheme.activations), inputs, problem.dtype)
        tiled = mainloop_for(scheme, problem.dtype).instruction.w_in_registers
        return quantizers.activation_quantizer(conversion, problem.device, interleaved=tiled)
    if inputs % 8:
        return lambda x: (pad(x, (0, -inputs % 8)), None)
    return lambda x: (aligned(x), None)
