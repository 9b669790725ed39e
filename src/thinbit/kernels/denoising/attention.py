"""Launching attention. q, k, v and the result are [batch, tokens, heads x head], with rows that start on 16 bytes."""

import functools
import math
import struct

import torch
from torch import Tensor

from thinbit.kernels.denoising import sources
from thinbit.kernels.denoising.plain import Rounded
from thinbit.kernels.denoising.rows import tokens_fields
from thinbit.kernels.denoising.sources import Tiling
from thinbit.kernels.jit.launch import address, load, strided_map
from thinbit.kernels.jit.structs import MAP_BYTES

ATTEND, PACK = struct.Struct(f"{MAP_BYTES}s" * 3 + "9Q5if32x"), struct.Struct("10Q2I")
_attend, _pack_heads = functools.cache(sources.attend), functools.cache(sources.pack_heads)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    key_counts: Tensor | None = None,
    *,
    eight_bit: bool = False,
    into: Rounded | None = None,
) -> Tensor:
    """Each batch attends to the first of its keys, at least one, that the int32 `key_counts` gives.

    `eight_bit` rounds q and k to int8, and needs as many of one as of the other.
    """
    (batch, queries, width), out = q.shape, into.codes if into else q.new_empty(q.shape)
    head = width // heads
    tiling = sources.tiling_for(head, eight_bit=eight_bit)
    packed = _packed(q, k, heads, tiling) if eight_bit else [None] * 4
    jobs = batch * heads * -(-queries // tiling.queries)
    function = load(_attend(head, q.dtype, tiling, eight_bit=eight_bit, codes=bool(into)), q.device, ATTEND)
    function(
        min(jobs, function.resident_clusters),
        *(_map(x, heads, rows) for x, rows in ((q, 64), (k, tiling.keys), (v, tiling.keys))),
        *map(address, (*packed, key_counts, out, *(into.fields() if into else [None] * 3))),
        *(batch, heads, queries, k.shape[1], out.stride(1), math.log2(math.e) / math.sqrt(head)),
    )
    return out


def _packed(q: Tensor, k: Tensor, heads: int, tiling: Tiling) -> list[Tensor]:
    """A block's queries may reach past the end. Whatever lies there is multiplied, and never stored."""
    assert q.shape == k.shape
    batch, tokens, width = q.shape
    head, tiles = width // heads, batch * heads * -(-tokens // tiling.keys)
    size = (tiles * tiling.keys + tiling.queries, sources.packed_head(head))
    packed = [q.new_empty(size, dtype=torch.int8) for _ in range(2)]
    packed += [q.new_empty(count, dtype=torch.float32) for count in (tiles * tiling.keys, tiles)]
    function = load(_pack_heads(head, q.dtype, tiling), q.device, PACK)
    function(2 * tiles, *tokens_fields(q, k), *map(address, packed), tokens, heads)
    return packed


def _map(x: Tensor, heads: int, rows: int) -> bytes:
    (batch, tokens, width), (start, batch_stride, token_stride) = x.shape, tokens_fields(x)
    sizes, strides = (width // heads, heads, tokens, batch), (width // heads, token_stride, batch_stride)
    return strided_map(start, 2, sizes, strides, (64, 1, rows, 1), swizzled=True)
