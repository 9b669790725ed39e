"""Which kernel and tiling a decoding step's GEMM gets. benchmarks/tune_decoding.py writes decode_tilings.json."""

import functools
import json
from dataclasses import replace
from pathlib import Path

from thinbit.arithmetic import cdiv, round_up
from thinbit.formats.schemes import Scheme
from thinbit.kernels.gemm.kernel import FRAGMENT_ROWS, Epilogue, Fusion, Problem
from thinbit.kernels.gemm.sm90 import tilings
from thinbit.kernels.gemm.sm90.config import Config, RowsConfig, SmallConfig, Tiling
from thinbit.kernels.gemm.sm90.epilogues import NORM, RESIDUAL, SWIGLU
from thinbit.kernels.gemm.sm90.mainloops import mainloop_for

TABLE = Path(__file__).with_name("decode_tilings.json")
"""{"FAMILY ROWS EPILOGUE KxN": a tiling's fields, joined by commas}"""
ROWS = (1, 8, 16, FRAGMENT_ROWS)
"""A call takes the tiling of the first count that is not below its own."""
GEMV_ROWS = 16
"""Up to this many, int4 takes gemv_rows.cu."""
MOST_ROWS = {NORM: (4096, 4096), SWIGLU: (128, 4096), RESIDUAL: (64, FRAGMENT_ROWS)}
"""With float and with quantized activations. Past the lower ones, a separate kernel for the epilogue is faster."""
SMS = 132
USABLE_SMS = {1: SMS, 2: SMS, 4: 124, 8: 112}
"""By the size of a cluster, which cannot span two of the GPU's GPCs."""
HEAD_OUTPUTS, MEASURED_HEAD = 3 * SMS * 64, (4096, 128256)
"""A wider GEMM takes several waves of blocks, and so the tiling of the head that was measured."""
PROLOGUE_COLUMNS = 5376
"""The longest row that a prologue holds without spills."""
NARROW_GEMV = (
    Tiling(8, 1, 2, slices=2, resident=2, in_flight_kb=36),
    Tiling(8, 1, 2, slices=2, resident=3, in_flight_kb=27),
)
WIDE_GEMV = (
    Tiling(8, 1, 1, slices=2, resident=3, in_flight_kb=27),
    Tiling(8, 2, 1, resident=3, in_flight_kb=36),
    Tiling(8, 2, 1, resident=2, in_flight_kb=36),
)
OTHERS = (Tiling(8, 1, 1, resident=3), Tiling(8, 1, 1, slices=2), Tiling(8, 2, 1, resident=2))
"""The blocks that `_evenest` picks from: for a GEMV of under 8 bits, for one of 8, and for any other GEMM."""


def family_of(scheme: Scheme) -> str:
    if scheme.is_float:
        return "float"
    family = tilings.family_of(scheme)
    return "fp8+fp8" if family.startswith("fp8") and scheme.dynamic else family


def has_gemv(scheme: Scheme) -> bool:
    return not scheme.dynamic and not scheme.is_float


def has_gemv_rows(scheme: Scheme, rows: int) -> bool:
    return 1 < rows <= GEMV_ROWS and has_gemv(scheme) and family_of(scheme) == "int4"


def decode_config(problem: Problem, fusion: Fusion) -> Config | SmallConfig | None:
    """None for more rows than any tiling has, and for a prologue that does not pay."""
    if fusion.rows > ROWS[-1]:
        return tall_config(problem, fusion)
    config = small_config(problem, fusion) or pipelined_config(problem, fusion)
    return _with_prologue(config) if fusion.prologue else config


def tall_config(problem: Problem, fusion: Fusion) -> Config | None:
    """For more rows than the table has: the tiling of a plain GEMM. Gate and up must meet in one warp's registers."""
    limits = MOST_ROWS[measured_like(fusion.epilogue)]
    if fusion.rows > limits[problem.scheme.dynamic] or problem.scheme.is_float:
        return None
    tiling = tilings.tiling_for(problem, fusion.rows, epilogue=fusion.epilogue)
    config = Config(problem, tiling, fusion.epilogue, fusion.weights)
    return config if config.stages and not (fusion.epilogue.paired and config.reduces) else None


def _with_prologue(config: Config | SmallConfig) -> Config | None:
    """Each block repeats the prologue and holds its row in registers, so the blocks must be few, and the row short."""
    if not (isinstance(config, Config) and config.file == "gemv"):
        return None
    (outputs, inputs), tiling = config.problem.shape, config.tiling
    waves = cdiv(tiling.work_tiles(1, outputs) * tiling.split_k, SMS * int(tiling.resident))
    spills = inputs > PROLOGUE_COLUMNS or (config.problem.scheme.weights.element.bits == 6 and tiling.resident == 3)
    config = replace(config, prologue=True)
    return config if waves <= 2 and not spills and config.source() else None


