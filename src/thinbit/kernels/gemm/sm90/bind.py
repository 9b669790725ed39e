"""From a problem to a function of x: the cast of the activations, then the product in the tiling for its rows."""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from thinbit.formats.schemes import Scheme, for_activations
from thinbit.kernels.gemm.kernel import Problem, Run
from thinbit.kernels.gemm.sm90.product import Product
from thinbit.kernels.gemm.sm90.recipes import Tiling, recipe_for, widening_source
from thinbit.kernels.gemm.sm90.tilings import ROWS, WAVE_ROWS, fewest_waves, ranked
from thinbit.kernels.gemm.sm90.units import COLUMNS as UNIT_COLUMNS
from thinbit.kernels.gemm.sm90.units import ROWS as UNIT_ROWS
from thinbit.kernels.jit.launch import aligned, load
from thinbit.kernels.jit.source import Source
from thinbit.kernels.quantize import run as casts
from thinbit.kernels.quantize.sources import Cast


def bind(problem: Problem, rank: int = 0) -> Run:
    """`rank` counts down the likeliest tilings."""
    prepare, product = input_cast(problem), products(problem, rank)

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return product(x.shape[0])(*prepare(x), parts, bias)

    return run


def bind_rounded(problem: Problem) -> Run:
    """For pairs of formats that no tensor core multiplies: x is rounded to its format and widened again."""
    spec = for_activations(problem.scheme.activations)
    weight_only = bind(replace(problem, scheme=Scheme(problem.scheme.weights)))
    return lambda x, parts, bias: weight_only(casts.dequantize(casts.quantize(x, spec), x.dtype), parts, bias)


def bind_widened(problem: Problem) -> Run:
    """With thousands of rows, decoding the weight once for cuBLAS costs less than decoding it for every block of x."""
    function, (outputs, inputs) = load(widening_source(problem.scheme, problem.dtype), problem.device), problem.shape

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        units, (down, across, _) = aligned(parts[0]), parts[0].shape
        weight = x.new_empty((down * UNIT_ROWS, across * UNIT_COLUMNS))
        function(down * across, units.data_ptr(), parts[1].data_ptr(), weight.data_ptr(), outputs, across)
        return linear(x, weight[:outputs, :inputs], bias)

    return run


def products(problem: Problem, rank: int = 0) -> Callable[[int], Product]:
    """The product for a count of rows. Each is compiled when it is first needed."""
    recipe = recipe_for(problem.scheme, problem.dtype)

    @functools.cache
    def tiled(tiling: Tiling) -> Product:
        return Product(problem, recipe, tiling)

    return functools.lru_cache(1024)(lambda rows: tiled(tiling_for(problem, rows, rank)))


def source(problem: Problem, rows: int, rank: int = 0) -> Source | None:
    """Of the product that `bind` runs for this count of rows."""
    return recipe_for(problem.scheme, problem.dtype).source(tiling_for(problem, rows, rank), problem.shape[0])


def tiling_for(problem: Problem, rows: int, rank: int = 0, *, images: int = 1) -> Tiling:
    """The rows are shared equally by `images`, each of which starts a new block."""
    recipe = recipe_for(problem.scheme, problem.dtype)
    if rank == 0 and rows > WAVE_ROWS and recipe.is_dense_by_row and min(problem.shape) >= 1024:
        processors = torch.cuda.get_device_properties(problem.device).multi_processor_count
        return fewest_waves(rows, problem.shape[0], processors, promotes=recipe.promotes, images=images)
    step = bisect.bisect_left(ROWS, rows, hi=len(ROWS) - 1)
    tiling = ranked(problem.scheme, recipe, problem.shape, step)[: rank + 1][-1]
    short = tiling if problem.scheme.dynamic else tiling.shortened(rows)
    return short if recipe.source(short, problem.shape[0]) else tiling


def input_cast(problem: Problem) -> Callable[[Tensor], tuple[Tensor, Tensor | None]]:
    """From x to what `Product` takes, and its scales."""
    scheme, inputs = problem.scheme, problem.shape[1]
    if scheme.dynamic:
        cast = Cast(for_activations(scheme.activations), inputs, problem.dtype)
        return casts.product_input(cast, problem.device, interleaved=scheme.weights.format.name == "int4")
    if inputs % 8:
        return lambda x: (pad(x, (0, -inputs % 8)), None)
    return lambda x: (aligned(x), None)
