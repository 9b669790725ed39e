"""Tilings for dense 8-bit GEMMs of a few waves, as in an encoder at a small batch, where latency is much of the time.

benchmarks/tune_small_tilings.py measures them, and fits their rates.
"""

import operator

from thinbit.arithmetic import cdiv
from thinbit.kernels.gemm.sm90.config import Tiling

ROWS = range(65, 2049)
MOST_WEIGHTS = 1280 * 5120
"""The rates were measured within these."""
RATES = {
    Tiling(32, 1, 1, resident=2, early_launch=1): (3.33, 0.041, 0.126, 0.088),
    Tiling(64, 1, 1, early_launch=1): (2.657, 0.78, 0.176, 0.106),
    Tiling(64, 1, 1, split_k=2, resident=2, early_launch=1): (4.092, 0.0, 0.114, 0.241),
    Tiling(64, 1, 1, split_k=4, early_launch=1): (3.858, 0.0, 0.053, 0.329),
    Tiling(128, 1, 1, multicast=2, early_launch=1): (3.189, 0.839, 0.246, 0.112),
    Tiling(128, 2, 1, multicast=2, early_launch=1): (4.202, 0.448, 0.278, 0.253),
    Tiling(128, 3, 1, multicast=2, early_launch=1): (5.047, -0.248, 0.387, 0.438),
    Tiling(192, 3, 1, multicast=2, early_launch=1): (5.058, 0.443, 0.571, 0.445),
    Tiling(256, 2, 1, multicast=2, early_launch=1): (4.364, 0.885, 0.583, 0.365),
}
"""Microseconds for each of `terms`."""


def terms(tiling: Tiling, rows: int, shape: tuple[int, int], processors: int, batch: int = 1) -> list[float] | None:
    """One launch, its waves, the stages of the busiest SM, and those of the mean one. None if the tiling is unfit."""
    size, stages = tiling.split_k * tiling.multicast, cdiv(shape[1], 128)
    clusters = (processors if size <= 2 else processors * 10 // 11) // size  # a cluster cannot span two GPCs
    tiles = batch * tiling.work_tiles(rows, shape[0])
    waves, own = cdiv(tiles, clusters), cdiv(stages, tiling.split_k)
    if tiling.split_k > 1 and (waves > 1 or stages < tiling.split_k):
        return None
    return [1, waves, waves * own, tiles / clusters * own]


def small_tiling(rows: int, shape: tuple[int, int], processors: int, batch: int, *, batched: bool) -> Tiling | None:
    """`rows` are those of the whole batch. A `batched` epilogue stores by TMA. None for a larger problem."""
    if rows not in ROWS or shape[0] * shape[1] > MOST_WEIGHTS:
        return None
    times = {}
    for tiling, rates in RATES.items():
        counts = terms(tiling, rows // batch, shape, processors, batch)
        if counts and not (batched and (tiling.split_k > 1 or tiling.block_m < 64)):
            times[tiling] = sum(map(operator.mul, rates, counts))
    return min(times, key=times.__getitem__)
