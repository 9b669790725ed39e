"""A decoder's attention over its KV cache: decode_attention.cu, or for prefill rope_and_cache.cu and FlashAttention."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, round_up
from thinbit.compat.aten import causal_flash_attention
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source

THREADS = 256
MAX_HEAD_SIZE = 128
NO_WINDOW = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Heads:
    """Everything about a model's attention that its kernels are compiled for."""

    count: int
    kv_count: int
    size: int
    qk_norm: bool
    dtype: torch.dtype
    fp8_cache: bool

    @property
    def group(self) -> int:
        """How many query heads share their keys."""
        return self.count // self.kv_count

    def constants(self) -> dict[str, bool | int | float]:
        return {
            "FLOAT16": self.dtype == torch.float16,
            "FP8": self.fp8_cache,
            "HEAD_SIZE": self.size,
            "KV_HEADS": self.kv_count,
            "GROUP": self.group,
            "QK_NORM": self.qk_norm,
        }


LayerCache = dict[str, Any]
"""The struct in kv_heads.cuh."""


def layer_cache(
    cache: Tensor, scales: Tensor | None, qk_norms: Sequence[Tensor], rope: Tensor, epsilon: float, window: int | None
) -> LayerCache:
    """`cache` is [keys or values, slot, head, position, head size]. `rope` is [cos or sin, position, head size / 2]."""
    query_norm, key_norm = qk_norms or (None, None)
    fields: LayerCache = {"cache": cache, "scales": scales, "slots": cache.shape[1], "length": cache.shape[3]}
    fields |= {"query_norm": query_norm, "key_norm": key_norm, "epsilon": epsilon, "cos": rope[0], "sin": rope[1]}
    return fields | {"window": min(window or NO_WINDOW, NO_WINDOW)}


MAX_SPLITS = 16
BLOCK_QUERIES = 8
"""A block takes up to this many of the query heads that share their keys."""


@functools.cache
def decode_source(heads: Heads, stages: int) -> Source:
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
        kernel = load(decode_source(self.heads, self.stages), qkv.device)
        kernel(self.units * self.splits, layer=layer, qkv=qkv, positions=positions, out=out, **split_k)
        return out


@functools.cache
def prefill_source(heads: Heads) -> Source:
    return Source.of("attention/rope_and_cache.cu", heads.constants(), threads=THREADS)


def rope_and_cache(heads: Heads, layer: LayerCache, qkv: Tensor, slots: Tensor, positions: Tensor) -> None:
    """Rotates the tokens' queries and keys in place, and caches those whose slot is not -1."""
    blocks = cdiv(qkv.numel() // heads.size, THREADS // 32)
    kernel = load(prefill_source(heads), qkv.device)
    kernel(blocks, layer=layer, qkv=qkv, slots=slots, positions=positions, tokens=len(qkv))


def attend_within(heads: Heads, qkv: Tensor, bounds: Tensor, window: int | None) -> Tensor:
    """For sequences that lie end to end, each from its first token. `bounds` is FlashAttention's cu_seqlens."""
    tokens = len(qkv)
    q, k, v = qkv.view(tokens, -1, heads.size).split_with_sizes([heads.count, heads.kv_count, heads.kv_count], 1)
    return causal_flash_attention(q, k, v, bounds, tokens, tokens, window).reshape(tokens, -1)


def attend_to_cache(heads: Heads, qkv: Tensor, cached: Tensor, window: int | None) -> Tensor:
    """For the last tokens of one sequence. `cached` is [keys or values, 1, head, position, head size], with theirs."""
    tokens = len(qkv)
    q = qkv.view(1, tokens, -1, heads.size)[:, :, : heads.count]
    k, v = cached.transpose(2, 3)
    return causal_flash_attention(q, k, v, None, tokens, k.shape[1], window).reshape(tokens, -1)
