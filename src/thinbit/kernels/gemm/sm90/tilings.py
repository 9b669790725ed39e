"""Which tiling a GEMM gets. tilings.json holds the ones that benchmarks/tune_tilings.py measured on an H100."""

import bisect
import functools
import itertools
import json
import math
from collections.abc import Iterable
from pathlib import Path

from thinbit.arithmetic import cdiv
from thinbit.formats.schemes import Scheme
from thinbit.kernels.gemm.kernel import Epilogue, Problem
from thinbit.kernels.gemm.sm90 import cost_model, few_tilings, small_tilings
from thinbit.kernels.gemm.sm90.config import Config, Tiling
from thinbit.kernels.gemm.sm90.epilogues import STORE
from thinbit.kernels.gemm.sm90.mainloops import mainloop_for, promote_steps
from thinbit.measure import cards

TABLE = Path(__file__).with_name("tilings.json")
"""{family: {"KxN": a tiling for each of ROWS, as its fields joined by commas, with spaces between tilings}}"""
ROWS = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192)
"""A call takes the tiling of the first count that is not below its own, or else of the last."""
MEMORY_BOUND_ROWS, WAVE_ROWS = 128, 2048
WAVE_COSTS = {
    Tiling(256, 2, 1, multicast=2, early_launch=1): (1.0, 1.0),
    Tiling(224, 2, 1, multicast=2, early_launch=1): (1.05, 1.05),
    Tiling(192, 3, 1, multicast=2, early_launch=1): (1.01, 1.035),
    Tiling(128, 3, 1, multicast=2, early_launch=1): (1.11, 1.11),
}
"""An 8-bit GEMM's relative time for each result on an H100, without and with promotion of its accumulators."""
PING_PONG, PING_PONG_COST = Tiling(192, 1, 2, multicast=2, early_launch=1, ping_pong=True), 0.98
"""One more, without promotion. It was measured on an H200."""


def family_of(scheme: Scheme) -> str:
    """The scheme that was measured for this one: the two move as many bytes, and dequantize them alike."""
    element = scheme.weights.format.element
    assert element is not None
    if not scheme.dynamic:
        return "int4" if element.unsigned else {8: "fp8", 6: "mxfp6", 4: "mxfp4"}[element.bits]
    if element.unsigned:
        return "int4+fp8"
    return "fp8:2of4+fp8" if scheme.weights.sparse else "fp8+fp8" if promote_steps(scheme) else "fp8+fp8:fast"


