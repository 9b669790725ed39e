"""Writes the table of H100 tilings that ships with the package.

Usage: python benchmarks/tune_tilings.py compile            fills the kernel cache; needs no GPU
       python benchmarks/tune_tilings.py measure TIMES      about three minutes on an H100; appends JSON Lines
       python benchmarks/tune_tilings.py solve TIMES        rewrites tilings.json; needs no GPU
"""

import functools
import itertools
import json
import multiprocessing
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from thinbit.arithmetic import cdiv
from thinbit.formats.encoding import encode_weight
from thinbit.formats.schemes import parse
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import Operand, Problem, Weight
from thinbit.kernels.gemm.sm90.config import Config, Tiling
from thinbit.kernels.gemm.sm90.launch import Gemm
from thinbit.kernels.gemm.sm90.mainloops import mainloop_for
from thinbit.kernels.gemm.sm90.tilings import ROWS, TABLE
from thinbit.kernels.jit import compiler
from thinbit.kernels.jit.source import Source
from thinbit.measure.timing import copies_for_cold_cache, microseconds

FAMILIES = {
    "fp8": ("int8", "mxfp8", "int8:g32"),
    "mxfp6": ("mxfp6_e3m2",),
    "mxfp4": ("nvfp4",),
    "int4": ("int4:g32",),
    "fp8+fp8": ("fp8+fp8:acc32", "fp8:block+fp8:block", "int8:g128+int8:g128"),
    "fp8+fp8:fast": ("int8+int8",),
    "fp8:2of4+fp8": ("int8:2of4+int8",),
    "int4+fp8": ("int4:g32+fp8",),
}
"""Each measured scheme, and those of its family that need the most registers."""
SHAPES = [
    *((4096, n) for n in (1024, 4096, 6144, 14336, 28672)),
    (14336, 4096),
    *((3584, n) for n in (3584, 4608, 18944, 37888)),
    (18944, 3584),
    (1024, 512),
    (2048, 2048),
    (2048, 8192),
]
SMS = 132
NOISE = 1.015
"""Tilings this close to the fastest count as equal, and the most widely useful of them is taken."""


def source_of(scheme: str, tiling: Tiling, outputs: int, dtype: torch.dtype = torch.bfloat16) -> Source | None:
    return Config(Problem(parse(scheme), (outputs, 4096), dtype, torch.device("cuda", 0)), tiling).source()


