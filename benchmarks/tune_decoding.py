"""Writes the table of tilings for a decoding step's products that ships with the package.

Usage: python benchmarks/tune_decoding.py compile FILE      lists the candidates and fills the kernel cache; no GPU
       python benchmarks/tune_decoding.py measure FILE      about a minute on an H100; updates the table

Neighbouring kernels overlap and share SMs, so a tiling is judged by the time of whole layers. The search changes one
product at a time.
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

import torch
from thinbit.llm.fused_support import heads_of
from thinbit.llm.llama import Block, Llama
from thinbit.llm.workspace import Workspace
from torch import nn

import thinbit
from thinbit.formats.schemes import parse
from thinbit.kernels.gemm.sm90 import fused
from thinbit.kernels.gemm.sm90.config import Fusion, Tiling, recipe_for
from thinbit.kernels.gemm.sm90.decode_tilings import ROWS, SMS, TABLE, for_rows
from thinbit.kernels.jit import compiler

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
# Groups, tiles, teams, and the blocks that fit on an SM.
BLOCKS = [
    *((1, 1, teams, resident) for teams, resident in ((1, 3), (2, 1), (2, 2), (2, 3), (3, 1.5), (3, 2), (4, 1.5))),
    *((1, 2, teams, resident) for teams, resident in ((1, 2), (1, 3), (2, 1), (2, 2), (2, 3), (3, 1), (3, 2))),
    *((2, 1, teams, resident) for teams, resident in ((1, 2), (1, 3), (2, 1))),
]
VOCABULARY, SMALL_VOCABULARY, LAYERS = 128256, 512, 5
CONTEXTS = {1: {115: 0.6, 4080: 0.4}}
"""For a count of rows, the tokens in the cache and their weight in the score."""
LIKE = {"device": "cuda", "dtype": torch.bfloat16}

Product = tuple[str, int, int]
"""Its ending, inputs and outputs."""


def products_of(model: tuple[int, ...]) -> list[Product]:
    """The heaviest first, and the head last."""
    hidden, inner, heads, kv_heads, size = model
    return [
        ("gated", hidden, 2 * inner),
        ("residual", inner, hidden),
        ("normed", hidden, (heads + 2 * kv_heads) * size),
        ("residual", heads * size, hidden),
        *([("normed", hidden, VOCABULARY)] if model == MODELS[0] else []),
    ]


def name_of(family: str, rows: int, product: Product) -> str:
    return "{} {} {} {}x{}".format(family, rows, *product)


def candidates(rows: int, product: Product) -> Iterator[Tiling]:
    """Those with about enough blocks for the GPU. Only the widest products may take more than one wave."""
    ending, _, outputs = product
    for (groups, tiles, teams, resident), split in itertools.product(BLOCKS, (1, 2, 4, 8)):
        blocks, slots = -(-outputs // (64 * groups * tiles)) * split, SMS * int(resident)
        fits = max(90, slots // 2 - 40) <= blocks <= slots * (2 if ending == "gated" else 1)
        if (fits or (outputs == VOCABULARY and split == 1)) and (ending != "gated" or groups * tiles > 1):
            yield Tiling(max(rows, 8), groups, tiles, split, 1, teams, resident, 1, 36 * (rows == 1))


@functools.cache
def compiles_cleanly(text: str) -> bool:
    return not re.search(r"[1-9]\d* bytes spill|serialized", compiler.build(text, "sm_90a")[1])


def clean_candidates(family: str, model: tuple[int, ...], rows: int) -> dict[str, list[Tiling]]:
    """Without spills or serialized tensor core instructions."""
    result = {}
    for product in products_of(model):
        (ending, inputs, outputs), kept = product, {}
        fusion = for_rows(Fusion(ending), parse(family), inputs, rows)
        for tiling in candidates(rows, product):
            own = recipe_for(parse(family), torch.bfloat16).source(tiling, outputs, fusion)
            heaviest = recipe_for(parse(FAMILIES[family]), torch.float16).source(tiling, outputs, fusion)
            if own and compiles_cleanly(own.text) and compiler.cubin(own.text, "sm_90a"):  # noqa: SIM102
                if heaviest is None or compiles_cleanly(heaviest.text):
                    kept.setdefault(own.text, tiling)
        result[name_of(family, rows, product)] = list(kept.values())
    return result


def layers_of(family: str, model: tuple[int, ...]) -> tuple[Llama, Llama]:
    """A few layers with next to no head, and one layer with a whole head."""
    hidden, _, heads, kv_heads, size = model

    def linear(_: str, inputs: int, outputs: int) -> nn.Linear:
        layer = nn.Linear(inputs, outputs, bias=False, **LIKE)
        thinbit.quantize(layer, family)
        return layer

    (gate_up, down, qkv, out, *head), gains = itertools.starmap(linear, products_of(model)), torch.ones(hidden, **LIKE)
    norms = {"attention_norm": gains, "mlp_norm": gains, "head_norms": ()}
    block = Block(qkv=(qkv,), out=out, gate_up=(gate_up,), down=down, window=None, **norms)
    body = Llama(
        embedding=nn.Embedding(VOCABULARY, hidden, **LIKE),
        blocks=tuple(copy.deepcopy(block) for _ in range(LAYERS)),
        norm=gains,
        head=linear("normed", hidden, SMALL_VOCABULARY),
        rotary=lambda _, positions: torch.rand(2, 1, positions.shape[1], size, device="cuda"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        epsilon=1e-5,
    )
    return body, replace(body, blocks=(block,), head=head[0]) if head else body


class Timer:
    def __init__(self, llama: Llama, rows: int) -> None:
        self.llama, self.contexts = llama, CONTEXTS.get(rows, {115: 1.0})
        self.space = Workspace(llama, heads_of(llama, fp8_cache=False), rows, max(self.contexts) + 16)
        self.space.cache.items.normal_()
        self.space.set_rotations(llama, len(self.space.cos))
        self.space.sampler.start([0] * rows, temperature=0, top_k=0, top_p=1, seed=0)
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> dict[int, float]:
        """Microseconds a layer, for each context."""
        graph, times = torch.cuda.CUDAGraph(), {}
        graph.capture_begin(pool=self.graph and self.graph.pool())
        self.space.step(self.llama)
        graph.capture_end()
        self.graph, events = graph, [torch.cuda.Event(enable_timing=True) for _ in range(5)]
        for tokens in self.contexts:
            self.space.sampler.positions.fill_(tokens)
            for event in events:
                graph.replay()
                event.record()
            events[-1].synchronize()
            steps = sorted(start.elapsed_time(end) for start, end in itertools.pairwise(events))
            times[tokens] = steps[1] * 1e3 / len(self.llama.blocks)
        return times


def search(timer: Timer, choices: dict[Product, list[Tiling]], chosen: dict[Product, Tiling], one_row: bool) -> None:
    settings = {"eager": (1, 2), "flight": (18, 27, 36, 54, 80)} if one_row else {"eager": (0, 1, 2)}
    for product in [*choices] * (2 if len(choices) > 1 else 1):

        @functools.cache
        def score(tiling: Tiling, product: Product = product) -> float:
            chosen[product] = tiling
            return sum(time * timer.contexts[tokens] for tokens, time in timer().items())

        current = {field: getattr(chosen[product], field) for field in settings}
        finalists = sorted((tiling._replace(**current) for tiling in choices[product]), key=score)[:2]
        for field, values in settings.items():
            finalists = [min((t._replace(**{field: value}) for value in values), key=score) for t in finalists]
        chosen[product] = min(finalists, key=score)


def measure(listed: dict[str, list[list[float]]]) -> Iterator[dict[str, str]]:
    chosen: dict[Product, Tiling] = {}

    def tiling_for(problem: fused.Problem, fusion: Fusion, rows: int) -> tuple[Fusion, Tiling]:
        (outputs, inputs), small_head = problem.shape, Tiling(max(rows, 8), 1, 1, 8, resident=2, eager=1, flight=36)
        return for_rows(fusion, problem.scheme, inputs, rows), chosen.get((fusion.ending, inputs, outputs), small_head)

    fused.fused_tiling = tiling_for
    torch.cuda.set_stream(torch.cuda.Stream())
    for (family, model), cases in itertools.groupby(CASES, key=lambda case: case[:2]):
        body, with_head = layers_of(family, model)
        for *_, rows in cases:
            choices = {p: [Tiling(*fields) for fields in listed[name_of(family, rows, p)]] for p in products_of(model)}
            chosen.clear()
            chosen |= {p: min(tilings, key=lambda t: (t.resident != 2, t.split)) for p, tilings in choices.items()}
            timer, one_row = Timer(body, rows), for_rows(Fusion("normed"), parse(family), 1, rows).row_length > 0
            search(timer, dict(list(choices.items())[:4]), chosen, one_row)
            search(Timer(with_head, rows), dict(list(choices.items())[4:]), chosen, one_row)
            print(family, model[:2], rows, {tokens: round(time, 1) for tokens, time in timer().items()}, flush=True)
            yield {name_of(family, rows, product): ",".join(map(str, tiling)) for product, tiling in chosen.items()}


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        compiler.build = functools.lru_cache(4)(compiler.build)
        with multiprocessing.get_context("fork").Pool() as pool:
            parts = pool.starmap(clean_candidates, CASES, len(ROWS))
        Path(sys.argv[2]).write_text(json.dumps({name: tilings for part in parts for name, tilings in part.items()}))
    else:
        with torch.no_grad():
            for measured in measure(json.loads(Path(sys.argv[2]).read_text())):
                TABLE.write_text(json.dumps(json.loads(TABLE.read_text()) | measured, indent=1) + "\n")
