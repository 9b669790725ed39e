"""Attention with both matmuls in 8 bits. q, k, v and the result are [batch, tokens, heads x head size]."""

import functools
import math

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.attention.diffusion import BLOCK_SHARED_BYTES
from thinbit.kernels.attention.diffusion_fp8_reference import KEYS, MAX_BALANCE, SAMPLES
from thinbit.kernels.elementwise.diffusion import tokens_of
from thinbit.kernels.elementwise.diffusion_reference import Bound
from thinbit.kernels.gemm.sm90.wgmma import Instruction
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source
from thinbit.kernels.quantize.run import element_constants

MAX_STAGES = 6


def _groups(head: int) -> int:
    """Consumer warpgroups, as many as the registers allow."""
    return 3 if head <= 96 else 2


def attend_fp8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    key_counts: Tensor | None = None,
    *,
    codes: Tensor | None = None,
    bound: Bound | None = None,
) -> Tensor:
    """As `diffusion.attend`. diffusion_fp8_reference.py computes the same in torch."""
    (batch, queries, width), keys = q.shape, k.shape[1]
    head, out = width // heads, q.new_empty(q.shape) if codes is None else codes
    statistics = q.new_empty((batch * heads, 2, head), dtype=torch.float32)
    tiles = q.new_empty((batch * heads * cdiv(keys, KEYS), _tile_bytes(head)), dtype=torch.uint8)
    common = {"key_counts": key_counts, "statistics": statistics, "heads": heads, "keys": keys}
    measure, quantize = (load(each, q.device) for each in preparing_sources(head, q.dtype))
    measure(batch * heads, qk=map(tokens_of, (q, k)), queries=queries, **common)
    quantize(2 * len(tiles), kv=map(tokens_of, (k, v)), tiles=tiles, **common)
    kernel = load(source(head, q.dtype, codes=codes is not None), q.device)
    kernel(
        min(batch * heads * cdiv(queries, 64 * _groups(head)), kernel.resident_clusters),
        q=tokens_of(q),
        tiles=tiles,
        out=out,
        bounded=vars(bound or Bound()),
        batch=batch,
        queries=queries,
        out_stride=out.stride(1),
        factor=math.log2(math.e) / math.sqrt(head),
        **common,
    )
    return out


@functools.cache
def preparing_sources(head: int, dtype: torch.dtype) -> tuple[Source, Source]:
    constants = element_constants(dtype) | {"HEAD": head}
    sampling = {"SAMPLES": SAMPLES, "MAX_BALANCE": float(MAX_BALANCE)}
    return (
        Source.of("attention/head_statistics.cu", constants | sampling, threads=4 * head),
        Source.of("attention/quantize_kv.cu", constants, threads=128 * cdiv(head, 32)),
    )


@functools.cache
def source(head: int, dtype: torch.dtype, *, codes: bool) -> Source:
    groups = _groups(head)
    queries, stage = groups * 64 * _key_bytes(head), _tile_bytes(head) + 16
    stages = min(MAX_STAGES, (BLOCK_SHARED_BYTES - queries) // stage)
    scores = Instruction(w_type="s8", x_type="s8", w_in_registers=False).function(KEYS)
    sums = Instruction(w_type="e4m3", x_type="e4m3", w_in_registers=True).function(head + 8)
    return Source.of(
        "attention/diffusion_attention_fp8.cu",
        element_constants(dtype) | {"GROUPS": groups, "HEAD": head, "STAGES": stages, "CODES": codes},
        threads=128 * (groups + 1),
        shared_bytes=queries + stages * stage,
        generated=f"{scores}\n{sums}",
    )


def _key_bytes(head: int) -> int:
    return 64 if head <= 64 else 128


def _tile_bytes(head: int) -> int:
    return KEYS * (_key_bytes(head) + head + 8)
