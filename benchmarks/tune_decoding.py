"""Writes the table of tilings for a decoding step's GEMMs that ships with the package.

Usage: python benchmarks/tune_decoding.py compile FILE [CASE...]   lists the candidates and fills the kernel cache
       python benchmarks/tune_decoding.py measure FILE [CASE...]   some seconds a case on an H100; updates the table

A case is FAMILY/MODEL/ROWS, such as int4/phi-4/1. `compile` needs no GPU. Neighbouring kernels overlap and share SMs,
so a tiling is judged by the time of whole blocks. The search changes one GEMM at a time.
"""

import functools
import itertools
import json
import multiprocessing
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import AcquireReturnProxy, FileLock

import thinbit
from thinbit.arithmetic import cdiv, round_up
from thinbit.bench.decode import random_model
from thinbit.formats.schemes import parse
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import JOINED_MULTIPLE, Epilogue, Fusion, Problem
from thinbit.kernels.gemm.sm90 import decode_tilings
from thinbit.kernels.gemm.sm90.config import Config, RowsConfig, Tiling
from thinbit.kernels.gemm.sm90.decode_tilings import (
    ROWS,
    SMS,
    TABLE,
    has_gemv,
    has_gemv_rows,
    measured_like,
    small_config,
)
from thinbit.kernels.jit import compiler
from thinbit.llm.cuda_backend import CudaBackend
from thinbit.llm.fused_layers import step_gemms
from thinbit.llm.runner import Runner
from thinbit.llm.sampling import Request, Sampling
from thinbit.measure.graphs import capture_graph
from thinbit.models import presets
from thinbit.models.reading import read_decoder

FAMILIES = {
    "int4": "int4:g32",
    "mxfp4": "nvfp4",
    "mxfp6": "mxfp6_e3m2",
    "fp8": "mxfp8",
    "fp8+fp8": "fp8:block+fp8:block",
    "float": "float",
    "int4+fp8": "int4:g32+fp8",
}
"""Each measured scheme, and the one of its family that needs the most registers."""
DENSE = ("qwen2.5-7b", "llama-3.2-1b", "gemma-4-31b", "phi-4", "gemma-3-12b", "qwen3.5-9b")
WITH_EXPERTS = ("qwen3-30b-a3b", "qwen3.5-35b-a3b")
CASES = [
    *(f"{family}/llama-3.1-8b/{rows}" for family in FAMILIES for rows in ROWS),
    *(f"{family}/{model}/1" for family in FAMILIES if family != "int4+fp8" for model in DENSE[:2]),
    *(f"int4/{model}/1" for model in DENSE[2:] + WITH_EXPERTS),
    *(f"fp8/{model}/1" for model in DENSE[4:] + WITH_EXPERTS),
    *(f"{family}/{model}/32" for family in ("int4", "fp8", "fp8+fp8") for model in DENSE[3:]),
    "fp8/qwen3-30b-a3b/32",
    *(f"mxfp4/gpt-oss-20b/{rows}" for rows in (1, 32)),
]
# Warpgroups, tiles, slices, and the blocks that fit on an SM.
BLOCKS = [
    *((1, 1, slices, resident) for slices, resident in ((1, 3), (2, 1), (2, 2), (2, 3), (3, 1.5), (3, 2), (4, 1.5))),
    *((1, 2, slices, resident) for slices, resident in ((1, 2), (1, 3), (2, 1), (2, 2), (2, 3), (3, 1), (3, 2))),
    *((2, 1, slices, resident) for slices, resident in ((1, 2), (1, 3), (2, 1))),
]
SMALL_VOCABULARY, LAYERS, PROCESSES = 128, 6, 5
CONTEXTS = {1: {115: 0.6, 4080: 0.4}}
"""For a count of rows, the tokens in the cache and their weight in the score."""
CUDA = torch.device("cuda", 0)


def gpu_turn() -> AcquireReturnProxy:
    """Processes build their graphs side by side, and take turns to run them."""
    return FileLock(Path(tempfile.gettempdir()) / "thinbit-tune-decoding.lock").acquire(poll_interval=0.0005)


