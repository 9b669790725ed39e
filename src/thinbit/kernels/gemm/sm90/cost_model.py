"""A model of a GEMM's time in each tiling, for row counts at which the tensor cores bound it.

The time is that of the busiest SM: its whole waves of tiles, and then the last wave's tile or its share of those under
stream-K. benchmarks/tune_tilings.py measures and fits the rates.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from thinbit.arithmetic import cdiv, round_up
from thinbit.kernels.gemm.sm90.config import MOST_SHARES, Tiling
from thinbit.kernels.gemm.sm90.mainloops import Mainloop

USABLE_SHARE = {1: 1.0, 2: 1.0, 3: 120 / 132, 4: 120 / 132}
"""Of the SMs, by the size of a cluster, which cannot span two of the GPU's GPCs."""
STREAM_K = False


class Rates(NamedTuple):
    """Microseconds. An area is 256 rows of x by one tile of 64 rows of w."""

    multiply: float
    """The tensor cores' time for an area's stage."""
    feed: float
    """A stage's time for each tile of w if the tensor cores took none: dequantizing it, or fetching it from L2."""
    stage: float
    """What adds to `feed`, once a stage."""
    store: float
    """For an area's epilogue."""
    reduce: float
    """For an area's split-K reduction."""
    exchange: float
    """For sending or adding an area's accumulators under stream-K."""


WEIGHT_ONLY = Rates(0.629, 0.172, 0.186, 0.86, 2.5, 0.7)
EIGHT_BIT = Rates(0.35, 0.11, 0.1, 0.86, 2.5, 0.7)
LAUNCH = 3.1


def microseconds(tiling: Tiling, rates: Rates, *, tiles: int, stages: int, processors: int) -> float:
    """For `tiles` tiles of y, each `stages` deep."""
    width, size = tiling.block_n // 64, tiling.split_k * tiling.multicast
    area, clusters = tiling.block_m / 256 * width, int(processors * USABLE_SHARE[size]) // size
    stage = ((rates.multiply * area) ** 3 + (rates.feed * width + rates.stage) ** 3) ** (1 / 3)
    ending = area * (rates.store + rates.reduce * (tiling.split_k > 1))
    tile = cdiv(stages, tiling.split_k) * stage + ending
    waves, left = divmod(tiles, clusters)
    if not (tiling.stream_k and left):
        return LAUNCH + cdiv(tiles, clusters) * tile
    shares = min(clusters / left, MOST_SHARES)
    exchanges = math.ceil(shares) - 0.5 + 2 * (waves == 0)  # without a wave between them, the sending is waited for
    return LAUNCH + waves * tile + math.ceil(stages / shares) * stage + ending + exchanges * area * rates.exchange


def candidates(mainloop: Mainloop, rows: int, stages: int, step: int) -> Iterator[Tiling]:
    """Heights are multiples of `step`, each as low as its count of blocks allows."""
    for (warpgroups, tiles), tallest in _tallest(mainloop).items():
        counts = range(cdiv(rows, tallest), min(cdiv(rows, 64), cdiv(rows, tallest) + 24) + 1)
        for height in dict.fromkeys(max(64, round_up(cdiv(rows, count), step)) for count in counts):
            tiling = Tiling(height, warpgroups, tiles, multicast=2, early_launch=1)
            if height > tallest:
                continue
            yield from (tiling, tiling._replace(multicast=1))
            yield from (tiling._replace(split_k=parts, multicast=1) for parts in (2, 3, 4) if stages >= 2 * parts)
            if STREAM_K and stages >= 2 * MOST_SHARES:
                yield tiling._replace(stream_k=True)


def _tallest(mainloop: Mainloop) -> dict[tuple[int, int], int]:
    """For each (warpgroups, tiles), the most rows whose accumulators fit in the registers."""
    if mainloop.promotes:
        return {(2, 1): 256, (3, 1): 192, (2, 2): 128, (1, 1): 128}
    return {(2, 1): 256, (3, 1): 128 if mainloop.crowded else 192, (2, 2): 96 if mainloop.crowded else 128, (1, 1): 256}