def tiling_for(problem: Problem, rows: int, rank: int = 0, *, batch: int = 1, epilogue: Epilogue = STORE) -> Tiling:
    """`rank` counts down the likeliest tilings. Each entry of the batch has an equal share of the rows."""
    mainloop = mainloop_for(problem.scheme, problem.dtype)
    if rank == 0 and mainloop.is_dense_by_row and rows in small_tilings.ROWS and not epilogue.by_fragment:
        processors = cards.processors(problem.device)
        if small := small_tilings.small_tiling(rows, problem.shape, processors, batch, batched=epilogue.batched):
            return small
    if few := _few_rows(problem, rows):
        return list(dict.fromkeys([few, *ranked(problem, bisect.bisect_left(ROWS, rows))]))[: rank + 1][-1]
    if _is_modelled(problem, rows, epilogue) and (best := modelled(problem, rows // batch, batch, epilogue)):
        return best[: rank + 1][-1]
    if rank == 0 and rows > WAVE_ROWS and mainloop.is_dense_by_row and min(problem.shape) >= 1024:
        processors = cards.processors(problem.device)
        promotes, only_stores = mainloop.promotes, epilogue == STORE
        return fewest_waves(rows, problem.shape[0], processors, promotes=promotes, batch=batch, only_stores=only_stores)
    return ranked(problem, bisect.bisect_left(ROWS, rows, hi=len(ROWS) - 1))[: rank + 1][-1]


def _few_rows(problem: Problem, rows: int) -> Tiling | None:
    family = family_of(problem.scheme)
    if not few_tilings.covers(family, rows, problem.shape) or problem.shape[::-1] in measured_tilings()[family]:
        return None
    if mainloop_for(problem.scheme, problem.dtype).crowded:  # it would spill
        return None
    return few_tilings.fastest(family, rows, problem.shape, cards.processors(problem.device))


def _is_modelled(problem: Problem, rows: int, epilogue: Epilogue) -> bool:
    """The table has no tilings for block scales, for `acc32`, or in which gate and up meet."""
    family = cost_model.family_of(mainloop_for(problem.scheme, problem.dtype))
    if family is None or epilogue.paired:
        return family is not None
    if family == "block scales" or problem.scheme.accumulation == "acc32":
        return rows > MEMORY_BOUND_ROWS
    return MEMORY_BOUND_ROWS < rows <= WAVE_ROWS and not epilogue.batched


def ranked(problem: Problem, step: int) -> list[Tiling]:
    """The tilings for ROWS[step] that can run this weight, from the measured shape most like it to the least."""
    (outputs, inputs), shapes = problem.shape, measured_tilings()[family_of(problem.scheme)]
    mainloop = mainloop_for(problem.scheme, problem.dtype)
    tilings = [shapes[measured][step].fitted(mainloop, inputs) for measured in most_alike(shapes, outputs, inputs)]
    return [tiling for tiling in dict.fromkeys(tilings) if Config(problem, tiling).source()]


@functools.lru_cache(4096)
def modelled(problem: Problem, rows: int, batch: int, epilogue: Epilogue) -> list[Tiling]:
    """The three tilings that the cost model expects to be fastest. `rows` are those of each entry of the batch."""
    (outputs, inputs), mainloop = problem.shape, mainloop_for(problem.scheme, problem.dtype)
    stages, processors = cdiv(inputs, mainloop.stage_k), cards.processors(problem.device)
    family = cost_model.family_of(mainloop)
    assert family is not None
    rates = cost_model.RATES[family]
    whole_tiles = mainloop.has_block_scales or problem.scheme.accumulation == "acc32"
    step = 64 if whole_tiles else 32 if problem.scheme.dynamic else 8

    def time(tiling: Tiling) -> float:
        tiles = batch * tiling.work_tiles(rows, outputs)
        expected = cost_model.microseconds(tiling, rates, tiles=tiles, stages=stages, processors=processors)
        return expected * cost_model.handicap(tiling)

    def suits(tiling: Tiling) -> bool:
        config = Config(problem, tiling, epilogue)
        if mainloop.has_block_scales and not (config.x_left and (tiling.block_m != 192 or not tiling.stream_k)):
            return False  # the scales of x are padded to 256 rows, which a last block of 192 could pass
        if epilogue.batched and (tiling.split_k > 1 or tiling.stream_k or tiling.block_m > rows):
            return False
        return config.stages >= 3 and not (config.reduces and (epilogue.paired or tiling.stream_k))

    return [*itertools.islice(filter(suits, sorted(cost_model.candidates(mainloop, rows, stages, step), key=time)), 3)]


def fewest_waves(
    rows: int, outputs: int, processors: int, *, promotes: bool, batch: int = 1, only_stores: bool = False
) -> Tiling:
    """For a dense 8-bit GEMM of more than WAVE_ROWS rows, where wave quantization costs the most."""
    costs = {tiling: both[promotes] for tiling, both in WAVE_COSTS.items()}
    if only_stores and not promotes and PING_PONG.stores_by_tma(outputs):
        costs[PING_PONG] = PING_PONG_COST

    def cost(tiling: Tiling) -> float:
        waves = cdiv(batch * tiling.work_tiles(rows // batch, outputs), processors // tiling.multicast)
        return waves * tiling.block_m * tiling.block_n * costs[tiling]

    return min(costs, key=cost)


def most_alike(shapes: Iterable[tuple[int, int]], outputs: int, inputs: int) -> list[tuple[int, int]]:
    """Sorts measured shapes, each (inputs, outputs), by how well their tilings should suit this one."""

    def distance(measured: tuple[int, int]) -> float:
        # A tiling made for fewer outputs could need a second wave of blocks. One made for more only idles a few SMs.
        wider = math.log2(measured[1] / outputs)
        return max(wider, -4 * wider) + abs(math.log2(measured[0] / inputs)) / 4

    return sorted(shapes, key=distance)


@functools.cache
def measured_tilings() -> dict[str, dict[tuple[int, int], list[Tiling]]]:
    result: dict[str, dict[tuple[int, int], list[Tiling]]] = {}
    for family, shapes in json.loads(TABLE.read_bytes()).items():
        for name, text in shapes.items():
            inputs, outputs = map(int, name.split("x"))
            result.setdefault(family, {})[inputs, outputs] = [Tiling(*json.loads(f"[{t}]")) for t in text.split()]
    return result
