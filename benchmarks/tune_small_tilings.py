"""Measures the tilings of sm90/small_tilings.py on encoders' shapes, and prints their rates.

python benchmarks/tune_small_tilings.py
"""

from functools import partial

import torch

from thinbit.formats.schemes import parse
from thinbit.kernels.gemm.kernel import Operand, Problem, Weight
from thinbit.kernels.gemm.sm90.config import Config
from thinbit.kernels.gemm.sm90.launch import Gemm
from thinbit.kernels.gemm.sm90.small_tilings import RATES, terms
from thinbit.measure import cards
from thinbit.measure.timing import microseconds

CUDA = torch.device("cuda", 0)
SHAPES = [(n * width, k * width) for width in (384, 768, 1024, 1280) for n, k in ((1, 1), (3, 1), (4, 1), (1, 4))]


def measure(tiling, rows, shape):
    """With the quantization of x, which costs every tiling the same."""
    gemm = Gemm(Config(Problem(parse("fp8+fp8"), shape, torch.bfloat16, CUDA), tiling))
    x, y = (torch.randn(rows, width, device=CUDA, dtype=torch.bfloat16) for width in shape[::-1])
    codes = torch.randn(16, *shape, device=CUDA).to(torch.float8_e4m3fn).view(torch.uint8)
    weights = [Weight(shape[0], [each, torch.ones(shape[0], 1, device=CUDA)], None) for each in codes]
    return microseconds([partial(gemm, Operand(x), [weight], y) for weight in weights], CUDA)


def main():
    for tiling in RATES:
        cases = [(rows, shape) for shape in SHAPES for rows in (128, 197, 512, 1024, 1500)]
        counts = {case: found for case in cases if (found := terms(tiling, *case, cards.processors(CUDA)))}
        times = torch.tensor([[measure(tiling, *case)] for case in counts])
        relative = torch.tensor([*counts.values()]) / times
        rates = torch.linalg.lstsq(relative, torch.ones_like(times), driver="gelsd").solution
        error = float((relative @ rates - 1).abs().mean())
        print(f"{tiling}: {tuple(round(rate, 3) for rate in rates.flatten().tolist())}, off by {error:.1%}", flush=True)


if __name__ == "__main__":
    main()
