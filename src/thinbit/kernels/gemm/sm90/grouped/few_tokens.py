"""A mixture of experts for a few tokens, in two kernels: gate_up.cu and down.cu."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from thinbit.arithmetic import cdiv, round_up
from thinbit.kernels.elementwise.activation import Activation
from thinbit.kernels.gemm.kernel import Epilogue, Operand, Problem
from thinbit.kernels.gemm.sm90.config import include
from thinbit.kernels.gemm.sm90.decode_tilings import SMS
from thinbit.kernels.gemm.sm90.grouped.run import Routing
from thinbit.kernels.gemm.sm90.mainloops import layout_constants
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source
from thinbit.measure import cards

MAX_TOKENS = 4
"""Each token reads its experts for itself. With more, the grouped GEMMs win by reading an expert once."""


class Stack(NamedTuple):
    """One weight of every expert, in the tiled layout."""

    problem: Problem
    parts: Sequence[Tensor]
    bias: Tensor | None

    def fields(self) -> dict[str, Tensor | None]:
        return {"tiles": self.parts[0], "row_scales": self.parts[1], "bias": self.bias}


class Tiling(NamedTuple):
    """expert_gemv.cuh explains the fields. The rules below were measured on Qwen3, Qwen3.5 and gpt-oss."""

    splits: int
    stages: int


def gate_up_tiling(problem: Problem, top_k: int) -> Tiling:
    if problem.scheme.weights.element.bits <= 4:
        return Tiling(4, 2)
    few_blocks = top_k * problem.shape[0] // 32 <= 2 * SMS
    return Tiling(8, 2) if few_blocks else Tiling(4, 4)


def down_tiling(problem: Problem, top_k: int) -> Tiling:
    across = cdiv(problem.shape[1], 128)
    splits = max(1, min(across, 16 // top_k))
    return Tiling(splits, min(3, cdiv(across, splits)))


@functools.cache
def gate_up_source(problem: Problem, routing: Routing, activation: Activation) -> Source:
    tiling = gate_up_tiling(problem, routing.top_k)
    return _source("gate_up", problem, tiling, routing.constants() | activation.constants(), streams=2, x_rows=1)


@functools.cache
def down_source(problem: Problem, routing: Routing, epilogue: Epilogue) -> Source:
    tiling, top_k = down_tiling(problem, routing.top_k), routing.top_k
    return _source("down", problem, tiling, routing.constants(), top_k, top_k, generated=include(epilogue))


def fits(gate_up: Problem, down: Problem, routing: Routing, activation: Activation, epilogue: Epilogue) -> bool:
    """A block holds the inputs of all of a token's experts."""
    sources = gate_up_source(gate_up, routing, activation), down_source(down, routing, epilogue)
    return max(source.shared_bytes for source in sources) <= cards.block_shared_bytes(down.device)


def _source(
    name: str, problem: Problem, tiling: Tiling, own: dict[str, Any], streams: int, x_rows: int, generated: str = ""
) -> Source:
    (outputs, inputs), warps = problem.shape, streams * tiling.splits
    constants = layout_constants(problem.scheme, problem.dtype) | own
    constants |= {name.upper(): value for name, value in tiling._asdict().items()}
    constants |= {"OUTPUTS": outputs, "INPUTS": inputs, "STREAMS": streams, "X_ROWS": x_rows}
    constants |= {"WEIGHTS": 1, "PAIRED": False, "RESIDENT": max(1, 28 // warps)}  # at most 72 registers
    # The size of `Shared` in the kernels.
    tiles = tiling.stages * cdiv(warps, 4) * constants["TILE_BYTES"]
    shared_bytes = tiles + x_rows * 2 * round_up(inputs, 128) + 64 * warps + 8 * own["TOP_K"] + 48
    file = f"gemm/sm90/grouped/{name}.cu"
    return Source.of(file, constants, threads=32 * warps, shared_bytes=shared_bytes, generated=generated)


def gate_up(stack: Stack, routing: Routing, router: dict[str, Any], activation: Activation, x: Operand) -> Tensor:
    """[token, chosen expert, inner size]. `router` is the struct in routing.cuh."""
    y = x.values.new_empty((len(x.values), routing.top_k, stack.problem.shape[0] // 2))
    kernel = load(gate_up_source(stack.problem, routing, activation), y.device)
    kernel(
        y.numel() // 16, stack=stack.fields(), router=router, x=x.values, x_squares=x.squares, y=y, epsilon=x.epsilon
    )
    return y


def down(
    stack: Stack,
    routing: Routing,
    router: dict[str, Any],
    shared: Sequence[Tensor | None],
    epilogue: Epilogue,
    x: Tensor,
    y: Tensor,
    /,
    **fields: Any,
) -> None:
    """Call it right after `gate_up`. `shared` is a shared expert's result and the logit of its weight."""
    kernel = load(down_source(stack.problem, routing, epilogue), y.device)
    tensors = {"x": x, "shared_y": shared[0], "shared_logit": shared[1], "y": y}
    kernel(len(y) * cdiv(y.shape[1], 64) * 4, stack=stack.fields(), router=router, epilogue=fields, **tensors)
