"""Measures tilings at 128 to 2,048 rows on an H100 or H200, and prints the rates for sm90/cost_model.py.

Usage: python benchmarks/tune_cost_model.py   (needs scipy)
"""

import math
from collections.abc import Iterator
from functools import partial
from statistics import median

import torch
from scipy.optimize import least_squares

from thinbit.bench.presets import LINEAR
from thinbit.formats.encoding import encode_weight
from thinbit.formats.schemes import parse
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import Operand, Problem, Weight
from thinbit.kernels.gemm.sm90 import cost_model
from thinbit.kernels.gemm.sm90.config import Config, Tiling
from thinbit.kernels.gemm.sm90.launch import Gemm, input_quantizer
from thinbit.kernels.gemm.sm90.mainloops import mainloop_for
from thinbit.measure import cards
from thinbit.measure.timing import copies_for_cold_cache, microseconds

CUDA = torch.device("cuda", 0)
SCHEMES = {"weight-only": "int4", "row scales": "fp8+fp8", "block scales": "fp8:block+fp8:block"}
SHAPES = [*LINEAR["llama-3.1-8b"].cases, (3584, 18944), (2048, 2048), (5120, 5120), (1024, 3072)]
BYTES_PER_MICROSECOND = 3e6


def measure(problem: Problem) -> Iterator[tuple[Tiling, int, float]]:
    """Each tiling, with its count of tiles and its time. Cases that memory could bound are left out."""
    (outputs, inputs), mainloop = problem.shape, mainloop_for(problem.scheme, problem.dtype)
    weight = encode_weight(torch.randn(problem.shape, dtype=problem.dtype, device=CUDA), problem.scheme.weights)
    parts, count = registry.able(problem)[0].layout.pack(weight), min(16, copies_for_cold_cache(weight.nbytes, CUDA))
    copies = [Weight(outputs, [part.clone() for part in parts], None) for _ in range(count)]
    for rows in (192, 256, 384, 512, 768, 1024, 2048):
        x = Operand(*input_quantizer(problem)(torch.randn(rows, inputs, dtype=problem.dtype, device=CUDA)))
        y = torch.empty(rows, outputs, dtype=problem.dtype, device=CUDA)
        for tiling in cost_model.candidates(mainloop, rows, inputs // mainloop.stage_k, 64):
            config, tiles = Config(problem, tiling), tiling.work_tiles(rows, outputs)
            unfit = config.stages < 3 or (mainloop.has_block_scales and not config.x_left)
            if unfit or rows % tiling.block_m or (tiling.split_k > 1 and tiles * tiling.split_k > 2 * 132):
                continue
            time = microseconds([partial(Gemm(config), x, [copy], y) for copy in copies], CUDA, seconds_each=0.002)
            if time > 1.3 * weight.nbytes / BYTES_PER_MICROSECOND:
                yield tiling, tiles, time


def fit(family: str) -> None:
    problems = [Problem(parse(SCHEMES[family]), shape[::-1], torch.bfloat16, CUDA) for shape in SHAPES]
    samples = [(problem.shape[1] // 128, *each) for problem in problems for each in measure(problem)]
    expected = partial(cost_model.microseconds, processors=cards.processors(CUDA))

    def errors(values: list[float]) -> list[float]:
        rates = cost_model.Rates(*values)
        return [math.log(expected(t, rates, tiles=tiles, stages=stages) / time) for stages, t, tiles, time in samples]

    result = least_squares(errors, cost_model.RATES[family], bounds=(0, 20), loss="soft_l1", f_scale=0.03)
    rates = cost_model.Rates(*result.x.round(3).tolist())
    print(f"{family}: {rates}, off by {median(map(abs, result.fun)):.1%} on {len(samples)} timings", flush=True)


if __name__ == "__main__":
    for name in SCHEMES:
        fit(name)
