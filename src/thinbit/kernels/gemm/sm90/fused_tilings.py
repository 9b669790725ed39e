"""Which tiling a fused product gets. fused_tilings.json holds what benchmarks/tune_decoding.py measured on an H100."""

import functools
import json
from pathlib import Path

from thinbit.formats.schemes import Scheme
from thinbit.kernels.gemm.kernel import Problem
from thinbit.kernels.gemm.sm90 import tilings
from thinbit.kernels.gemm.sm90.recipes import Fusion, Tiling, recipe_for

TABLE = Path(__file__).with_name("fused_tilings.json")
"""{"FAMILY ROWS ENDING KxN": a tiling's fields, joined by commas}"""
ROWS = (1, 8, 16, 32)
"""A call takes the tiling of the first count that is not below its own."""
SMS = 132


def family_of(scheme: Scheme) -> str:
    if scheme.is_float:
        return "float"
    family = tilings.family_of(scheme)
    return "fp8+fp8" if family.startswith("fp8") and scheme.dynamic else family


def for_rows(fusion: Fusion, scheme: Scheme, inputs: int, rows: int) -> Fusion:
    """One row of a weight-only product has a kernel of its own."""
    return fusion._replace(row_length=inputs) if rows == 1 and not scheme.dynamic and not scheme.is_float else fusion


@functools.cache
def fused_tiling(problem: Problem, fusion: Fusion, rows: int) -> tuple[Fusion, Tiling]:
    """That of the most similar shape, with K split so that it has about as many blocks."""
    (outputs, inputs), recipe = problem.shape, recipe_for(problem.scheme, problem.dtype)
    count = next(count for count in ROWS if count >= rows)
    shapes = measured_tilings()[family_of(problem.scheme), count, fusion.ending]
    measured = tilings.most_alike(shapes, outputs, inputs)[0]
    tiling, stages = shapes[measured], -(-inputs // recipe.stage_k)
    if measured != (inputs, outputs):
        most = -(-measured[1] // tiling.block_n * tiling.split // SMS) * SMS // -(-outputs // tiling.block_n)
        tiling = tiling._replace(split=max(s for s in (1, 2, 4, 8) if s == 1 or s <= min(most, stages // tiling.teams)))
    tiling = recipe.fitted(tiling, inputs)
    # A long row, or a format with larger tiles than its family's, may need the whole SM, and then fewer teams.
    choices = [
        (each, tiling._replace(resident=resident, teams=teams))
        for each in (for_rows(fusion, problem.scheme, inputs, rows), fusion)
        for resident, teams in ((tiling.resident, tiling.teams), (1, tiling.teams), (1, 1))
    ]
    return next((each, tiling) for each, tiling in choices if recipe.source(tiling, outputs, each))


@functools.cache
def measured_tilings() -> dict[tuple[str, int, str], dict[tuple[int, int], Tiling]]:
    result: dict[tuple[str, int, str], dict[tuple[int, int], Tiling]] = {}
    for case, text in json.loads(TABLE.read_bytes()).items():
        family, rows, ending, shape = case.split()
        inputs, outputs = map(int, shape.split("x"))
        result.setdefault((family, int(rows), ending), {})[inputs, outputs] = Tiling(*json.loads(f"[{text}]"))
    return result