class Gemm(NamedTuple):
    fusion: Fusion
    inputs: int
    outputs: int

    @property
    def epilogue(self) -> Epilogue:
        return self.fusion.epilogue

    def key(self, family: str) -> str:
        return f"{family} {self.fusion.rows} {measured_like(self.epilogue).name} {self.inputs}x{self.outputs}"

    def problem(self, scheme: str, dtype: torch.dtype = torch.bfloat16) -> Problem:
        return Problem(parse(scheme), (self.outputs, self.inputs), dtype, CUDA)


def config_of_model(name: str) -> Any:
    """A few blocks. One model's head serves for all, so the others get next to none."""
    head = {} if name == "llama-3.1-8b" else {"vocab_size": SMALL_VOCABULARY, "pad_token_id": None}
    content = presets.BUILT_IN[name] | head | {"num_hidden_layers": LAYERS}
    return presets.config_from(content)


def gemms_of(case: str) -> list[Gemm]:
    """The heaviest first."""
    family, name, rows = case.split("/")
    model = presets.instantiate(config_of_model(name), torch.bfloat16, torch.device("meta"))
    thinbit.fuse(model)
    gemms = set()
    for layers, epilogue in step_gemms(read_decoder(model)):
        outputs = sum(round_up(layer.out_features, JOINED_MULTIPLE) for layer in layers)
        gemms.add(Gemm(Fusion(epilogue, int(rows), len(layers)), layers[0].in_features, outputs))
    large = [gemm for gemm in gemms if gemm.outputs > 512 and not small_config(gemm.problem(family), gemm.fusion)]
    return sorted(large, key=lambda gemm: (-gemm.inputs * gemm.outputs, gemm.inputs))


def config_of(problem: Problem, fusion: Fusion, tiling: Tiling) -> Config:
    if has_gemv_rows(problem.scheme, fusion.rows):
        return RowsConfig(
            problem, tiling._replace(in_flight_kb=tiling.in_flight_kb or 36), fusion.epilogue, fusion.weights
        )
    return Config(problem, tiling, fusion.epilogue, fusion.weights, fusion.rows == 1 and has_gemv(problem.scheme))


