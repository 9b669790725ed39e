"""Attention with both matmuls in 8 bits. q, k, v and the result are [batch, tokens, heads x head size]."""

import functools
import math
from typing import NamedTuple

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


class Tiling(NamedTuple):
    """diffusion_attention_fp8.cu explains the fields."""

    groups: int
    cluster: int

    def jobs(self, queries: int) -> int:
        """For one head."""
        return cdiv(queries, 64 * self.groups * self.cluster)


def tiling_for(head: int, heads: int, queries: int, processors: int) -> Tiling:
    """`heads` counts those of the whole batch. Multicast gains about 3%, unless its larger jobs take a further wave."""
    if head <= 96:
        return Tiling(3, 1)
    return min(
        Tiling(2, 2), Tiling(2, 1), key=lambda each: cdiv(heads * each.jobs(queries), processors // each.cluster)
    )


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
    processors = torch.cuda.get_device_properties(q.device).multi_processor_count
    tiling = tiling_for(head, batch * heads, queries, processors)
    kernel = load(source(head, q.dtype, tiling, codes=codes is not None), q.device)
    kernel(
        min(batch * heads * tiling.jobs(queries), kernel.resident_clusters) * tiling.cluster,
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
def source(head: int, dtype: torch.dtype, tiling: Tiling, *, codes: bool) -> Source:
    queries, stage = tiling.groups * 64 * _key_bytes(head), _tile_bytes(head) + 16
    stages = min(MAX_STAGES, (BLOCK_SHARED_BYTES - queries) // stage)
    scores = Instruction(w_type="s8", x_type="s8", w_in_registers=False).function(KEYS)
    sums = Instruction(w_type="e4m3", x_type="e4m3", w_in_registers=True).function(head + 8)
    constants = {name.upper(): value for name, value in tiling._asdict().items()}
    return Source.of(
        "attention/diffusion_attention_fp8.cu",
        element_constants(dtype) | constants | {"HEAD": head, "STAGES": stages, "CODES": codes},
        threads=128 * (tiling.groups + 1),
        shared_bytes=queries + stages * stage,
        cluster=tiling.cluster,
        generated=f"{scores}\n{sums}",
    )


def _key_bytes(head: int) -> int:
    return 64 if head <= 64 else 128


def _tile_bytes(head: int) -> int:
    return KEYS * (_key_bytes(head) + head + 8)
