"""A model of a GEMM's time in each tiling, for row counts at which the tensor cores bound it.

The time is that of the busiest SM: its whole waves of tiles, and then the last wave's tile or its share of those under
stream-K. benchmarks/tune_cost_model.py measures and fits the rates.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from thinbit.arithmetic import cdiv
from thinbit.kernels.gemm.sm90.config import MOST_SHARES, Tiling
from thinbit.kernels.gemm.sm90.mainloops import Mainloop

USABLE_SHARE = {1: 1.0, 2: 1.0, 3: 120 / 132, 4: 120 / 132}
"""Of the SMs, by the size of a cluster, which cannot span two of the GPU's GPCs."""
STREAM_K_ROWS = 2048
"""With more, the last wave is a small part of the time, and the power that idle SMs save speeds up the others."""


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
    share: float
    """What stream-K costs besides."""
    alone: float
    """A stage's time on an otherwise idle GPU, over that in a full wave."""


RATES = {
    "weight-only": Rates(0.68, 0.183, 0.213, 1.16, 2.79, 0.313, 4.64, 0.914),
    "row scales": Rates(0.351, 0.053, 0.223, 1.75, 2.58, 0.436, 4.63, 0.805),
    "block scales": Rates(0.383, 0.043, 0.294, 1.34, 2.58, 0.621, 3.69, 0.867),
}
"""By `family_of`. They were measured on an H200, whose SMs are the H100's."""
LAUNCH = 3.1


def microseconds(tiling: Tiling, rates: Rates, *, tiles: int, stages: int, processors: int) -> float:
    """For `tiles` tiles of y, each `stages` deep."""
    width, size = tiling.block_n // 64, tiling.split_k * tiling.multicast
    area, clusters = tiling.block_m / 256 * width, int(processors * USABLE_SHARE[size]) // size
    stage = math.cbrt((rates.multiply * area) ** 3 + (rates.feed * width + rates.stage) ** 3)  # a smooth maximum
    ending = area * (rates.store + rates.reduce * (tiling.split_k > 1))
    depth, (waves, left) = cdiv(stages, tiling.split_k), divmod(tiles, clusters)
    time = LAUNCH + waves * (depth * stage + ending) + rates.share * tiling.stream_k
    if not left:
        return time
    shares = min(clusters / left, MOST_SHARES) if tiling.stream_k else 1
    busy = left * shares * size / processors
    time += math.ceil(depth / shares) * stage * (rates.alone + (1 - rates.alone) * busy) + ending
    return time + (math.ceil(shares) + 1) * area * rates.exchange * tiling.stream_k


def family_of(mainloop: Mainloop) -> str | None:
    """None if the model does not cover it."""
    if mainloop.name == "weight_only":
        return "weight-only"
    return "block scales" if mainloop.has_block_scales else "row scales" if mainloop.is_dense_by_row else None


def handicap(tiling: Tiling) -> float:
    """Each tiling is a kernel to compile, so a rare one must gain more. A lone warpgroup is slower than modelled."""
    rarity = 0.01 * ((tiling.block_m % 16 > 0) + (tiling.block_m % 64 > 0) + tiling.stream_k)
    return 1 + rarity + 0.05 * (tiling.warpgroups == 1)


def candidates(mainloop: Mainloop, rows: int, stages: int, step: int) -> Iterator[Tiling]:
    """Only the most useful block has a height for every `step` rows. That halves the kernels, at a cost of 0.5%."""
    coarse = max(step, 32)
    for (warpgroups, tiles), tallest in _tallest(mainloop).items():
        fine = _heights(rows, range(128 + step, tallest + 1, step)) if (warpgroups, tiles) == (2, 1) else set()
        heights = _heights(rows, range(64, tallest + 1, coarse))
        for height in sorted(heights | fine):
            tiling = Tiling(height, warpgroups, tiles, multicast=2, early_launch=1)
            yield tiling
            if warpgroups > 1 and height in heights:
                yield from (tiling._replace(split_k=parts, multicast=1) for parts in (2, 3, 4) if stages >= 2 * parts)
            if stages >= 2 * MOST_SHARES and rows <= STREAM_K_ROWS:
                yield tiling._replace(stream_k=True)


def _heights(rows: int, allowed: range) -> set[int]:
    """For each count of blocks, the lowest that covers the rows."""
    return set({cdiv(rows, height): height for height in reversed(allowed)}.values())


def _tallest(mainloop: Mainloop) -> dict[tuple[int, int], int]:
    """For each (warpgroups, tiles), the most rows whose accumulators fit in the registers."""
    if mainloop.constants.get("PROMOTE_STEPS") == 1:  # it takes three warpgroups to hide a promotion each instruction
        return {(3, 1): 192}
    if mainloop.promotes:
        return {(2, 1): 256, (3, 1): 192, (2, 2): 128, (1, 1): 128}
    return {(2, 1): 256, (3, 1): 128 if mainloop.crowded else 192, (2, 2): 96 if mainloop.crowded else 128, (1, 1): 256}