def small_config(problem: Problem, fusion: Fusion) -> SmallConfig | None:
    """For a weight so small that the GPU's registers hold it, beside that of the GEMM before it.

    The limits are where the pipelined kernels were measured to win. A float weight's bytes reach them sooner, but
    its rows must be long enough to fill a pipeline at all.
    """
    (outputs, inputs), scheme = problem.shape, problem.scheme
    if scheme.is_float:
        small = outputs * inputs < 2 << 20 or inputs <= 640
    else:
        small = outputs * inputs <= 5 << 20 and min(outputs, inputs) <= 1024
    if not small or scheme.dynamic or inputs % 8 or inputs > 6144:
        return None
    rows = 1 if fusion.rows == 1 else round_up(fusion.rows, 8)
    return SmallConfig(problem, fusion.epilogue, fusion.weights, rows, k_tiles=cdiv(inputs, 128 * 16))


def _rows_config(problem: Problem, fusion: Fusion) -> RowsConfig | None:
    """A shape that was not measured takes the GEMV's tiling, which beats wgmma only up to 8 rows."""
    if not has_gemv_rows(problem.scheme, fusion.rows):
        return None
    rows = round_up(fusion.rows, 8)
    tiling = _measured(problem, fusion.epilogue, rows)
    if tiling is None and rows == 8:
        tiling = _measured(problem, fusion.epilogue, 1) or _evenest(problem, fusion.epilogue, 1)
    if tiling is None:
        return None
    mainloop = mainloop_for(problem.scheme, problem.dtype)
    crowded = tiling.tiles == 2 and tiling.slices > 1 and tiling.slices * tiling.resident >= (6 if rows == 8 else 4)
    if crowded and (
        mainloop.constants["GROUP"] < 128 or mainloop.constants["SCALE_BYTES"] == 4
    ):  # its scales would spill
        tiling = tiling._replace(slices=tiling.slices - 1)
    config = RowsConfig(problem, tiling.fitted(mainloop, problem.shape[1]), fusion.epilogue, fusion.weights)
    return config if config.source() else None


def pipelined_config(problem: Problem, fusion: Fusion) -> Config:
    """The tiling that was measured for this shape, or else the one that fills the GPU most evenly."""
    if few := _rows_config(problem, fusion):
        return few
    rows = next(count for count in ROWS if count >= fusion.rows)
    # Where gemv_rows.cu serves, the table's tilings are its own.
    tiling = None if has_gemv_rows(problem.scheme, rows) else _measured(problem, fusion.epilogue, rows)
    tiling = tiling or _evenest(problem, fusion.epilogue, rows)
    tiling = tiling.fitted(mainloop_for(problem.scheme, problem.dtype), problem.shape[1])
    # A long row, or a format with larger tiles than its family's, may need the whole SM, and then fewer slices.
    configs = [
        Config(problem, tiling._replace(resident=resident, slices=slices), fusion.epilogue, fusion.weights, gemv)
        for gemv in (rows == 1 and has_gemv(problem.scheme), False)
        for resident, slices in ((tiling.resident, tiling.slices), (1, tiling.slices), (1, 1))
    ]
    return next(config for config in configs if config.source())


def _measured(problem: Problem, epilogue: Epilogue, rows: int) -> Tiling | None:
    outputs, inputs = problem.shape
    is_head = outputs > HEAD_OUTPUTS and measured_like(epilogue) is NORM
    shapes = measured_tilings()[family_of(problem.scheme), rows, measured_like(epilogue).name]
    return shapes.get(MEASURED_HEAD if is_head else (inputs, outputs))


def _evenest(problem: Problem, epilogue: Epilogue, rows: int) -> Tiling:
    """A GEMM ends with its busiest SM, so all should hold as many blocks as they have room for, in one wave.

    On the measured shapes, this comes within 0.4 to 1 us of the best tiling, on average.
    """
    (outputs, inputs), scheme = problem.shape, problem.scheme
    blocks = (
        OTHERS if rows > 1 or not has_gemv(scheme) else WIDE_GEMV if scheme.weights.element.bits == 8 else NARROW_GEMV
    )
    stages = cdiv(inputs, mainloop_for(scheme, problem.dtype).stage_k)

    def cost(tiling: Tiling) -> float:
        count, resident = cdiv(outputs, tiling.block_n) * tiling.split_k, int(tiling.resident)
        waves = cdiv(count, USABLE_SMS[tiling.split_k] * resident)
        return waves * (SMS * resident / count + 0.25) + 0.005 * tiling.split_k

    options = [
        tiling._replace(block_m=max(rows, 8), split_k=split_k, early_launch=1)
        for tiling in blocks
        for split_k in USABLE_SMS
        if (split_k == 1 or split_k * tiling.slices <= stages) and (tiling.block_n > 64 or not epilogue.paired)
    ]
    return min(options, key=cost)


def measured_like(epilogue: Epilogue) -> Epilogue:
    return SWIGLU if epilogue.paired else NORM if epilogue.divides_by_rms else RESIDUAL


@functools.cache
def measured_tilings() -> dict[tuple[str, int, str], dict[tuple[int, int], Tiling]]:
    result: dict[tuple[str, int, str], dict[tuple[int, int], Tiling]] = {}
    for case, text in json.loads(TABLE.read_bytes()).items():
        family, rows, epilogue, shape = case.split()
        inputs, outputs = map(int, shape.split("x"))
        result.setdefault((family, int(rows), epilogue), {})[inputs, outputs] = Tiling(*json.loads(f"[{text}]"))
    return result