def tilings_for(rows: int, dynamic: bool, dequantizes: bool) -> Iterator[Tiling]:
    if rows <= 32:
        blocks = [(1, 1, 1), (1, 2, 1), (2, 1, 1), *([(1, 1, 2), (1, 1, 3), (1, 2, 2)] if dequantizes else [])]
        for (warpgroups, tiles, slices), split, resident in itertools.product(blocks, (1, 2, 4, 8), (1, 2, 3)):
            registers = resident * (128 * warpgroups * slices + 32) * (36 + tiles * (20 + rows // 2))
            if registers <= 65536 and (slices == 1 or split in (2, 4)) and (resident > 1 or split <= 2):
                yield Tiling(rows, warpgroups, tiles, split, 1, slices, resident)
                if dynamic and resident == 2:
                    yield Tiling(rows, warpgroups, tiles, split, 1, slices, resident, 1)
    if rows >= 32:
        clusters = [(1, 2), (1, 4), (2, 1), (2, 2), (3, 2), (4, 1), (8, 1)] if rows <= 512 else [(1, 2)]
        heights = {32: [32], 64: [64], 128: [64, 128], 256: [64, 128, 256]}.get(rows, [128, 256])
        blocks = [(1, 1, 1), (1, 1, 2), (2, 1, 1), (2, 2, 1)] if rows < 2048 else [(2, 1, 1), (2, 2, 1)]
        for height, (warpgroups, tiles, resident), (split, multicast) in itertools.product(heights, blocks, clusters):
            if (height < 256 or (warpgroups, tiles) == (2, 1)) and (rows > 32 or multicast == 2):
                yield Tiling(height, warpgroups, tiles, split, multicast, 1, resident, int(rows > 32))


def candidates(family: str, rows: int, inputs: int, outputs: int) -> list[Tiling]:
    """Those with about enough blocks for the GPU. A split must fit in one wave."""
    mainloop, blocks = mainloop_for(parse(family), torch.bfloat16), {}
    for tiling in tilings_for(rows, parse(family).dynamic, mainloop.instruction.w_in_registers):
        count = cdiv(rows, tiling.block_m) * cdiv(outputs, tiling.block_n) * tiling.split_k
        one_wave = tiling.split_k == 1 or count <= SMS * tiling.resident or (tiling.split_k == 2 and rows <= 32)
        if (
            one_wave
            and tiling.split_k * tiling.slices <= inputs // mainloop.stage_k
            and source_of(family, tiling, outputs)
        ):
            blocks[tiling] = count
    enough = min(90, max(blocks.values()) // 4)
    return [tiling for tiling, count in blocks.items() if count >= enough and (count <= 900 or rows > 256)]


def compile_all() -> None:
    cases = itertools.product(FAMILIES, ROWS, SHAPES)
    texts = {source_of(f, t, n).text for f, rows, (k, n) in cases for t in candidates(f, rows, k, n)}
    print(len(texts), "kernels", flush=True)
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.starmap(compiler.cubin, [(text, "sm_90a") for text in texts], 4)


def measure(family: str, inputs: int, outputs: int) -> Iterator[tuple[int, Tiling, float]]:
    device = torch.device("cuda", 0)
    problem = Problem(parse(family), (outputs, inputs), torch.bfloat16, device)
    weight = encode_weight(torch.randn(problem.shape, dtype=problem.dtype, device=device), problem.scheme.weights)
    parts = registry.able(problem)[0].layout.pack(weight)
    count = min(48, copies_for_cold_cache(weight.nbytes, device))
    copies = [Weight(outputs, [part.clone() for part in parts], None) for _ in range(count)]
    for rows in ROWS:
        x, first = torch.randn(rows, inputs, dtype=problem.dtype, device=device), None
        for tiling in candidates(family, rows, inputs, outputs):
            gemm, y = Gemm(Config(problem, tiling)), x.new_empty((rows, outputs))
            calls = [functools.partial(gemm, Operand(x), [copy], y) for copy in copies]
            calls[0]()
            first = y if first is None else first
            if not float((y - first).abs().max()) < 0.5 * inputs**0.5:
                raise ArithmeticError(f"{family}, {rows} x {inputs} x {outputs}: {tiling} differs from the first")
            yield rows, tiling, microseconds(calls, device, seconds_each=0.002, replays=3)


@functools.cache
def is_clean(family: str, tiling: Tiling) -> bool:
    """Whether the whole family compiles in this tiling without spills or serialized tensor core instructions."""
    for scheme, dtype in [(family, torch.bfloat16), *((member, torch.float16) for member in FAMILIES[family])]:
        source = source_of(scheme, tiling.fitted(mainloop_for(parse(scheme), dtype), 4096), 4096, dtype)
        if source and re.search(r"[1-9]\d* bytes spill|serialized", compiler.build(source.text, "sm_90a")[1]):
            return False
    return True


def solve(family: str, times: dict[tuple[str, int], dict[Tiling, float]]) -> dict[str, str]:
    close = {}
    for case, measured in times.items():
        best = next(
            time for tiling, time in sorted(measured.items(), key=lambda item: item[1]) if is_clean(family, tiling)
        )
        close[case] = [tiling for tiling, time in measured.items() if time <= best * NOISE and is_clean(family, tiling)]
    chosen = {}
    while remaining := [tiling for case, tilings in close.items() if case not in chosen for tiling in tilings]:
        common = max(remaining, key=remaining.count)
        chosen |= {case: common for case, tilings in close.items() if case not in chosen and common in tilings}
    names = [f"{k}x{n}" for k, n in SHAPES]
    return {name: " ".join(",".join(map(json.dumps, chosen[name, rows])) for rows in ROWS) for name in names}


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        compile_all()
    elif sys.argv[1] == "measure":
        with Path(sys.argv[2]).open("a", buffering=1) as log:
            for name, (k, n) in itertools.product(sys.argv[3:] or FAMILIES, SHAPES):
                for result in measure(name, k, n):
                    print(json.dumps([name, f"{k}x{n}", *result]), file=log)
    else:
        families = defaultdict(lambda: defaultdict(dict))
        for name, shape, count, fields, time in map(json.loads, Path(sys.argv[2]).read_text().splitlines()):
            families[name][shape, count][Tiling(*fields)] = time
        with multiprocessing.get_context("fork").Pool() as pool:
            tables = pool.starmap(solve, [(name, dict(cases)) for name, cases in families.items()], 1)
        TABLE.write_text(json.dumps(dict(zip(families, tables, strict=True)), indent=1) + "\n")
