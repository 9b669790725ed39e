"""Which tiling a portable GEMM gets: of those that fit the card's shared memory, the one that a model finds fastest."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from thinbit.arithmetic import cdiv
from thinbit.formats.elements import INT8
from thinbit.kernels.gemm.kernel import Shape
from thinbit.kernels.gemm.portable.config import Config, Tiling
from thinbit.kernels.gemm.sm90.epilogues import RESIDUAL

MOST_FUSED_ROWS = 64
MOST_SPLITS = 16


def _few_rows(block_m: int) -> tuple[Tiling, ...]:
    return (
        Tiling(block_m, 1, 2, slices=8),
        Tiling(block_m, 1, 2, slices=4, resident=2),
        Tiling(block_m, 2, 1, slices=4),
        Tiling(block_m, 1, 1, slices=4, resident=2),
        Tiling(block_m, 1, 3, slices=4, parts=2),
        Tiling(block_m, 2, 2, slices=2, parts=2),
        Tiling(block_m, 4, 2, resident=2),
        Tiling(block_m, 7, 2, parts=2),
    )


TILINGS = {
    1: (
        Tiling(1, 1, 2, slices=8, stages=3),
        Tiling(1, 1, 3, slices=8, stages=3),
        Tiling(1, 1, 1, slices=8, resident=2),
        Tiling(1, 2, 1, slices=4),
        Tiling(1, 1, 1, slices=4, resident=4),
        Tiling(1, 1, 2, slices=4, resident=2),
        Tiling(1, 1, 4, slices=2, resident=4),
        Tiling(1, 2, 2, slices=2, resident=2),
    ),
    **{block_m: _few_rows(block_m) for block_m in (4, 8, 16)},
    32: (
        Tiling(32, 4, 1, slices=2, resident=2),
        Tiling(32, 2, 1, slices=4),
        Tiling(32, 2, 2, slices=2, parts=2),
        Tiling(32, 2, 3, parts=4),
        Tiling(32, 4, 2, resident=2),
        Tiling(32, 4, 4, parts=2),
        Tiling(32, 4, 1, warps_m=2),
    ),
    64: (
        Tiling(64, 2, 1, slices=4),
        Tiling(64, 2, 2, parts=2, resident=2),
        Tiling(64, 2, 3, parts=4),
        Tiling(64, 4, 2, resident=2),
        Tiling(64, 4, 2, warps_m=2),
        Tiling(64, 7, 2),
        Tiling(64, 4, 1, warps_m=2),
    ),
    128: (Tiling(128, 4, 2, warps_m=2), Tiling(128, 4, 4, warps_m=2)),
}
"""By the rows of a block."""


def choose(base: Config, rows: int, shape: Shape, processors: int, groups: int = 1) -> Config:
    """`base` with a tiling and a count of splits. For experts, `rows` are those of each of the `groups`."""
    options = _options(base, rows, shape, processors)
    return min(options, key=partial(_microseconds, rows=rows, shape=shape, processors=processors, groups=groups))


def candidates(base: Config, block_m: int) -> list[Config]:
    configs = (replace(base, tiling=tiling) for tiling in TILINGS[block_m])
    return [config for config in configs if _is_valid(config) and config.stages]


def _is_valid(config: Config) -> bool:
    tiling = config.tiling
    if config.epilogue and config.epilogue.paired and tiling.block_n % 32:
        return False
    if config.epilogue == RESIDUAL and config.card[0] == 10 and tiling.fragments >= 16 * tiling.threads // 32:
        return False  # a warp holds the hidden state of each of its fragments, and with 16 it spills
    return (config.tiled or tiling.parts == 1) and tiling.strips * tiling.block_m // tiling.warps_m <= _most_held(
        config
    )


def _most_held(config: Config) -> int:
    """How many strips times rows a warp can accumulate without spills."""
    tiling, scheme = config.tiling, config.scheme
    fp8 = scheme.dynamic and scheme.weights.element != INT8
    if fp8 and config.card[0] == 10:  # it runs an FP8 mma.sync as conversions and float16 MMAs
        fits = tiling.resident == 1 and (tiling.strips == 1 or not scheme.weights.sparse)
        return fits * (32 if scheme.weights.sparse else 64)
    if scheme.weights.sparse or scheme.accumulation == "acc32":
        return 64
    return 192 if config.tiled or fp8 or scheme.activations.group else 256


def _options(base: Config, rows: int, shape: Shape, processors: int) -> Iterator[Config]:
    own = next((block_m for block_m in TILINGS if rows <= block_m), 128)
    lower = [] if base.epilogue else [block_m for block_m in (32, 64) if block_m < own]
    for block_m in (own, *lower):
        for config in candidates(base, block_m):
            tiling = config.tiling
            room = processors * tiling.resident // (cdiv(rows, block_m) * cdiv(shape[0], tiling.block_n))
            most = 1 if base.experts else min(MOST_SPLITS, shape[1] // (config.stage_k * tiling.slices))
            split = (replace(config, splits=min(count, most)) for count in (room, room // 2))
            yield from (config, *(each for each in split if each.splits > 1 and each.stages))


def _microseconds(config: Config, *, rows: int, shape: Shape, processors: int, groups: int) -> float:
    """The time of the busiest SM. The constants are fitted to timings on Hopper."""
    (outputs, inputs), tiling, splits = shape, config.tiling, config.splits
    blocks = cdiv(groups * cdiv(rows, tiling.block_m) * cdiv(outputs, tiling.block_n) * splits, processors)
    waves, stages = cdiv(blocks, tiling.resident), cdiv(cdiv(inputs, config.stage_k), splits)

    dequantized = config.tiled * tiling.block_n // 16 * tiling.warps_m * (0.5 if tiling.block_m == 1 else 1)
    stage = 0.00095 * tiling.fragments * config.x_row_bytes / 32 + 0.012 * dequantized + 0.019 * tiling.slice_warps
    warps = min(blocks, tiling.resident) * tiling.threads / 32
    computing = blocks * stages * stage * (1 + 2.4 / warps)
    waiting = 0.58 * waves * cdiv(stages, tiling.slices) / (config.stages - (tiling.slice_warps > 1))
    reading = groups * outputs * inputs * config.weight_bits / 8 / processors / 30e3

    finishing = 0.71 * waves + 0.0056 * blocks * tiling.fragments * tiling.slices * tiling.parts
    reducing = (splits > 1) * (1.2 + 0.0061 * splits * tiling.fragments)
    return float((computing**3 + waiting**3 + reading**3) ** (1 / 3) + finishing + reducing)
