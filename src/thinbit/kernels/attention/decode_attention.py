"""Launches decode_attention.cu."""

import functools
import math

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, round_up
from thinbit.kernels.attention.kv_heads import THREADS, Heads, LayerCache
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source

MAX_SPLITS = 16
BLOCK_QUERIES = 8
"""A block takes up to this many of the query heads that share their keys."""


@functools.cache
def source(heads: Heads, stages: int) -> Source:
    """`stages` is how many tiles of keys a warp has in flight."""
    scaling = math.log2(math.e) / math.sqrt(heads.size)
    constants = heads.constants() | {"SCALING": scaling, "MAX_SPLITS": MAX_SPLITS, "STAGES": stages}
    # The size of `Shared` in the kernel.
    queries = min(BLOCK_QUERIES, heads.group)
    tile = 32 * heads.size + 1024 if heads.fp8_cache else 64 * heads.size + 16
    partial = round_up(queries * (4 * heads.size + 8), 16)
    shared_bytes = THREADS // 32 * max(stages * tile, partial) + partial + queries * (2 * heads.size + 16) + 16
    return Source.of("attention/decode_attention.cu", constants, threads=THREADS, shared_bytes=shared_bytes)


class DecodeAttention:
    """Holds the memory in which the splits of `slots` sequences are merged."""

    def __init__(self, heads: Heads, slots: int, device: torch.device) -> None:
        gpu = torch.cuda.get_device_properties(device)
        self.heads = heads
        self.stages = 2 if (gpu.major, gpu.minor) in ((8, 0), (9, 0), (10, 0)) else 1  # the others have 100 KB an SM
        self.units = slots * heads.kv_count * cdiv(heads.group, BLOCK_QUERIES)
        self.splits = max(1, min(MAX_SPLITS, gpu.multi_processor_count // self.units))
        shape = (self.units, self.splits, BLOCK_QUERIES, heads.size + 2)
        self.partials = torch.empty(shape, dtype=torch.float32, device=device)
        self.finished = torch.zeros(self.units, dtype=torch.int32, device=device)

    def __call__(self, layer: LayerCache, qkv: Tensor, positions: Tensor) -> Tensor:
        """For one token a slot. It reads the cache and `positions` early: no recent kernel may have written them."""
        out = qkv.new_empty((len(qkv), self.heads.count * self.heads.size))
        split_k = {"partials": self.partials, "finished": self.finished, "splits": self.splits}
        kernel = load(source(self.heads, self.stages), qkv.device)
        kernel(self.units * self.splits, layer=layer, qkv=qkv, positions=positions, out=out, **split_k)
        return out
