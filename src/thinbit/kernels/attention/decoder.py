"""A decoder's attention over its KV cache: decode_attention.cu, or for prefill rope_and_cache.cu and prefill.py."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, next_power_of_2, round_up
from thinbit.compat.aten import flash_attention
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source
from thinbit.kernels.probes import why_no_triton
from thinbit.measure.device import has_large_shared_memory

MAX_HEAD_SIZE = 512
TRITON_KEYS = 512
"""prefill.py is twice as fast as torch's FlashAttention, but a shorter prompt need not wait for the compiler."""


@dataclass(frozen=True, kw_only=True)
class Heads:
    """Everything about a layer's attention that its kernels are compiled for. models/decoder.py explains the fields."""

    count: int
    kv_count: int
    size: int
    rotary_size: int
    scale: float
    dtype: torch.dtype
    fp8_cache: bool = False
    qk_norm: bool = False
    norms_span_heads: bool = False
    norm_offset: float = 0.0
    normed_values: bool = False
    gated: bool = False
    soft_cap: float = 0.0
    sinks: bool = False
    query_growth: tuple[float, int] = (0.0, 1)

    @property
    def group(self) -> int:
        """How many query heads share their keys."""
        return self.count // self.kv_count

    @property
    def prefills_in_triton(self) -> bool:
        """torch's FlashAttention has none of these."""
        return bool(self.soft_cap) or self.sinks or self.size > 256

    def constants(self) -> dict[str, bool | int | float]:
        named = ("rotary_size", "qk_norm", "norms_span_heads", "norm_offset", "normed_values", "gated")
        return {name.upper(): getattr(self, name) for name in named} | {
            "FLOAT16": self.dtype == torch.float16,
            "FP8": self.fp8_cache,
            "HEAD_SIZE": self.size,
            "KV_HEADS": self.kv_count,
            "GROUP": self.group,
            "GROWTH": float(self.query_growth[0]),
            "GROWTH_PERIOD": self.query_growth[1],
        }


LayerCache = dict[str, Any]
"""The struct in kv_heads.cuh."""


def layer_cache(
    cache: Tensor, scales: Tensor | None, qk_norms: Sequence[Tensor], rope: Sequence[Tensor] | None, epsilon: float
) -> LayerCache:
    """`cache` is [keys or values, slot, head, position, head size], and as long as any sliding window.

    `rope` is [cos or sin, position, rotary size / 2].
    """
    query_norm, key_norm = qk_norms or (None, None)
    cos, sin = rope or (None, None)
    fields: LayerCache = {"cache": cache, "scales": scales, "slots": cache.shape[1], "length": cache.shape[3]}
    return fields | {"query_norm": query_norm, "key_norm": key_norm, "epsilon": epsilon, "cos": cos, "sin": sin}


