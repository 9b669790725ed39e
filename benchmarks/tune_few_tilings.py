"""Measures weight-only tilings at up to 16 rows on an H100 or H200, and prints the rates for sm90/few_tilings.py.

Usage: python benchmarks/tune_few_tilings.py   (needs scipy)
"""

import math
from collections.abc import Iterator
from functools import partial
from statistics import median

import torch
from scipy.optimize import least_squares

from thinbit.formats.encoding import encode_weight
from thinbit.formats.schemes import parse
from thinbit.kernels.gemm.kernel import Operand, Problem, Weight
from thinbit.kernels.gemm.sm90 import few_tilings
from thinbit.kernels.gemm.sm90.config import Config, Tiling
from thinbit.kernels.gemm.sm90.launch import Gemm
from thinbit.kernels.gemm.sm90.layout import TILED
from thinbit.measure import cards
from thinbit.measure.timing import copies_for_cold_cache, microseconds

CUDA = torch.device("cuda", 0)
MODELS = [
    (5120, 7168, 5120, 17408),
    (3072, 9216, 3072, 8192),
    (2560, 6144, 4096, 9728),
    (3840, 8192, 4096, 15360),
    (2048, 2560, 2048, 11008),
]
"""The sizes of the hidden state, of q/k/v, of attention's result and of the FFN."""
SHAPES = [
    shape
    for hidden, qkv, heads, inner in MODELS
    for shape in ((qkv, hidden), (hidden, heads), (2 * inner, hidden), (hidden, inner))
]


def measure(family: str, rows: int, shape: tuple[int, int]) -> Iterator[tuple[Tiling, float]]:
    problem = Problem(parse(family), shape, torch.bfloat16, CUDA)
    weight = encode_weight(torch.randn(shape, dtype=problem.dtype, device=CUDA), problem.scheme.weights)
    parts, count = TILED.pack(weight), min(24, copies_for_cold_cache(weight.nbytes, CUDA))
    copies = [Weight(shape[0], [part.clone() for part in parts], None) for _ in range(count)]
    y, x = (torch.randn(rows, size, dtype=problem.dtype, device=CUDA) for size in shape)
    for tiling in few_tilings.candidates(rows, shape, cards.processors(CUDA)):
        gemm = Gemm(Config(problem, tiling))
        yield tiling, microseconds([partial(gemm, Operand(x), [copy], y) for copy in copies], CUDA, seconds_each=0.001)


def fit(family: str, rows: int) -> None:
    samples = [(shape, *each) for shape in SHAPES for each in measure(family, rows, shape)]
    expected = partial(few_tilings.microseconds, processors=cards.processors(CUDA))

    def errors(values: list[float]) -> list[float]:
        return [math.log(expected(tiling, few_tilings.Rates(*values), shape) / time) for shape, tiling, time in samples]

    result = least_squares(errors, few_tilings.RATES[family, rows], bounds=(0, 20), loss="soft_l1", f_scale=0.03)
    rates = few_tilings.Rates(*result.x.round(3).tolist())
    print(f"{family}, {rows} rows: {rates}, off by {median(map(abs, result.fun)):.1%}", flush=True)


if __name__ == "__main__":
    for case in few_tilings.RATES:
        fit(*case)
