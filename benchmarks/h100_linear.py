"""thinbit's linear layers beside cuBLAS, PyTorch's low-precision GEMMs, Humming and torchao, on an H100.

Usage: python benchmarks/h100_linear.py RESULTS.json [PREFIX...]   (needs humming-kernels and torchao)

It prints microseconds summed over Llama-3.1-8B's four shapes. A PREFIX keeps the backends whose names start with
it. "alone" is the GEMM without the quantization of its activations. Humming gets the faster of its own configuration
with and without programmatic dependent launch, and torchao is compiled.
"""

import copy
import functools
import itertools
import json
import multiprocessing
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor

import thinbit
from thinbit.autotune.stopwatch import float_layer
from thinbit.bench.presets import LINEAR, ROWS, SCHEMES
from thinbit.formats.schemes import parse
from thinbit.kernels.gemm.kernel import Operand, Problem, Weight
from thinbit.kernels.gemm.sm90.config import Config
from thinbit.kernels.gemm.sm90.launch import Gemm
from thinbit.kernels.gemm.sm90.tilings import tiling_for
from thinbit.measure.timing import copies_for_cold_cache, in_turns
from thinbit.nn.plan import format_table

CUDA, E4M3 = torch.device("cuda", 0), torch.float8_e4m3fn
SHAPES = list(LINEAR["llama-3.1-8b"].cases)
Layer = Callable[[Tensor], list[Callable[[], object]]]
"""From x to the ways of running it. The fastest counts."""


@functools.lru_cache(1)
def quantized(scheme: str, w: Tensor) -> torch.nn.Module:
    layer = float_layer(w)
    thinbit.quantize(layer, scheme)
    return layer


def ours(scheme: str, w: Tensor) -> Layer:
    layer = copy.deepcopy(quantized(scheme, w))
    return lambda x: [partial(layer, x)]


def ours_alone(scheme: str, w: Tensor) -> Layer:
    problem = Problem(parse(scheme), tuple(w.shape), w.dtype, CUDA)
    parts = list(thinbit.encode(w, str(problem.scheme.weights)).parts.values())

    def calls(x: Tensor) -> list[Callable[[], object]]:
        gemm, y = Gemm(Config(problem, tiling_for(problem, len(x)))), x.new_empty((len(x), len(w)))
        codes = Operand(*gemm.prepare(x))

        def call() -> Tensor:
            gemm(codes, [Weight(len(w), parts, None)], y)
            return y

        return [call]

    return calls


def scaled_mm(w: Tensor, *, by_row: bool, fast: bool) -> Layer:
    def to_fp8(t: Tensor) -> tuple[Tensor, Tensor]:
        scale = (t.abs().amax(1, keepdim=True) if by_row else t.abs().amax()).float() / 448
        return (t / scale).to(E4M3), scale

    codes, scales = to_fp8(w)

    def bind(x: Tensor) -> list[Callable[[], object]]:
        xq, xs = to_fp8(x)
        return [partial(torch._scaled_mm, xq, codes.t(), xs, scales.t(), out_dtype=x.dtype, use_fast_accum=fast)]

    return bind


def int_mm(w: Tensor) -> Layer:
    def to_int8(t: Tensor) -> Tensor:
        return (t * (127 / t.abs().amax(1, keepdim=True))).round().clamp(-127, 127).to(torch.int8)

    codes = to_int8(w)
    return lambda x: [partial(torch._int_mm, to_int8(x), codes.t())] if len(x) > 16 else []


