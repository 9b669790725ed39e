"""thinbit's H100 GEMMs, each beside the fastest other kernel of its kind, under sustained load.

Usage: python benchmarks/h100_gemm.py [--seconds 0.3] [--turns 4] [--warm 1] [SECTION...]

The sections are fp8, block (needs DeepGEMM, or vLLM's wheel, and nvcc), acc32, weight-only and few-rows (needs
humming-kernels). Times are microseconds, summed over a set of shapes. A short burst runs at whatever clock the work
before it left, so each side runs for `seconds`, of which the first 40% are not timed. The sides take `turns` turns, in
changing order. Before them the card runs for `warm` seconds, since its clock overshoots and then undershoots after a
pause. "alone" leaves out the quantization of the activations.
"""

import argparse
import copy
import functools
import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor

import thinbit
from thinbit.autotune.stopwatch import float_layer
from thinbit.bench.presets import LINEAR
from thinbit.formats.schemes import parse
from thinbit.kernels.gemm.kernel import Operand, Problem, Weight
from thinbit.kernels.gemm.sm90.bind import config_for
from thinbit.kernels.gemm.sm90.launch import Gemm, input_quantizer
from thinbit.measure.graphs import run_and_capture
from thinbit.measure.timing import copies_for_cold_cache, interleave, seconds

CUDA, BF16, E4M3 = torch.device("cuda", 0), torch.bfloat16, torch.float8_e4m3fn
Case = tuple[int, int, int]
"""(rows, inputs, outputs)"""
LLAMA = list(LINEAR["llama-3.1-8b"].cases)
ACCUMULATION = [(rows, *shape) for shape, (rows,) in LINEAR["accumulation"].cases.items()]
LARGE = {"Llama 8B, 8192 rows": [(8192, *shape) for shape in LLAMA], "accumulation preset": ACCUMULATION}
MIDDLE_ROWS = (129, 200, 256, 257, 300, 384, 450, 512, 600, 768, 900, 1024, 1300, 1536, 1800, 2048)
OUTSIDE_THE_TABLE = {
    "Qwen3-14B": [(5120, 7168), (5120, 5120), (5120, 34816), (17408, 5120)],
    "Phi-3-mini": [(3072, 9216), (3072, 3072), (3072, 16384), (8192, 3072)],
    "Qwen3-4B": [(2560, 6144), (4096, 2560), (2560, 19456), (9728, 2560)],
}
HUMMING = {"int4:g128:sym": {"dtype": "int4", "group_size": 128}, "fp8": {"dtype": "float8e4m3"}}


class Timed:
    """Calls in a CUDA graph. They go through the set of shapes `passes` times."""

    first: "Timed | None" = None
    """All graphs share its memory."""

    def __init__(self, calls: Sequence[Callable[[], object]], passes: int = 1) -> None:
        self.calls, self.passes = calls, passes
        self.graph = run_and_capture(self._call_all, CUDA, Timed.first and Timed.first.graph)
        Timed.first = Timed.first or self

    def _call_all(self) -> None:
        for call in self.calls:
            call()

    def microseconds(self, duration: float) -> float:
        self.graph.replay()
        replays = math.ceil(duration / seconds(self.graph.replay, CUDA))
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for turn in range(replays):
            if turn == int(0.4 * replays):
                start.record()
            self.graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / (replays - int(0.4 * replays)) / self.passes


class Comparison(NamedTuple):
    title: str
    ours: dict[str, Timed]
    peer: str
    ways: Sequence[Timed]
    """Of running the peer. The fastest counts."""

    def report(self, duration: float, turns: int, warm: float) -> None:
        if warm:
            self.ways[0].microseconds(warm)
        timers = {side: partial(side.microseconds, duration) for side in (*self.ours.values(), *self.ways)}
        times = interleave(timers, rounds=turns)
        theirs = min(mean(times[way]) for way in self.ways)
        for name, side in self.ours.items():
            own = mean(times[side])
            print(f"{self.title:28}{name:28}{own:9.1f}  {self.peer:18}{theirs:9.1f}  {theirs / own:.3f}x", flush=True)


@functools.cache
def _buffer(purpose: str) -> Tensor:
    return torch.randn(65536 * 8192, dtype=BF16, device=CUDA)


def matrix(purpose: str, rows: int, columns: int) -> Tensor:
    return _buffer(purpose)[: rows * columns].view(rows, columns)


@functools.cache
def float_weight(inputs: int, outputs: int) -> Tensor:
    return torch.randn(outputs, inputs, dtype=BF16, device=CUDA) * 0.02


@functools.cache
def layer_of(scheme: str, inputs: int, outputs: int) -> torch.nn.Module:
    layer = float_layer(float_weight(inputs, outputs))
    thinbit.quantize(layer, scheme, search=False)
    return layer


@functools.cache
def codes_of(scheme: str, rows: int, inputs: int) -> Operand:
    return Operand(*input_quantizer(Problem(parse(scheme), (64, inputs), BF16, CUDA))(matrix("x", rows, inputs)))


def alone(scheme: str, case: Case, *, quantizing: bool = False) -> Callable[[], object]:
    (rows, inputs, outputs), stored = case, scheme.removesuffix(":fast").removesuffix(":acc32")
    gemm = Gemm(config_for(Problem(parse(scheme), (outputs, inputs), BF16, CUDA), rows))
    x = Operand(matrix("x", rows, inputs)) if quantizing else codes_of(stored, rows, inputs)
    weight = Weight(outputs, layer_of(stored, inputs, outputs).stored_parts(), None)
    return partial(gemm, x, [weight], matrix("y", rows, outputs))


