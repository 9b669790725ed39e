"""Writes the table of tilings for a decoding step's GEMMs that ships with the package.

Usage: python benchmarks/tune_decoding.py compile FILE [FAMILY...]   lists the candidates and fills the kernel cache
       python benchmarks/tune_decoding.py measure FILE [FAMILY...]   about a minute on an H100; updates the table

`compile` needs no GPU. Neighbouring kernels overlap and share SMs, so a tiling is judged by the time of whole blocks.
The search changes one GEMM at a time.
"""

import copy
import functools
import itertools
import json
import multiprocessing
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import thinbit
from thinbit.arithmetic import cdiv
from thinbit.formats.schemes import parse
from thinbit.kernels.elementwise.activation import Activation
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import Epilogue, Fusion, Problem
from thinbit.kernels.gemm.sm90 import bind
from thinbit.kernels.gemm.sm90.config import Config, Tiling
from thinbit.kernels.gemm.sm90.decode_tilings import ROWS, SMS, TABLE, has_gemv
from thinbit.kernels.gemm.sm90.epilogues import NORM, RESIDUAL, SWIGLU
from thinbit.kernels.jit import compiler
from thinbit.llm.cuda_backend import CudaBackend
from thinbit.llm.runner import Runner
from thinbit.llm.sampling import Request, Sampling
from thinbit.models.decoder import Attention, Block, Decoder, DenseFFN, RMSNorm, Rope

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
# Hidden and intermediate sizes, query and key heads, head size: Llama-3.1-8B, Qwen2.5-7B and Llama-3.2-1B.
MODELS = [(4096, 14336, 32, 8, 128), (3584, 18944, 28, 4, 128), (2048, 8192, 32, 8, 64)]
CASES = [
    (family, model, rows)
    for model in MODELS
    for family in FAMILIES
    for rows in ROWS
    if model == MODELS[0] or (rows == 1 and family != "int4+fp8")
]
# Warpgroups, tiles, slices, and the blocks that fit on an SM.
BLOCKS = [
    *((1, 1, slices, resident) for slices, resident in ((1, 3), (2, 1), (2, 2), (2, 3), (3, 1.5), (3, 2), (4, 1.5))),
    *((1, 2, slices, resident) for slices, resident in ((1, 2), (1, 3), (2, 1), (2, 2), (2, 3), (3, 1), (3, 2))),
    *((2, 1, slices, resident) for slices, resident in ((1, 2), (1, 3), (2, 1))),
]
VOCABULARY, SMALL_VOCABULARY, LAYERS = 128256, 512, 5
CONTEXTS = {1: {115: 0.6, 4080: 0.4}}
"""For a count of rows, the tokens in the cache and their weight in the score."""
CUDA = torch.device("cuda", 0)
LIKE = {"device": CUDA, "dtype": torch.bfloat16}


class Gemm(NamedTuple):
    epilogue: Epilogue
    inputs: int
    outputs: int

    def key(self, family: str, rows: int) -> str:
        return f"{family} {rows} {self.epilogue.name} {self.inputs}x{self.outputs}"


def gemms_of(model: tuple[int, ...]) -> list[Gemm]:
    """The heaviest first, and the head last."""
    hidden, inner, heads, kv_heads, size = model
    return [
        Gemm(SWIGLU, hidden, 2 * inner),
        Gemm(RESIDUAL, inner, hidden),
        Gemm(NORM, hidden, (heads + 2 * kv_heads) * size),
        Gemm(RESIDUAL, heads * size, hidden),
        *([Gemm(NORM, hidden, VOCABULARY)] if model == MODELS[0] else []),
    ]


def config_of(problem: Problem, fusion: Fusion, tiling: Tiling) -> Config:
    return Config(problem, tiling, fusion.epilogue, fusion.weights, fusion.rows == 1 and has_gemv(problem.scheme))


