"""Llama-3.1-8B's four GEMMs at 8192 rows beside cuBLAS bf16, once the card has settled at its power limit.

Usage: python benchmarks/h100_sustained.py [ROUNDS]

A short burst of large GEMMs runs at whatever clock the work before it left, which moves its time by several
percent. Here each scheme runs for about half a second, and the rounds go through the schemes in both directions.
"""

import sys
from collections import defaultdict
from statistics import mean

import torch
from torch import Tensor, nn

import thinbit
from thinbit.autotune.stopwatch import float_layer
from thinbit.bench.presets import LINEAR

SCHEMES = ("float", "fp8", "int4:g128", "int8", "mxfp4", "mxfp6", "mxfp8", "nvfp4", "fp8+fp8:fast", "fp8+fp8")
ROWS, SETTLING, TIMED = 8192, 40, 70


def microseconds(layers: nn.ModuleList, inputs: list[Tensor]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for turn in range(SETTLING + TIMED):
        if turn == SETTLING:
            start.record()
        for layer, x in zip(layers, inputs, strict=True):
            layer(x)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / TIMED


def main(rounds: int) -> None:
    shapes, like = LINEAR["llama-3.1-8b"].cases, {"device": "cuda", "dtype": torch.bfloat16}
    weights = [torch.randn(outputs, inputs, **like) * 0.02 for inputs, outputs in shapes]
    inputs = [torch.randn(ROWS, weight.shape[1], **like) for weight in weights]
    models, times = {scheme: nn.ModuleList(map(float_layer, weights)) for scheme in SCHEMES}, defaultdict(list)
    for scheme, layers in models.items():
        thinbit.quantize(layers, scheme)
        for layer, x in zip(layers, inputs, strict=True):
            layer(x)
    for turn in range(rounds):
        for scheme in SCHEMES[:: 1 if turn % 2 else -1]:
            times[scheme].append(microseconds(models[scheme], inputs))
    for scheme in SCHEMES:
        print(f"{scheme:14}{mean(times[scheme]):6.0f} us  {mean(times['float']) / mean(times[scheme]):.2f}x")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2)
