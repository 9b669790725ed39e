"""The kernels' sources, and which cut of the work suits a number of rows."""

from typing import NamedTuple

import torch

from thinbit.formats.schemes import Scheme
from thinbit.kernels.gemm.sm90.recipes import SM_SHARED_BYTES, recipe_for
from thinbit.kernels.jit.source import Source

THREADS = 128
BAND = 4
MAX_STAGES = 4


class Few(NamedTuple):
    """few_rows.cu explains the teams. `resident` blocks fit on an SM."""

    teams: int
    resident: int


class Many(NamedTuple):
    """many_rows.cu explains the fields. A group has at most `slots` rows."""

    slots: int
    teams: int
    resident: int
    steps: int


MANY = (Many(16, 1, 4, 4), Many(32, 2, 2, 4), Many(64, 2, 2, 4), Many(96, 4, 1, 2), Many(128, 4, 1, 1))


def cut_for(rows: int, experts: int, shape: tuple[int, int]) -> Few | Many:
    """As measured at the shapes of Qwen3-30B-A3B and Mixtral-8x7B. A group has room for 1.5 times the mean."""
    if rows > min(64, experts):
        return next((cut for cut in MANY if 1.5 * rows <= cut.slots * experts), MANY[-1])
    one_wave = rows * shape[0] <= 64 * 2 * 132
    return Few(3, 2) if one_wave or shape[1] >= 4096 else Few(1, 5)


def product(scheme: Scheme, dtype: torch.dtype, experts: int, cut: Few | Many) -> Source:
    recipe = recipe_for(Scheme(scheme.weights), dtype)
    if cut == Few(3, 2) and scheme.weights.format.name == "int8" and scheme.weights.group:
        cut = Few(2, 2)  # three teams would spill
    constants = {**recipe.constants, "TILE_BYTES": recipe.tile_bytes, "EXPERTS": experts}
    constants |= {name.upper(): value for name, value in cut._asdict().items()}
    if isinstance(cut, Few):
        return Source.of("gemm/sm90/grouped/few_rows.cu", constants, threads=128 * cut.teams)
    stage, rest = cut.slots * 256 + cut.teams * recipe.tile_bytes, cut.slots * 8
    stages = min(MAX_STAGES, (SM_SHARED_BYTES // cut.resident - 1024 - rest) // stage)
    return Source.of(
        "gemm/sm90/grouped/many_rows.cu",
        constants | {"STAGES": stages, "BAND": BAND},
        threads=128 * cut.teams,
        shared_bytes=max(stages * stage, cut.slots * (128 * cut.teams + 16)) + rest,
        generated=recipe.instruction.function(cut.slots),
    )


def sort_rows(experts: int) -> Source:
    return Source.of("gemm/sm90/grouped/sort_rows.cu", {"EXPERTS": experts}, threads=1024, beside_products=True)


def combine(dtype: torch.dtype, shares: torch.dtype, chosen: int) -> Source:
    constants = {"FLOAT16": dtype == torch.float16, "WIDE_SHARES": shares == torch.float32, "CHOSEN": chosen}
    return Source.of("gemm/sm90/grouped/combine.cu", constants, threads=THREADS)