def cublas(case: Case) -> Callable[[], object]:
    rows, inputs, outputs = case
    return partial(torch.mm, matrix("x", rows, inputs), float_weight(inputs, outputs).T, out=matrix("y", rows, outputs))


def fp8_operands(scheme: str, case: Case) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, (w, w_scales) = codes_of(scheme, *case[:2]), layer_of(scheme, *case[1:]).stored_parts()
    return x.values.view(E4M3), x.scales, w.view(E4M3), w_scales.view(torch.float32)


def row_wise() -> Iterator[Comparison]:
    def scaled_mm(case: Case, fast: bool) -> Callable[[], object]:
        x, x_scales, w, w_scales = fp8_operands("fp8+fp8", case)
        options = {"out_dtype": BF16, "use_fast_accum": fast, "out": matrix("y", len(x), len(w))}
        return partial(torch._scaled_mm, x, w.T, x_scales[:, None], w_scales.view(1, -1), **options)

    for title, cases in LARGE.items():
        for scheme, peer in (("fp8+fp8:fast", "_scaled_mm, fast"), ("fp8+fp8", "_scaled_mm")):
            ours, theirs = [alone(scheme, case) for case in cases], [scaled_mm(case, "fast" in peer) for case in cases]
            yield Comparison(title, {f"{scheme} alone": Timed(ours)}, peer, [Timed(theirs)])


def block() -> Iterator[Comparison]:
    if not importlib.util.find_spec("deep_gemm") and (vllm := importlib.util.find_spec("vllm")):
        sys.path.append(str(Path(vllm.origin).parent / "third_party"))  # importing vLLM itself takes a minute
    deep_gemm, scheme = importlib.import_module("deep_gemm"), "fp8:block+fp8:block"

    def theirs(case: Case) -> Callable[[], object]:
        x, x_scales, w, w_scales = fp8_operands(scheme, case)
        return partial(deep_gemm.fp8_gemm_nt, (x, x_scales.T), (w, w_scales), matrix("y", len(x), len(w)))

    sets = {f"Llama 8B, {rows} rows": [(rows, *shape) for shape in LLAMA] for rows in (1024, 2048, 4096)}
    for title, cases in (sets | LARGE).items():
        ours = {f"{scheme} alone": Timed([alone(scheme, case) for case in cases])}
        yield Comparison(title, ours, "DeepGEMM", [Timed([theirs(case) for case in cases])])


def acc32() -> Iterator[Comparison]:
    for title, cases in LARGE.items():
        ours = Timed([alone("fp8+fp8:acc32", case, quantizing=True) for case in cases])
        yield Comparison(title, {"fp8+fp8:acc32": ours}, "cuBLAS bf16", [Timed([cublas(case) for case in cases])])


def weight_only() -> Iterator[Comparison]:
    """Two passes keep a graph's launch out of the time. The weights of one are larger than L2."""
    for rows in MIDDLE_ROWS:
        ours = {
            scheme: Timed([partial(layer_of(scheme, k, n), matrix("x", rows, k)) for k, n in LLAMA] * 2, 2)
            for scheme in ("int4:g128", "fp8")
        }
        theirs = Timed([cublas((rows, *shape)) for shape in LLAMA] * 2, 2)
        yield Comparison(f"Llama 8B, {rows} rows", ours, "cuBLAS bf16", [theirs])


def few_rows() -> Iterator[Comparison]:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    def humming(scheme: str, w: Tensor) -> torch.nn.Module:
        layer = HummingLayer(shape_n=len(w), shape_k=w.shape[1], weight_config=dict(HUMMING[scheme]), torch_dtype=BF16)
        layer.cuda().load_from_unquantized(w)
        layer.transform()
        return layer

    def their_call(layer: torch.nn.Module, x: Tensor, early_launch: bool) -> Callable[[], object]:
        config = get_heuristics_config(layer.humming_config, shape_m=len(x))
        return partial(layer, x, tuning_config=config | {"use_pdl": early_launch})

    for name, shapes in OUTSIDE_THE_TABLE.items():
        for scheme in HUMMING:
            nbytes = sum(map(math.prod, shapes)) * parse(scheme).weights.element.bits // 8
            passes = max(2, copies_for_cold_cache(nbytes, CUDA))
            ours = [(copy.deepcopy(layer_of(scheme, k, n)), k) for k, n in shapes * passes]
            theirs = [(humming(scheme, float_weight(k, n)), k) for k, n in shapes * passes]
            for rows in (1, 16):
                own = Timed([partial(layer, matrix("x", rows, k)) for layer, k in ours], passes)
                ways = [
                    Timed([their_call(layer, matrix("x", rows, k), early) for layer, k in theirs], passes)
                    for early in (False, True)
                ]
                yield Comparison(f"{name}, {rows} row{'s' * (rows > 1)}", {scheme: own}, "Humming", ways)


SECTIONS = {"fp8": row_wise, "block": block, "acc32": acc32, "weight-only": weight_only, "few-rows": few_rows}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION")
    parser.add_argument("--seconds", type=float, default=0.3)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--warm", type=float, default=1.0)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"{', '.join(sorted(unknown))}: the sections are {', '.join(SECTIONS)}.")
    with torch.no_grad():
        for section in arguments.sections or SECTIONS:
            for comparison in SECTIONS[section]():
                comparison.report(arguments.seconds, arguments.turns, arguments.warm)