def tinygemm(w: Tensor) -> Layer:
    n, k = w.shape
    packed = torch._convert_weight_to_int4pack(torch.randint(256, (n, k // 2), dtype=torch.uint8, device=CUDA), 8)
    scales = torch.rand(k // 128, n, 2, dtype=w.dtype, device=CUDA)
    return lambda x: [partial(torch._weight_int4pack_mm, x, packed, 128, scales)] if len(x) <= 128 else []


def humming(config: dict[str, object], w: Tensor) -> Layer:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    layer = HummingLayer(shape_n=w.shape[0], shape_k=w.shape[1], weight_config=dict(config), torch_dtype=w.dtype).cuda()
    layer.load_from_unquantized(w)
    layer.transform()

    def bind(x: Tensor) -> list[Callable[[], object]]:
        own = get_heuristics_config(layer.humming_config, shape_m=len(x))
        other = [own | {"use_pdl": not own.get("use_pdl")}] if len(x) <= 128 else []
        return [partial(layer, x, tuning_config=each) for each in (own, *other)]

    return bind


@torch.compile(dynamic=False, fullgraph=True)
def compiled_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, weight)


def torchao(name: str, w: Tensor) -> Layer:
    import torchao.quantization as q

    torch._dynamo.config.recompile_limit = 256
    config = {
        "int8wo": q.Int8WeightOnlyConfig,
        "float8dq-row": partial(q.Float8DynamicActivationFloat8WeightConfig, granularity=q.PerRow()),
    }[name]
    layer = float_layer(w.clone())
    q.quantize_(layer, config())
    most_rows = 16 if name == "int8wo" else 1 << 30  # its time grows with the rows, to seconds at 8192
    return lambda x: [partial(compiled_linear, x, layer.weight)] if len(x) <= most_rows else []


@triton.jit
def read(source, out, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum(tl.load(source + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))


def read_only(bits: int, w: Tensor) -> Layer:
    words = torch.randint(2**30, (w.numel() * bits // 32,), dtype=torch.int32, device=CUDA)
    out = words.new_empty(len(words) // 4096)
    return lambda x: [partial(read[(len(out),)], words, out, BLOCK=4096, num_warps=8)] if len(x) == 1 else []


def mx(dtype: str) -> dict[str, object]:
    return {"dtype": dtype, "group_size": 32, "scale_dtype": "float8e8m0"}


HUMMING = {
    "int8": {"dtype": "int8"},
    "fp8": {"dtype": "float8e4m3"},
    "mxfp8": mx("float8e4m3"),
    "mxfp6": mx("float6e2m3"),
    "mxfp4": mx("float4e2m1"),
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3"},
    "int4:g128": {"dtype": "int4", "group_size": 128},
}
MORE_SCHEMES = ("int4:g128:sym", "int4:g128+fp8", "fp8:block+fp8:block", "fp8:2of4+fp8", "int8:2of4+int8")
BACKENDS: dict[str, Callable[[Tensor], Layer]] = {
    "cuBLAS bf16": partial(ours, "float"),
    **{f"only read {bits} bits": partial(read_only, bits) for bits in (8, 4)},
    **{f"thinbit {scheme}": partial(ours, scheme) for scheme in (*SCHEMES["cuda"], *MORE_SCHEMES)},
    **{f"thinbit {s} alone": partial(ours_alone, s) for s in ("fp8+fp8", "fp8+fp8:fast", "int8+int8")},
    "_scaled_mm row alone": partial(scaled_mm, by_row=True, fast=False),
    "_scaled_mm row fast alone": partial(scaled_mm, by_row=True, fast=True),
    "_scaled_mm tensor fast alone": partial(scaled_mm, by_row=False, fast=True),
    "_int_mm alone": int_mm,
    "_weight_int4pack_mm": tinygemm,
    **{f"Humming {name}": partial(humming, config) for name, config in HUMMING.items()},
    **{f"torchao {name}": partial(torchao, name) for name in ("int8wo", "float8dq-row")},
}


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=CUDA)


@torch.no_grad()
def compile_backend(name: str, shape: tuple[int, int]) -> str | None:
    """Fills the disk caches, in a process of its own. Returns the name if the backend cannot run."""
    try:
        layer = BACKENDS[name](random(*shape[::-1]) * 0.02)
        for rows in ROWS["cuda"]:
            for call in layer(random(rows, shape[0])):
                call()
        torch.cuda.synchronize()
    except Exception as error:
        print(f"{name}, {shape}: left out: {error!r:.300}", flush=True)
        return name
    torch.cuda.empty_cache()
    return None


@torch.no_grad()
def measure(names: list[str], shape: tuple[int, int]) -> dict[int, dict[str, float]]:
    w = random(*shape[::-1]) * 0.02
    count = copies_for_cold_cache(w.numel() // 2, CUDA)
    layers = {name: [BACKENDS[name](w) for _ in range(count)] for name in names}
    result = {}
    for rows in ROWS["cuda"]:
        x, calls = random(rows, shape[0]), {}
        for name, copies in layers.items():
            for way, each in enumerate(zip(*(layer(x) for layer in copies[: 2 if rows > 128 else None]), strict=True)):
                calls[f"{name}/{way}"] = each
        times = sorted(in_turns(calls, CUDA).items(), key=lambda item: -item[1])
        result[rows] = {key.partition("/")[0]: time for key, time in times}
    return result


def main(results: Path, prefixes: list[str]) -> None:
    names = [name for name in BACKENDS if name.startswith(tuple(prefixes) or "")]
    with multiprocessing.get_context("fork").Pool() as pool:
        broken = pool.starmap(compile_backend, itertools.product(reversed(names), SHAPES), 1)
    names = [name for name in names if name not in broken]
    by_shape, sums = {}, defaultdict(float)
    for shape in SHAPES:
        print("timing", shape, flush=True)
        by_shape["{}x{}".format(*shape)] = times = measure(names, shape)
        results.write_text(json.dumps({"device": torch.cuda.get_device_name(), "microseconds": by_shape}, indent=1))
        for rows, of_rows in times.items():
            for name, time in of_rows.items():
                sums[name, rows] += time
    table = [(name, *(f"{sums[name, r]:.1f}" if sums[name, r] else "" for r in ROWS["cuda"])) for name in names]
    print(*format_table([("rows", *map(str, ROWS["cuda"])), *table], right=range(1, 5)), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
