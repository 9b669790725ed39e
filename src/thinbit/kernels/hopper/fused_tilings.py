import functools
from thinbit.kernels.hopper.recipes import Fusion, Tiling, recipe_for
from thinbit.kernels.kernel import Problem

ROWS = (8, 16, 32)


@functools.cache
def fused_tiling(problem: Problem, fusion: Fusion, rows: int) -> Tiling:
    block_m = next(r for r in ROWS if r >= rows)
    recipe = recipe_for(problem.scheme, problem.dtype)
    outputs, inputs = problem.shape
    if fusion.ending == "gated" or outputs > 20000:
        t = Tiling(block_m, 2, 1, 1, 1, 1, 2, 2)
    else:
        t = Tiling(block_m, 1, 1, 2, 1, 2 if recipe.instruction.w_in_registers else 1, 2, 2)
    t = recipe.fitted(t, inputs)
    return t if recipe.source(t, outputs, fusion) else t._replace(resident=1)
