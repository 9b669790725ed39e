"""From a problem to a function that runs it on the portable GEMM. Each is compiled when it is first needed."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from thinbit.arithmetic import cdiv, round_up
from thinbit.formats.schemes import Scheme, for_activations
from thinbit.kernels.gemm.kernel import CANONICAL, Epilogue, Extent, Fusion, GroupedRun, Operand, Problem, Run, Weight
from thinbit.kernels.gemm.portable import tilings
from thinbit.kernels.gemm.portable.config import FRAGMENT_BYTES, Config, Tiling
from thinbit.kernels.gemm.sm90.grouped.sorting import sorted_rows
from thinbit.kernels.gemm.sm90.prepared import PreparingRun
from thinbit.kernels.jit.launch import Function, aligned, load
from thinbit.kernels.jit.source import Source
from thinbit.kernels.quantize import run as quantizers
from thinbit.kernels.quantize.run import Conversion
from thinbit.measure import cards

Multiplied = Callable[[Scheme], Scheme]
"""From a layer's scheme to what the tensor cores multiply."""
LONE_ROWS = 16
"""Up to this many rows of experts each read their own expert, which costs less than sorting them."""
PREFETCH_SECONDS = 1e-6
"""About how long memory idles between two kernels. A GEMM fills that time with the next one's weights."""


