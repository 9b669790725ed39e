"""Which tiling a product gets. tilings.json holds the ones that benchmarks/tune_tilings.py measured on an H100."""

import functools
import json
import math
from collections.abc import Iterable
from pathlib import Path

from thinbit.formats.schemes import Scheme
from thinbit.kernels.gemm.sm90.recipes import Recipe, Tiling, promote_steps

TABLE = Path(__file__).with_name("tilings.json")
"""{family: {"KxN": a tiling for each of ROWS, as its fields joined by commas, with spaces between tilings}}"""
ROWS = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192)
"""A call takes the tiling of the first count that is not below its own, or else of the last."""
WAVE_ROWS = 2048
WAVE_COSTS = {
    Tiling(256, 2, 1, crew=2, eager=1): (1.0, 1.08),
    Tiling(224, 2, 1, crew=2, eager=1): (1.05, 1.1),
    Tiling(192, 3, 1, crew=2, eager=1): (1.01, 1.03),
    Tiling(128, 3, 1, crew=2, eager=1): (1.11, 1.11),
}
"""An 8-bit product's relative time for each result on an H100, without and with promotion of its sums."""


def family_of(scheme: Scheme) -> str:
    """The scheme that was measured for this one: the two move as many bytes, and decode them alike."""
    element = scheme.weights.format.element
    assert element is not None
    if not scheme.dynamic:
        return "int4" if element.unsigned else {8: "fp8", 6: "mxfp6", 4: "mxfp4"}[element.bits]
    if element.unsigned:
        return "int4+fp8"
    return "fp8:2of4+fp8" if scheme.weights.sparse else "fp8+fp8" if promote_steps(scheme) else "fp8+fp8:fast"


def ranked(scheme: Scheme, recipe: Recipe, shape: tuple[int, int], step: int) -> list[Tiling]:
    """The tilings for ROWS[step] that can run this weight, from the measured shape most like it to the least."""
    (outputs, inputs), shapes = shape, measured_tilings()[family_of(scheme)]
    tilings = [recipe.fitted(shapes[measured][step], inputs) for measured in most_alike(shapes, outputs, inputs)]
    return [tiling for tiling in dict.fromkeys(tilings) if recipe.source(tiling, outputs)]


def fewest_waves(rows: int, outputs: int, processors: int, *, promotes: bool, images: int = 1) -> Tiling:
    """For a dense 8-bit product of more than WAVE_ROWS rows, where a last wave that is nearly empty costs the most."""

    def cost(tiling: Tiling) -> float:
        jobs = images * -(-rows // images // tiling.block_m) * -(-outputs // (tiling.block_n * tiling.crew))
        return -(-jobs // (processors // tiling.crew)) * tiling.block_m * tiling.block_n * WAVE_COSTS[tiling][promotes]

    return min(WAVE_COSTS, key=cost)


def most_alike(shapes: Iterable[tuple[int, int]], outputs: int, inputs: int) -> list[tuple[int, int]]:
    """Sorts measured shapes, each (inputs, outputs), by how well their tilings should suit this one."""

    def distance(measured: tuple[int, int]) -> float:
        # A tiling made for fewer outputs could need a second wave of blocks. One made for more only idles a few SMs.
        wider = math.log2(measured[1] / outputs)
        return max(wider, -4 * wider) + abs(math.log2(measured[0] / inputs)) / 4

    return sorted(shapes, key=distance)


@functools.cache
def measured_tilings() -> dict[str, dict[tuple[int, int], list[Tiling]]]:
    result: dict[str, dict[tuple[int, int], list[Tiling]]] = {}
    for family, shapes in json.loads(TABLE.read_bytes()).items():
        for name, text in shapes.items():
            inputs, outputs = map(int, name.split("x"))
            result.setdefault(family, {})[inputs, outputs] = [Tiling(*map(int, t.split(","))) for t in text.split()]
    return result
