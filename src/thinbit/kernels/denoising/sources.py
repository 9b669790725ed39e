"""Each kernel's source, and the shapes that it takes."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from thinbit.formats.schemes import Spec
from thinbit.kernels.gemm.sm90.wgmma import Instruction
from thinbit.kernels.jit.source import Source
from thinbit.kernels.jit.tools import missing_tool

MAX_HEAD, MAX_WIDTH = 128, 1 << 15
BLOCK_SHARED_BYTES = 227 * 1024
REACH_ROWS = 16
ROW_DEPTH = 5
"""How many loads of a row a thread has in flight, at most."""


class Tiling(NamedTuple):
    """attend.cu explains the fields."""

    groups: int
    keys: int
    overlap: bool

    @property
    def queries(self) -> int:
        return 64 * self.groups


def tiling_for(head: int, *, eight_bit: bool) -> Tiling:
    """The fastest on an H100, at head sizes 72 and 128, of those that spill no register."""
    if eight_bit:
        return Tiling(4 if head <= 72 else 3, 64, overlap=True)
    return Tiling(4, 80, overlap=False) if head <= 72 else Tiling(2, 128, overlap=True)


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return "need an H100 or H200"
    return "need bfloat16 or float16" if dtype not in (torch.bfloat16, torch.float16) else missing_tool()


def modulate(
    width: int, dtype: torch.dtype, cast: Spec | None, *, adds: bool, gated: bool, normed: bool, measures: bool = False
) -> Source:
    parts = {"ADDS": adds, "GATED": gated, "NORMED": normed, "MEASURES": measures}
    return _row_kernel("modulate", width, dtype, cast, parts)


def activate(plain: int, gated: int, dtype: torch.dtype, cast: Spec | None) -> Source:
    return _row_kernel("activate", plain + gated, dtype, cast, {"PLAIN": plain})


def rotate_heads(width: int, head: int, dtype: torch.dtype, *, moves: bool) -> Source:
    constants = _elements(dtype) | {"COLUMNS": width, "HEAD": head, "MOVES": moves}
    return Source.of("denoising/rotate_heads.cu", constants, threads=128)


def measure_reach(dtype: torch.dtype, weights: Spec) -> Source:
    return Source.of("denoising/measure_reach.cu", _elements(dtype, weights), threads=32 * REACH_ROWS)


def pack_heads(head: int, dtype: torch.dtype, tiling: Tiling) -> Source:
    constants = _elements(dtype) | {"HEAD": head, "KEYS": tiling.keys}
    return Source.of("denoising/pack_heads.cu", constants, threads=32 * -(-tiling.keys // 32), beside_products=True)


def packed_head(head: int) -> int:
    """The bytes of one 8-bit query or key."""
    return -(-head // 32) * 32


def attend(head: int, dtype: torch.dtype, tiling: Tiling, *, eight_bit: bool, codes: bool = False) -> Source:
    boxes = -(-head // 64) * 128
    row = packed_head(head) if eight_bit else boxes
    queries, stage = tiling.groups * (64 * row + 16), tiling.keys * (row + boxes) + 32
    stages = min(4, (BLOCK_SHARED_BYTES - queries) // stage)
    wide = "f16" if dtype == torch.float16 else "bf16"
    narrow = "s8" if eight_bit else wide
    scores = Instruction(w_type=narrow, x_type=narrow, w_in_registers=False)
    sums = Instruction(w_type=wide, x_type=wide, w_in_registers=True, x_transposed=True)
    constants = {name.upper(): value for name, value in tiling._asdict().items()}
    constants |= {"HEAD": head, "STAGES": stages, "EIGHT_BIT": eight_bit, "CODES": codes}
    return Source.of(
        "denoising/attend.cu",
        _elements(dtype) | constants,
        threads=128 * (tiling.groups + 1),
        shared_bytes=queries + stages * stage,
        generated=f"{scores.function(tiling.keys)}\n{sums.function(head)}",
    )


def _row_kernel(name: str, width: int, dtype: torch.dtype, cast: Spec | None, own: Mapping[str, int]) -> Source:
    constants = _elements(dtype, cast) | {"COLUMNS": width, "CODES": cast is not None, **own}
    threads = 32 * -(-width // (8 * 32 * ROW_DEPTH))
    return Source.of(f"denoising/{name}.cu", constants, threads=threads, beside_products=True)


def _elements(dtype: torch.dtype, cast: Spec | None = None) -> dict[str, bool | int | float]:
    """What quantize/elements.cuh needs."""
    element = cast.format.element if cast else None
    return {
        "FLOAT32": False,
        "FLOAT16": dtype == torch.float16,
        "BITS": 8,
        "EXPONENT_BITS": element.exponent_bits if element else 0,
        "LARGEST": float(element.largest) if element else 1.0,
    }
