"""The kernels of other cards beside Marlin and cuBLAS, and Llama-3.1-8B decoding on them.

Usage: THINBIT_GPU_ARCH=sm_89 python benchmarks/portable.py [marlin] [decode] [others]   (Marlin needs vLLM's wheel)

On a card other than an H100, leave the variable out. GEMMs are in microseconds, summed over the model's four shapes.
Marlin gets the faster of its int4 with and without zero points. Decoding's limit is the time that one kernel takes to
read as many bytes as a step's weights.
"""

import copy
import importlib.util
import sys
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import torch

import thinbit
from thinbit.autotune.stopwatch import float_layer
from thinbit.bench.decode import measure, random_model
from thinbit.bench.presets import LINEAR
from thinbit.measure.device import name_of
from thinbit.measure.timing import copies_for_cold_cache, in_turns, microseconds
from thinbit.nn.plan import Layer
from thinbit.recipes.workload import Workload

CUDA = torch.device("cuda", 0)
SHAPES = list(LINEAR["llama-3.1-8b"].cases)
ROWS = (1, 16, 64, 8192)
WIDENED = ("int8+int8 widened", "fp8:block+fp8:block widened")
"""On `portable_8bit_widen`. The others are on their default kernels."""
OTHERS = ("mxfp4", "nvfp4", "int8+int8", "fp8+fp8", "fp8:block+fp8:block", *WIDENED)
MARLIN = {"int4": ("uint4", "uint4b8"), "fp8": ("float8_e4m3fn",)}


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=CUDA)


@cache
def marlin_types():
    """Loads vLLM's operators without importing it, which takes a minute. None if it is not installed."""
    if (package := importlib.util.find_spec("vllm")) is None:
        return None
    folder = Path(package.origin).parent
    torch.ops.load_library(folder / "_C_stable_libtorch.abi3.so")
    spec = importlib.util.spec_from_file_location("scalar_type", folder / "scalar_type.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.scalar_types


def marlin(name, w):
    """As vLLM calls it. Its time does not depend on the codes, so they are random."""
    (n, k), kind = w.shape, getattr(marlin_types(), name)
    words = partial(torch.randint, -(2**31), 2**31 - 1, dtype=torch.int32, device=CUDA)
    codes, scales = words((k // 16, n * kind.size_bits // 2)), random(k // 128 if kind.size_bits == 4 else 1, n) / 99
    zeros = words((k // 128, n // 8)) if name == "uint4" else None
    locks = codes.new_zeros(torch.cuda.get_device_properties(CUDA).multi_processor_count)
    weight = (codes, None, scales, None, None, zeros, None, None, locks, kind.id)
    return lambda x: torch.ops._C.marlin_gemm(x, None, *weight, len(x), n, k, True, False, True, False)


def layers_of(shape, schemes):
    """Enough copies of each to leave the cache cold."""
    w = random(*shape[::-1]) * 0.02
    count, layers = copies_for_cold_cache(w.numel() // 2, CUDA), {}
    for scheme in ("float", *schemes):
        kernels = ((None, "portable_8bit_widen"),) if scheme in WIDENED else ()
        plan = thinbit.Plan((Layer(name="", scheme=scheme.split()[0], kernels=kernels),))
        thinbit.quantize(layer := float_layer(w), plan)
        layers[scheme] = [copy.deepcopy(layer) for _ in range(count)]
        for name in MARLIN.get(scheme, ()) if marlin_types() else ():
            layers[name] = [marlin(name, w) for _ in range(count)]
    return layers


@torch.no_grad()
def gemms(schemes):
    sums = defaultdict(float)
    for shape in SHAPES:
        layers = layers_of(shape, schemes)
        for rows in ROWS:
            x = random(rows, shape[0])
            calls = {name: [partial(each, x) for each in copies] for name, copies in layers.items()}
            for name, time in in_turns(calls, CUDA, rounds=3).items():
                sums[name, rows] += time
    for scheme in schemes:
        for rows in ROWS:
            own, line = sums[scheme, rows], f"{scheme:28}{rows:5} rows"
            line += f"{own:9.1f} us, {sums['float', rows] / own:.2f}x cuBLAS bf16 ({sums['float', rows]:.1f})"
            if peer := min(sums[name, rows] for name in MARLIN.get(scheme, [None])):
                line += f", {peer / own:.2f}x Marlin ({peer:.1f})"
            print(line, flush=True)


def reading_speed():
    """In GB/s."""
    values = torch.rand(1 << 28, device=CUDA)
    return values.nbytes / microseconds([values.sum], CUDA) / 1e3


def decode(scheme, limit):
    result = measure(random_model("llama-3.1-8b", scheme, torch.bfloat16, CUDA), Workload())
    speed = f"{result.tokens_per_second:.0f} tok/s, {result.gigabytes_per_second:.0f} of {limit:.0f} GB/s"
    print(f"{scheme:28}{speed} ({result.gigabytes_per_second / limit:.0%}), {result.loop}", *result.notes, flush=True)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["marlin", "decode", "others"]
    print(name_of(CUDA), flush=True)
    if "marlin" in parts:
        gemms(list(MARLIN))
    if "decode" in parts:
        limit = reading_speed()
        for scheme in MARLIN:
            decode(scheme, limit)
    if "others" in parts:
        gemms(OTHERS)
