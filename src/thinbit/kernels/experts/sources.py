"""The kernels' sources, and which cut of the work suits a number of rows."""

from typing import NamedTuple

import torch

from thinbit.formats.schemes import Scheme
from thinbit.kernels.hopper.recipes import SM_SHARED_BYTES, recipe_for
from thinbit.kernels.nvrtc.source import Source

THREADS = 128
BAND = 4


class Few(NamedTuple):
    """few_rows.cu explains the fields."""

    teams: int
    depth: int
    resident: int
    ahead: int = 0


class Many(NamedTuple):
    """many_rows.cu explains the fields."""

    slots: int
    teams: int
    resident: int
    stages: int = 4
    steps: int = 4
    early: bool = False


def cut_for(rows: int, experts: int, shape: tuple[int, int]) -> Few | Many:
    if rows <= min(128, 3 * experts):
        return Few(3, 2, 2, 16) if rows * shape[0] <= 64 * 264 else Few(1, 2, 5)
    slots = next((slots for slots in (16, 32, 64) if rows * 3 <= slots * experts * 2), 128)
    return Many(slots, 2, 2, steps=2 if slots == 128 else 4)


def product(scheme: Scheme, dtype: torch.dtype, experts: int, cut: Few | Many) -> Source:
    recipe = recipe_for(Scheme(scheme.weights), dtype)
    constants = {**recipe.constants, "TILE_BYTES": recipe.tile_bytes, "EXPERTS": experts}
    constants |= {name.upper(): value for name, value in cut._asdict().items()}
    if isinstance(cut, Few):
        return Source.of("experts/few_rows.cu", constants, threads=128 * cut.teams)
    stage, rest = cut.slots * 256 + cut.teams * recipe.tile_bytes, cut.slots * 8
    stages = min(cut.stages, (SM_SHARED_BYTES // cut.resident - 1024 - rest) // stage)
    return Source.of(
        "experts/many_rows.cu",
        constants | {"STAGES": stages, "BAND": BAND},
        threads=128 * cut.teams,
        shared_bytes=max(stages * stage, cut.slots * (128 * cut.teams + 16)) + rest,
        generated=recipe.instruction.function(cut.slots),
    )


def sort_rows(experts: int) -> Source:
    return Source.of("experts/sort_rows.cu", {"EXPERTS": experts}, threads=1024, beside_products=True)


def combine(dtype: torch.dtype, shares: torch.dtype, chosen: int) -> Source:
    constants = {"FLOAT16": dtype == torch.float16, "WIDE_SHARES": shares == torch.float32, "CHOSEN": chosen}
    return Source.of("experts/combine.cu", constants, threads=THREADS)
