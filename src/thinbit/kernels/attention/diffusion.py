"""Launches diffusion_attention.cu. q, k, v and the result are [batch, tokens, heads x head size]."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, round_up
from thinbit.kernels.elementwise.diffusion import tokens_of
from thinbit.kernels.elementwise.diffusion_reference import Bound
from thinbit.kernels.gemm.sm90.wgmma import Instruction
from thinbit.kernels.jit.launch import load, strided_map
from thinbit.kernels.jit.source import Source
from thinbit.kernels.quantize.run import element_constants

MAX_HEAD = 128
BLOCK_SHARED_BYTES = 227 * 1024


class Tiling(NamedTuple):
    """The kernel explains the fields."""

    groups: int
    keys: int
    overlap: bool


def tiling_for(head: int, *, eight_bit: bool) -> Tiling:
    """The fastest on an H100, at head sizes 72 and 128, of those that spill no register."""
    if eight_bit:
        return Tiling(4 if head <= 72 else 3, 64, overlap=True)
    return Tiling(4, 80, overlap=False) if head <= 72 else Tiling(2, 128, overlap=True)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    key_counts: Tensor | None = None,
    *,
    eight_bit: bool = False,
    codes: Tensor | None = None,
    bound: Bound | None = None,
) -> Tensor:
    """Each batch entry attends to its first `key_counts` keys, at least one.

    `eight_bit` quantizes q and k to int8, and needs as many of one as of the other. With a `bound`, the result goes
    to `codes` as fp8.
    """
    batch, queries, width = q.shape
    head, out = width // heads, q.new_empty(q.shape) if codes is None else codes
    tiling = tiling_for(head, eight_bit=eight_bit)
    query_codes, key_codes, query_scales, key_scales = _quantize_qk(q, k, heads, tiling) if eight_bit else [None] * 4
    kernel = load(source(head, q.dtype, eight_bit=eight_bit, codes=codes is not None), q.device)
    kernel(
        min(batch * heads * cdiv(queries, 64 * tiling.groups), kernel.resident_clusters),
        maps=[_map(q, heads, 64), _map(k, heads, tiling.keys), _map(v, heads, tiling.keys)],
        packed=(query_codes, key_codes),
        query_scales=query_scales,
        key_scales=key_scales,
        key_counts=key_counts,
        out=out,
        bounded=vars(bound or Bound()),
        batch=batch,
        heads=heads,
        queries=queries,
        keys=k.shape[1],
        out_stride=out.stride(1),
        factor=math.log2(math.e) / math.sqrt(head),
    )
    return out


@functools.cache
def source(head: int, dtype: torch.dtype, *, eight_bit: bool, codes: bool) -> Source:
    tiling, boxes = tiling_for(head, eight_bit=eight_bit), cdiv(head, 64) * 128
    row = round_up(head, 32) if eight_bit else boxes
    queries, stage = tiling.groups * (64 * row + 16), tiling.keys * (row + boxes) + 32
    stages = min(4, (BLOCK_SHARED_BYTES - queries) // stage)
    v_type = "f16" if dtype == torch.float16 else "bf16"
    qk_type = "s8" if eight_bit else v_type
    scores = Instruction(w_type=qk_type, x_type=qk_type, w_in_registers=False)
    outputs = Instruction(w_type=v_type, x_type=v_type, w_in_registers=True, x_transposed=True)
    constants = {name.upper(): value for name, value in tiling._asdict().items()}
    constants |= {"HEAD": head, "STAGES": stages, "EIGHT_BIT": eight_bit, "CODES": codes}
    return Source.of(
        "attention/diffusion_attention.cu",
        element_constants(dtype) | constants,
        threads=128 * (tiling.groups + 1),
        shared_bytes=queries + stages * stage,
        generated=f"{scores.function(tiling.keys)}\n{outputs.function(head)}",
    )


@functools.cache
def quantize_qk_source(head: int, dtype: torch.dtype) -> Source:
    keys = tiling_for(head, eight_bit=True).keys
    constants = element_constants(dtype) | {"HEAD": head, "KEYS": keys}
    return Source.of("attention/quantize_qk.cu", constants, threads=round_up(keys, 32), beside_gemms=True)


def _quantize_qk(q: Tensor, k: Tensor, heads: int, tiling: Tiling) -> list[Tensor]:
    """A block's queries may run past the end. Whatever lies there is multiplied, and never stored."""
    assert q.shape == k.shape
    batch, tokens, width = q.shape
    head, tiles = width // heads, batch * heads * cdiv(tokens, tiling.keys)
    size = (tiles * tiling.keys + 64 * tiling.groups, round_up(head, 32))
    codes = [q.new_empty(size, dtype=torch.int8) for _ in range(2)]
    scales = [q.new_empty(count, dtype=torch.float32) for count in (tiles * tiling.keys, tiles)]
    kernel = load(quantize_qk_source(head, q.dtype), q.device)
    kernel(2 * tiles, qk=map(tokens_of, (q, k)), codes=codes, scales=scales, tokens=tokens, heads=heads)
    return codes + scales


def _map(x: Tensor, heads: int, rows: int) -> bytes:
    batch, tokens, width = x.shape
    sizes, strides = (width // heads, heads, tokens, batch), (width // heads, x.stride(1), x.stride(0))
    return strided_map(x.data_ptr(), 2, sizes, strides, (64, 1, rows, 1), swizzled=True)