class Gemm:
    """A `FusedRun`. `problem` says how x is quantized, and `config` what is multiplied."""

    def __init__(self, problem: Problem, config: Config) -> None:
        source = config.source()
        assert source is not None, f"{config} does not fit in shared memory"
        self.problem, self.config, self.source, self.splits = problem, config, source, config.splits
        self.outputs, self.inputs = problem.shape
        self.across = cdiv(problem.shape[0], config.tiling.block_n)

    @functools.cached_property
    def function(self) -> Function:
        return load(self.source, self.problem.device)

    @functools.cached_property
    def prepare(self) -> Callable[[Tensor], tuple[Tensor, Tensor | None]]:
        """From a float matrix to what the mainloop reads, and its scales."""
        problem, inputs = self.problem, self.problem.shape[1]
        if not problem.scheme.dynamic:
            return lambda x: (pad(x, (0, -inputs % 8)) if inputs % 8 else aligned(x), None)
        spec = for_activations(problem.scheme.activations)
        # In decoding, each row gets a scale of its own, as it would if its prompt ran alone.
        if self.config.epilogue and spec.cover == "tensor":
            spec = replace(spec, cover="row")
        if not self.config.scheme.dynamic:
            return lambda x: (quantizers.dequantize(quantizers.quantize(x, spec), x.dtype), None)
        conversion = Conversion(spec, inputs, problem.dtype)
        return quantizers.activation_quantizer(conversion, problem.device, interleaved=False)

    def __call__(self, x: Operand, weights: Sequence[Weight], y: Tensor, /, **epilogue: Any) -> None:
        self._launch(x, weights, y, epilogue, self.down(len(y)))

    def workspace_bytes(self, rows: int) -> int:
        """For split-K: a counter for each tile, and then the blocks' accumulators. It may hold anything."""
        tiles = self.down(rows) * self.across
        partials = tiles * self.splits * self.config.tiling.fragments * FRAGMENT_BYTES
        return 8 * round_up(tiles, 16) + partials if self.splits > 1 else 0

    def down(self, rows: int) -> int:
        return cdiv(rows, self.config.tiling.block_m)

    def grouped(self, x: Tensor, weight: Weight, ids: Tensor, y: Tensor) -> None:
        if len(ids) <= LONE_ROWS:
            self._launch(Operand(x), (weight,), y, {}, len(ids), ids=ids)
        else:
            order, groups = sorted_rows(ids, self.problem.experts, self.config.tiling.block_m)
            self._launch(Operand(x), (weight,), y, {}, len(groups), order=order, groups=groups)

    def _launch(
        self, x: Operand, weights: Sequence[Weight], y: Tensor, epilogue: dict[str, Any], down: int, **tensors: Tensor
    ) -> None:
        if x.scales is None:
            values, scales = self.prepare(x.values)
            x = x._replace(values=values, scales=scales)
        if self.splits > 1:
            tensors["workspace"] = y.new_empty(self.workspace_bytes(len(y)), dtype=torch.uint8)
        blocks = down * self.across * self.splits
        self.function(blocks, gemm=self.arguments(x, weights, y, down, **tensors), epilogue=epilogue)

    def arguments(
        self, x: Operand, weights: Sequence[Weight], y: Tensor, down: int, **tensors: Tensor | None
    ) -> dict[str, Any]:
        """The struct in block.cuh."""
        return {
            "weights": [_matrix(*weight, sparse=self.config.scheme.weights.sparse) for weight in weights],
            "x": x.values,
            "x_scales": x.scales,
            "x_squares": x.squares,
            "y": y,
            **{name: tensors.get(name) for name in ("workspace", "ids", "order", "groups")},
            "rows": y.shape[0],
            "inputs": self.inputs,
            "x_chunks": x.values.shape[1] * x.values.element_size() // 16,
            "y_stride": y.stride(0),
            "down": down,
            "across": self.across,
            "splits": self.splits,
            "repeats": y.shape[0] // x.values.shape[0],
            "epsilon": x.epsilon,
            "next": self._next(x.next_weights, down * self.across * self.splits) if x.next_weights else None,
        }

    def _next(self, weights: Sequence[Extent], blocks: int) -> dict[str, Any]:
        device, row_bytes = self.problem.device, weights[0].row_bytes
        three = [*(each for each in weights if each.row_bytes == row_bytes), *[Extent(0, 0, 0)] * 2][:3]
        ends = [*itertools.accumulate(each.rows for each in three)]
        return {
            "addresses": [each.address for each in three],
            "ends": ends,
            "row_bytes": row_bytes,
            "lines": min(row_bytes, int(cards.bytes_per_second(device) * PREFETCH_SECONDS) // ends[-1]) // 128,
            "first_block": max(0, blocks - cards.processors(device) * self.config.tiling.resident),
        }


class _AtRows:
    """A GEMM at one count of rows, whose launches `Prepared` packs once."""

    def __init__(self, gemm: Gemm, rows: int) -> None:
        self._gemm, self._down, self.workspace_bytes = gemm, gemm.down(rows), gemm.workspace_bytes(rows)
        self.problem, self.outputs, self.inputs = gemm.problem, gemm.outputs, gemm.inputs

    def bound(
        self, x: Operand, weights: Sequence[Weight], y: Tensor, workspace: Tensor | None, /
    ) -> Callable[[], None]:
        gemm, down = self._gemm, self._down
        arguments = gemm.arguments(x, weights, y, down, workspace=workspace)
        return gemm.function.bound(down * gemm.across * gemm.splits, gemm=arguments, epilogue={})


def _matrix(outputs: int, parts: Sequence[Tensor], bias: Tensor | None, *, sparse: bool) -> dict[str, Any]:
    scales = parts[1] if len(parts) > 1 else None
    stride = scales is not None and scales.numel() > 1
    tensors = {"data": aligned(parts[0]), "positions": aligned(parts[-1]) if sparse else None, "scales": scales}
    return tensors | {"bias": bias, "outputs": outputs, "scale_stride": stride}


_gemm = functools.cache(Gemm)


def _choose(multiplied: Scheme, problem: Problem, rows: int, fusion: Fusion | None = None, groups: int = 1) -> Config:
    device = problem.device
    base = Config(multiplied, problem.dtype, cards.capability(device), Tiling(8, 1, 1), experts=problem.experts)
    if fusion:
        base = replace(base, epilogue=fusion.epilogue, weights=fusion.weights)
    else:
        base = replace(base, aligned_y=problem.shape[0] % 4 == 0)
    return tilings.choose(base, rows, problem.shape, cards.processors(device), groups)


def bind(multiplied: Multiplied, problem: Problem) -> Run:
    outputs, problem = problem.shape[0], replace(problem, experts=0)

    @functools.lru_cache(1024)
    def gemm(rows: int) -> Gemm:
        return _gemm(problem, _choose(multiplied(problem.scheme), problem, rows))

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        rows = x.shape[0]
        y = x.new_empty((rows, outputs))
        gemm(rows)(Operand(x), (Weight(outputs, parts, bias),), y)
        return y

    rounds_x = multiplied(problem.scheme) != problem.scheme
    return run if rounds_x else PreparingRun(run, lambda rows: _AtRows(gemm(rows), rows))


def bind_fused(multiplied: Multiplied, problem: Problem, fusion: Fusion) -> Gemm | None:
    epilogue = fusion.epilogue
    if not epilogue.by_fragment or fusion.prologue or problem.dtype not in epilogue.dtypes:
        return None
    if fusion.rows > tilings.MOST_FUSED_ROWS or (problem.scheme.is_float and problem.shape[1] % 8):
        return None
    return _gemm(problem, _choose(multiplied(problem.scheme), problem, fusion.rows, fusion))


def bind_widened(problem: Problem) -> Run:
    """For 8 bits on both sides: x is quantized, and both are dequantized for cuBLAS."""
    weights, activations = problem.scheme.weights, for_activations(problem.scheme.activations)

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        operands = quantizers.quantize(x, activations), CANONICAL.unpack(parts, weights, problem.shape)
        rounded, weight = (quantizers.dequantize(each, x.dtype) for each in operands)
        return linear(rounded, weight, bias)

    return run


def grouped_config(problem: Problem, rows: int) -> Config:
    """A group has room for 1.5 times the mean."""
    slots = 1 if rows <= LONE_ROWS else min(max(8, cdiv(3 * rows, 2 * problem.experts)), rows)
    groups = rows if rows <= LONE_ROWS else min(rows, problem.experts)
    return _choose(Scheme(problem.scheme.weights), problem, slots, groups=groups)


def bind_grouped(problem: Problem) -> GroupedRun:
    outputs = problem.shape[0]
    gemm = functools.lru_cache(1024)(lambda rows: _gemm(problem, grouped_config(problem, rows)))

    def run(x: Tensor, parts: Sequence[Tensor], ids: Tensor) -> Tensor:
        y = x.new_empty((len(ids), outputs))
        gemm(len(ids)).grouped(x, Weight(outputs, parts, None), ids, y)
        return y

    return run


def source(multiplied: Multiplied, problem: Problem, rows: int, epilogue: Epilogue | None = None) -> Source | None:
    """Of the GEMM that `bind` runs for this count of rows, or that `bind_fused` runs with a decoding epilogue."""
    if epilogue is None:
        return _choose(multiplied(problem.scheme), replace(problem, experts=0), rows).source()
    gemm = bind_fused(multiplied, problem, Fusion(epilogue, rows))
    return gemm.source if gemm else None