def projected(qkv: Sequence[Any]) -> dict[str, Any]:
    """The struct in kv_heads.cuh, from queries, keys and values as [token, head, head size]."""
    queries, keys, values = qkv[:3]
    strides = {"query_stride": queries.stride(0) // 2, "kv_stride": keys.stride(0) // 2}
    return {"queries": queries, "keys": keys, "values": values, **strides}


MAX_SPLITS = 16


def block_queries(heads: Heads, tokens: int = 1) -> int:
    """A block takes up to this many of the queries that share their keys."""
    return min(tokens * heads.group, 8 if heads.size <= 256 else 2)


@functools.cache
def decode_source(heads: Heads, tile_kb: int) -> Source:
    # Whole lines take more registers, and a block must fit beside those of a GEMM without spilling.
    lines = heads.size == 128 and heads.group > 1 and not (heads.fp8_cache or heads.norms_span_heads)
    return softmax_source(
        "decode_attention.cu", heads, tile_kb, block_queries(heads), {"PAGE": 0, "WHOLE_LINES": lines}
    )


def softmax_source(
    file: str, heads: Heads, tile_kb: int, queries: int, own: Mapping[str, int], *, warps: int = 8, extra_bytes: int = 0
) -> Source:
    """A kernel on split_kv.cuh. `tile_kb` is the shared memory for keys and values that are on their way."""
    tiles = min(tile_kb // 8, tile_kb * 16 // next_power_of_2(heads.size))  # each holds 16 of both
    warps = min(warps, tiles)
    constants = heads.constants() | {"SCALE": float(heads.scale), "SOFT_CAP": float(heads.soft_cap), **own}
    constants |= {"SINKS": heads.sinks, "QUERIES": queries, "MAX_SPLITS": MAX_SPLITS, "STAGES": tiles // warps}
    # The size of `Shared` in the kernel.
    tile = 32 * heads.size + 1024 if heads.fp8_cache else 64 * heads.size + 16
    partial = round_up(queries * (4 * heads.size + 8), 16)
    shared_bytes = warps * max(tiles // warps * tile, partial) + partial + queries * (2 * heads.size + 16) + 32
    shared_bytes += heads.gated * queries * 2 * heads.size + extra_bytes
    return Source.of(f"attention/{file}", constants, threads=32 * warps, shared_bytes=shared_bytes)


class DecodeAttention:
    """Holds the memory in which the splits of `slots` sequences are merged."""

    def __init__(self, heads: Heads, slots: int, device: torch.device) -> None:
        gpu, queries = torch.cuda.get_device_properties(device), block_queries(heads)
        self.heads, self.source = heads, decode_source(heads, 128 if has_large_shared_memory(device) else 64)
        self.units = slots * heads.kv_count * cdiv(heads.group, queries)
        self.splits = max(1, min(MAX_SPLITS, gpu.multi_processor_count // self.units))
        shape = (self.units, self.splits, queries, heads.size + 2)
        self.partials = torch.empty(shape, dtype=torch.float32, device=device)
        self.finished = torch.zeros(self.units, dtype=torch.int32, device=device)

    def __call__(self, layer: LayerCache, qkv: Sequence[Any], positions: Tensor, sinks: Tensor | None) -> Tensor:
        """For one token a slot. It reads the cache and `positions` early: no recent kernel may have written them."""
        out: Tensor = qkv[0].new_empty((len(positions), self.heads.count * self.heads.size))
        split_k = {"partials": self.partials, "finished": self.finished, "splits": self.splits}
        tensors = {"projected": projected(qkv), "positions": positions, "sinks": sinks, "out": out}
        load(self.source, out.device)(self.units * self.splits, layer=layer, **tensors, **split_k)
        return out


def _token_blocks(heads: Heads) -> int:
    """Each would sum the squares of all heads, where a norm spans them."""
    return 1 if heads.norms_span_heads else cdiv(heads.count + 2 * heads.kv_count, 16)


@functools.cache
def prefill_source(heads: Heads) -> Source:
    constants = heads.constants() | {"TOKEN_BLOCKS": _token_blocks(heads)}
    return Source.of("attention/rope_and_cache.cu", constants, threads=256)


def rope_and_cache(heads: Heads, layer: LayerCache, qkv: Sequence[Any], slots: Tensor, positions: Tensor) -> Tensor:
    """Caches the tokens whose slot is not -1. Returns [token, head, head size]: the queries, keys and values."""
    tokens = len(positions)
    out: Tensor = qkv[0].new_empty((tokens, heads.count + 2 * heads.kv_count, heads.size))
    tensors = {"projected": projected(qkv), "out": out, "slots": slots, "positions": positions}
    load(prefill_source(heads), out.device)(tokens * _token_blocks(heads), layer=layer, tokens=tokens, **tensors)
    return out


def attend(
    heads: Heads, q: Tensor, kv: Tensor, bounds: Tensor | None, window: int | None, sinks: Tensor | None
) -> Tensor:
    """`q` is [token, head, head size], and `kv` [token, keys or values, head, head size].

    With `bounds`, which is FlashAttention's cu_seqlens, sequences lie end to end, each from its first token. Without,
    the queries are the last tokens of one sequence.
    """
    k, v = kv.unbind(1)
    if heads.prefills_in_triton or (len(k) >= TRITON_KEYS and not why_no_triton(q.device)):
        from thinbit.kernels.attention import prefill

        return prefill.attend(
            q,
            k,
            v,
            bounds,
            window,
            sinks,
            scale=heads.scale * math.log2(math.e),
            soft_cap=heads.soft_cap * math.log2(math.e),
        )
    operands = (q[None], k[None], v[None]) if bounds is None else (q, k, v)
    return flash_attention(*operands, bounds, len(q), len(k), window, heads.scale)[0].view(q.shape)