def candidates(rows: int, gemm: Gemm) -> Iterator[Tiling]:
    """Those with about enough blocks for the GPU. Only the widest GEMMs may take more than one wave."""
    paired = gemm.epilogue.paired
    for (warpgroups, tiles, slices, resident), split_k in itertools.product(BLOCKS, (1, 2, 4, 8)):
        blocks, slots = cdiv(gemm.outputs, 64 * warpgroups * tiles) * split_k, SMS * int(resident)
        fits = max(90, slots // 2 - 40) <= blocks <= slots * (2 if paired else 1)
        if (fits or (gemm.outputs == VOCABULARY and split_k == 1)) and (not paired or warpgroups * tiles > 1):
            yield Tiling(max(rows, 8), warpgroups, tiles, split_k, 1, slices, resident, 1, 36 * (rows == 1))


@functools.cache
def compiles_cleanly(text: str) -> bool:
    return not re.search(r"[1-9]\d* bytes spill|serialized", compiler.build(text, "sm_90a")[1])


def clean_candidates(family: str, model: tuple[int, ...], rows: int) -> dict[str, list[Tiling]]:
    """Without spills or serialized tensor core instructions."""
    result = {}
    for gemm in gemms_of(model):
        fusion, shape, kept = Fusion(gemm.epilogue, rows), (gemm.outputs, gemm.inputs), {}
        problems = [
            Problem(parse(family), shape, torch.bfloat16, CUDA),
            Problem(parse(FAMILIES[family]), shape, torch.float16, CUDA),
        ]
        for tiling in candidates(rows, gemm):
            own, heaviest = (config_of(problem, fusion, tiling).source() for problem in problems)
            if own and compiles_cleanly(own.text) and (heaviest is None or compiles_cleanly(heaviest.text)):
                compiler.cubin(own.text, "sm_90a")
                kept.setdefault(own.text, tiling)
        result[gemm.key(family, rows)] = list(kept.values())
    return result


def decoders_of(family: str, model: tuple[int, ...]) -> tuple[Decoder, Decoder]:
    """A few blocks with next to no head, and one block with a whole head."""
    hidden, _, heads, kv_heads, size = model

    def linear(gemm: Gemm) -> nn.Linear:
        layer = nn.Linear(gemm.inputs, gemm.outputs, bias=False, **LIKE)
        thinbit.quantize(layer, family)
        return layer

    gate_up, down, qkv, out, *head = map(linear, gemms_of(model))
    norm = RMSNorm(weight=torch.ones(hidden, **LIKE), epsilon=1e-5)
    attention = Attention(
        qkv=(qkv,), out=out, heads=heads, kv_heads=kv_heads, head_size=size, rotary_size=size, scale=size**-0.5
    )
    block = Block(
        mixer_norm=norm,
        mixer=attention,
        ffn_norm=norm,
        ffn=DenseFFN(gate_up=(gate_up,), down=down, activation=Activation()),
    )
    body = Decoder(
        embedding=nn.Embedding(VOCABULARY, hidden, **LIKE),
        rope=Rope(module=lambda _, ids: [torch.rand(1, ids.shape[1], size, device=CUDA)] * 2, sizes={None: size}),
        blocks=tuple(copy.deepcopy(block) for _ in range(LAYERS)),
        norm=norm,
        head=linear(Gemm(NORM, hidden, SMALL_VOCABULARY)),
    )
    return body, replace(body, blocks=(block,), head=head[0]) if head else body


class Timer:
    def __init__(self, decoder: Decoder, rows: int) -> None:
        self.contexts = CONTEXTS.get(rows, {115: 1.0})
        length = max(self.contexts) + 16
        request = Request(prompts=[[0]] * rows, new_tokens=length - 1, sampling=Sampling(), emit=bool)
        self.runner = Runner(lambda: decoder, CudaBackend(decoder, rows, length, fp8_cache=False), request)
        for layer in self.runner.backend.cache.attention.values():
            layer.items.normal_()
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> dict[int, float]:
        """Microseconds a block, for each context."""
        backend, graph, times = self.runner.backend, torch.cuda.CUDAGraph(), {}
        registry.bind_fused.cache_clear()
        graph.capture_begin(pool=self.graph and self.graph.pool())
        self.runner.step()
        backend.sampler()
        graph.capture_end()
        self.graph, events = graph, [torch.cuda.Event(enable_timing=True) for _ in range(5)]
        for tokens in self.contexts:
            backend.positions.fill_(tokens)
            for event in events:
                graph.replay()
                event.record()
            events[-1].synchronize()
            steps = sorted(start.elapsed_time(end) for start, end in itertools.pairwise(events))
            times[tokens] = steps[1] * 1e3 / len(self.runner.decoder.blocks)
        return times


def search(timer: Timer, choices: dict[Gemm, list[Tiling]], chosen: dict[Gemm, Tiling], *, gemv: bool) -> None:
    settings = {"early_launch": (1, 2), "in_flight_kb": (18, 27, 36, 54, 80)} if gemv else {"early_launch": (0, 1, 2)}
    for gemm in [*choices] * (2 if len(choices) > 1 else 1):

        @functools.cache
        def score(tiling: Tiling, gemm: Gemm = gemm) -> float:
            chosen[gemm] = tiling
            return sum(time * timer.contexts[tokens] for tokens, time in timer().items())

        current = {field: getattr(chosen[gemm], field) for field in settings}
        finalists = sorted((tiling._replace(**current) for tiling in choices[gemm]), key=score)[:2]
        for field, values in settings.items():
            finalists = [min((t._replace(**{field: value}) for value in values), key=score) for t in finalists]
        chosen[gemm] = min(finalists, key=score)


def measure(cases: list[tuple], listed: dict[str, list[list[float]]]) -> Iterator[dict[str, str]]:
    chosen: dict[Gemm, Tiling] = {}

    def chosen_config(problem: Problem, fusion: Fusion) -> Config:
        small_head = Tiling(max(fusion.rows, 8), 1, 1, split_k=8, resident=2, early_launch=1, in_flight_kb=36)
        return config_of(problem, fusion, chosen.get(Gemm(fusion.epilogue, *problem.shape[::-1]), small_head))

    bind.decode_config = chosen_config
    torch.cuda.set_stream(torch.cuda.Stream())
    for (family, model), group in itertools.groupby(cases, key=lambda case: case[:2]):
        body, with_head = decoders_of(family, model)
        for *_, rows in group:
            choices = {gemm: [Tiling(*fields) for fields in listed[gemm.key(family, rows)]] for gemm in gemms_of(model)}
            chosen.clear()
            chosen |= {gemm: min(each, key=lambda t: (t.resident != 2, t.split_k)) for gemm, each in choices.items()}
            timer, gemv = Timer(body, rows), rows == 1 and has_gemv(parse(family))
            search(timer, dict(list(choices.items())[:4]), chosen, gemv=gemv)
            search(Timer(with_head, rows), dict(list(choices.items())[4:]), chosen, gemv=gemv)
            print(family, model[:2], rows, {tokens: round(time, 1) for tokens, time in timer().items()}, flush=True)
            yield {gemm.key(family, rows): ",".join(map(str, tiling)) for gemm, tiling in chosen.items()}


if __name__ == "__main__":
    command, file, *families = sys.argv[1:]
    cases = [case for case in CASES if case[0] in (families or FAMILIES)]
    if command == "compile":
        compiler.build = functools.lru_cache(4)(compiler.build)
        with multiprocessing.get_context("fork").Pool() as pool:
            parts = pool.starmap(clean_candidates, cases, 1)
        Path(file).write_text(json.dumps({name: tilings for part in parts for name, tilings in part.items()}))
    else:
        with torch.no_grad():
            for measured in measure(cases, json.loads(Path(file).read_text())):
                TABLE.write_text(json.dumps(json.loads(TABLE.read_text()) | measured, indent=1) + "\n")
