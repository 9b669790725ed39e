"""Attention for many query tokens: rope_and_cache.cu, and then torch's FlashAttention."""

import functools

from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.compat.aten import causal_flash_attention
from thinbit.kernels.attention.kv_heads import THREADS, Heads, LayerCache
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source


@functools.cache
def source(heads: Heads) -> Source:
    return Source.of("attention/rope_and_cache.cu", heads.constants(), threads=THREADS)


def rope_and_cache(heads: Heads, layer: LayerCache, qkv: Tensor, slots: Tensor, positions: Tensor) -> None:
    """Rotates the tokens' queries and keys in place, and caches those whose slot is not -1."""
    blocks = cdiv(qkv.numel() // heads.size, THREADS // 32)
    kernel = load(source(heads), qkv.device)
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
