"""Tilings for weight-only GEMMs of up to 16 rows, on shapes that tilings.json lacks.

The nearest measured shape's tiling may leave SMs idle, or need one more wave. benchmarks/tune_few_tilings.py measures
and fits the rates.
"""

import math
from typing import NamedTuple

from thinbit.arithmetic import cdiv, round_up
from thinbit.kernels.gemm.sm90.config import Tiling

FEWEST_WEIGHTS = 2048 * 2048
"""The rates were measured from this size up."""
BLOCKS = (Tiling(8, 1, 1, resident=3), Tiling(8, 2, 1, resident=2), Tiling(8, 2, 1, resident=3))
USABLE_SHARE = {1: 1.0, 2: 1.0, 4: 124 / 132, 8: 120 / 132}
"""Of the SMs, by the size of a cluster of small blocks, which cannot span two of the GPU's GPCs."""


class Rates(NamedTuple):
    """Times are in microseconds. A tile is 64 x 128 weights."""

    memory: float
    """For reading a tile on every SM."""
    tile: float
    """An SM's time for a tile."""
    stage: float
    """What adds to that, once a stage."""
    latency: float
    """The least time that a block takes for a stage."""
    crowding: float
    """The share of its spare room that the busiest SM fills: blocks start wherever the kernel before has ended."""
    tail: float
    """With several waves, how many more blocks than the mean the busiest SM gets."""
    wave: float
    launch: float


RATES = {
    ("int4", 8): Rates(0.188, 0.112, 0.038, 0.212, 0.0, 0.483, 0.0, 1.449),
    ("int4", 16): Rates(0.199, 0.111, 0.057, 0.19, 0.0, 0.783, 0.442, 1.394),
    ("fp8", 8): Rates(0.25, 0.143, 0.0, 0.0, 0.429, 0.97, 1.446, 0.129),
    ("fp8", 16): Rates(0.285, 0.133, 0.003, 0.0, 0.417, 1.168, 1.024, 1.002),
}
"""By family and `block_m`. They were measured on an H200."""


def microseconds(tiling: Tiling, rates: Rates, shape: tuple[int, int], processors: int) -> float:
    stages = cdiv(shape[1], 128 * tiling.split_k)
    blocks = _blocks_per_sm(tiling, shape[0], processors)
    if blocks <= tiling.resident:
        busiest = math.ceil(blocks) + rates.crowding * (tiling.resident - math.ceil(blocks))
    else:
        busiest = blocks + rates.tail
    waves = max(busiest / tiling.resident, 1)
    bounds = (
        rates.memory * shape[0] * shape[1] / (64 * 128 * processors),
        busiest * stages * (rates.tile * tiling.block_n / 64 + rates.stage),
        waves * stages * rates.latency,
    )
    return rates.launch + waves * rates.wave + math.cbrt(sum(bound**3 for bound in bounds))  # a smooth maximum


def candidates(block_m: int, shape: tuple[int, int], processors: int) -> list[Tiling]:
    """A split into more than two parts must fit in one wave. Three wide blocks spill if they are persistent."""
    tilings = [block._replace(block_m=block_m, split_k=parts) for block in BLOCKS for parts in USABLE_SHARE]
    return [
        tiling
        for tiling in tilings
        if tiling.split_k <= cdiv(shape[1], 128)
        and (tiling.split_k > 1 or tiling.warpgroups * tiling.resident < 6)
        and (tiling.split_k <= 2 or _blocks_per_sm(tiling, shape[0], processors) <= tiling.resident)
    ]


def covers(family: str, rows: int, shape: tuple[int, int]) -> bool:
    return (family, round_up(rows, 8)) in RATES and shape[0] * shape[1] >= FEWEST_WEIGHTS


def fastest(family: str, rows: int, shape: tuple[int, int], processors: int) -> Tiling:
    block_m = round_up(rows, 8)
    rates = RATES[family, block_m]
    return min(candidates(block_m, shape, processors), key=lambda each: microseconds(each, rates, shape, processors))


def _blocks_per_sm(tiling: Tiling, outputs: int, processors: int) -> float:
    return cdiv(outputs, tiling.block_n) * tiling.split_k / round(processors * USABLE_SHARE[tiling.split_k])