def candidates(gemm: Gemm) -> Iterator[Tiling]:
    """Those with about enough blocks for the GPU. Only the widest GEMMs may take more than one wave."""
    paired, rows = gemm.epilogue.paired, gemm.fusion.rows
    for (warpgroups, tiles, slices, resident), split_k in itertools.product(BLOCKS, (1, 2, 3, 4, 6, 8)):
        blocks, slots = cdiv(gemm.outputs, 64 * warpgroups * tiles) * split_k, SMS * int(resident)
        fits = max(90, slots // 2 - 40) <= blocks <= slots * (2 if paired else 1)
        deep_enough = split_k * slices <= gemm.inputs // 128
        if (fits or (blocks > 3 * SMS and split_k == 1)) and deep_enough and (not paired or warpgroups * tiles > 1):
            yield Tiling(max(rows, 8), warpgroups, tiles, split_k, 1, slices, resident, 1, 36 * (rows == 1))


@functools.cache
def compiles_cleanly(text: str) -> bool:
    return not re.search(r"[1-9]\d* bytes spill|serialized", compiler.build(text, "sm_90a")[1])


def clean_candidates(case: str) -> dict[str, list[Tiling]]:
    """Without spills or serialized tensor core instructions."""
    result, family = {}, case.split("/")[0]
    for gemm in gemms_of(case):
        kept, problems = {}, (gemm.problem(family), gemm.problem(FAMILIES[family], torch.float16))
        for tiling in candidates(gemm):
            own, heaviest = (config_of(problem, gemm.fusion, tiling).source() for problem in problems)
            if own and compiles_cleanly(own.text) and (heaviest is None or compiles_cleanly(heaviest.text)):
                compiler.cubin(own.text, "sm_90a")
                kept.setdefault(own.text, tiling)
        result[gemm.key(family)] = list(kept.values())
    return result


class Timer:
    def __init__(self, case: str) -> None:
        family, name, rows = case.split("/")
        self.contexts = CONTEXTS.get(int(rows), {115: 1.0})
        length = max(self.contexts) + 16
        request = Request(prompts=[[0]] * int(rows), new_tokens=length - 1, sampling=Sampling(), emit=bool)
        with gpu_turn():
            decoder = read_decoder(random_model(config_of_model(name), family, torch.bfloat16, CUDA))
            backend = CudaBackend(decoder, int(rows), length, fp8_cache=False)
            self.runner = Runner(lambda: decoder, backend, request)
            for layer in (*backend.cache.attention.values(), *backend.cache.delta.values()):
                for tensor in (each for each in layer if each is not None):
                    tensor.normal_()
            backend.tokens.random_(SMALL_VOCABULARY)
            torch.cuda.synchronize()
        self.runner.step()
        backend.sampler()
        torch.cuda.synchronize()
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> float:
        """Microseconds a block, averaged over the contexts."""
        backend, total = self.runner.backend, 0.0
        registry.bind_fused.cache_clear()
        graph = capture_graph(self.runner.step, self.graph, release=False)
        self.graph, events = graph, [torch.cuda.Event(enable_timing=True) for _ in range(5)]
        with gpu_turn():
            for tokens, weight in self.contexts.items():
                backend.positions.fill_(tokens)
                for event in events:
                    graph.replay()
                    event.record()
                events[-1].synchronize()
                total += weight * sorted(start.elapsed_time(end) for start, end in itertools.pairwise(events))[1]
        return total * 1e3 / LAYERS


def search(timer: Timer, choices: dict[Gemm, list[Tiling]], chosen: dict[Gemm, Tiling], *, gemv: bool) -> None:
    """The second pass tries only the best of the first."""
    settings = {"early_launch": (1, 2), "in_flight_kb": (18, 27, 36, 54, 80)} if gemv else {"early_launch": (0, 1, 2)}
    for gemm in [*choices] * 2:

        @functools.cache
        def score(tiling: Tiling, gemm: Gemm = gemm) -> float:
            chosen[gemm] = tiling
            return timer()

        current = {field: getattr(chosen[gemm], field) for field in settings if gemm in chosen}
        choices[gemm] = sorted((tiling._replace(**current) for tiling in choices[gemm]), key=score)[:6]
        finalists = choices[gemm][:2]
        for field, values in settings.items():
            finalists = [min((t._replace(**{field: value}) for value in values), key=score) for t in finalists]
        chosen[gemm] = min(finalists, key=score)


@torch.no_grad()
def measure(case: str, listed: dict[str, list[list[float]]]) -> dict[str, str]:
    chosen: dict[Gemm, Tiling] = {}
    shipped, (family, _, rows) = decode_tilings.pipelined_config, case.split("/")

    def chosen_config(problem: Problem, fusion: Fusion) -> Config:
        tiling = chosen.get(Gemm(fusion._replace(prologue=False), *problem.shape[::-1]))
        return config_of(problem, fusion, tiling) if tiling else shipped(problem, fusion)

    decode_tilings.pipelined_config = chosen_config
    torch.cuda.set_stream(torch.cuda.Stream())
    choices = {gemm: [Tiling(*fields) for fields in listed[gemm.key(family)]] for gemm in gemms_of(case)}
    timer = Timer(case)
    before = timer()
    streams = (rows == "1" and has_gemv(parse(family))) or has_gemv_rows(parse(family), int(rows))
    search(timer, choices, chosen, gemv=streams)
    print(f"{case}: from {before:.1f} to {timer():.1f} us a block", flush=True)
    decode_tilings.pipelined_config = shipped
    return {gemm.key(family): ",".join(map(json.dumps, tiling)) for gemm, tiling in chosen.items()}


if __name__ == "__main__":
    command, file, *cases = sys.argv[1:]
    if command == "compile":
        compiler.build = functools.lru_cache(4)(compiler.build)
        with multiprocessing.get_context("fork").Pool() as pool:
            parts = pool.map(clean_candidates, cases or CASES, 1)
        Path(file).write_text(json.dumps({name: tilings for part in parts for name, tilings in part.items()}))
    else:
        with multiprocessing.get_context("fork").Pool(PROCESSES) as pool:
            work = functools.partial(measure, listed=json.loads(Path(file).read_text()))
            for measured in pool.imap_unordered(work, cases or CASES):
                TABLE.write_text(json.dumps(json.loads(TABLE.read_text()) | measured, indent=1) + "\n")
