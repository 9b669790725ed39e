"""Which tiling a portable GEMM gets, from the card's SM count and shared memory."""

from collections.abc import Iterator
from dataclasses import replace

from thinbit.arithmetic import cdiv
from thinbit.kernels.gemm.portable.config import Config, Tiling

MOST_FUSED_ROWS = 64


def block_rows(rows: int) -> int:
    return next((count for count in (1, 4, 8, 16, 32, 64) if rows <= count), 128)


def choose(base: Config, rows: int, shape: tuple[int, int], processors: int) -> Config:
    """`base` with a tiling, and how many blocks split K."""
    outputs, inputs = shape
    config = next(each for tiling in _candidates(base, rows) if (each := replace(base, tiling=tiling)).stages)
    tiling = config.tiling
    tiles = cdiv(rows, tiling.block_m) * cdiv(outputs, tiling.block_n)
    if config.direct or base.experts:
        return config
    return replace(config, splits=max(1, min(processors // tiles, inputs // (2 * config.stage_k * tiling.slices), 8)))


def _candidates(base: Config, rows: int) -> Iterator[Tiling]:
    block_m, paired = block_rows(rows), bool(base.epilogue and base.epilogue.paired)
    if block_m <= 8:
        for resident in (4, 2, 1):
            yield Tiling(block_m, 1, 1 + paired, slices=4, resident=resident)
    elif block_m <= 32:
        yield Tiling(block_m, 2, 2, slices=2, parts=2 if base.tiled else 1)
    elif block_m == 64:
        yield Tiling(64, 4, 2, parts=2) if base.tiled else Tiling(64, 4, 2, warps_m=2)
    yield Tiling(128, 4, 2, warps_m=2)
    yield Tiling(64, 4, 2, warps_m=2)
