"""Launching attention. q, k, v and the result are [batch, tokens, heads x head], with rows that start on 16 bytes."""

import functools
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinbit.kernels.denoising import sources
from thinbit.kernels.denoising.rows import tokens_fields
from thinbit.kernels.denoising.sources import PACKED_KEYS, Tiling
from thinbit.kernels.nvrtc.launch import MAP_BYTES, address, load, strided_map

ATTEND, PACK = struct.Struct(f"{MAP_BYTES}s" * 3 + "8Q5if40x"), struct.Struct("14Q2I")
LOG2_E = math.log2(math.e)
NO_WEIGHT = 5000.0
"""A key whose bias is this far below another's gets a weight of exactly 0."""
_attend = functools.cache(sources.attend)


class Bias(NamedTuple):
    values: Tensor
    ends: Tensor


def prepare_bias(bias: Tensor) -> Bias:
    """From [batch, keys] of finite floats. The kernel stops after the last key that has any weight."""
    bias = bias.float()
    live = ~(bias < bias.amax(1, keepdim=True) - NO_WEIGHT)
    ends = (live * torch.arange(1, bias.shape[1] + 1, device=bias.device)).amax(1).int()
    return Bias(pad(bias * LOG2_E, (0, 256 + bias.shape[1] % 2), value=-math.inf), ends)


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, bias: Bias | None, tiling: Tiling | None = None) -> Tensor:
    tiling = tiling or sources.tiling_for(q.shape[2] // heads, biased=bias is not None)
    maps = [
        _map(x, heads, rows, tiling, x is q or tiling.fill) for x, rows in ((q, 64), (k, tiling.keys), (v, tiling.keys))
    ]
    return _launch(q, k.shape[1], heads, tiling, maps, [0] * 5, bias)


def attend_in_8_bits(q: Tensor, k: Tensor, v: Tensor, heads: int, tiling: Tiling | None = None) -> Tensor:
    """For as many keys as queries."""
    tiling = tiling or sources.tiling_for(q.shape[2] // heads, eight_bit=True)
    batch, tokens, width = q.shape
    head, tiles = width // heads, batch * heads * -(-tokens // PACKED_KEYS)
    rows = (sources.packed_head(head), sources.packed_head(head), head)
    packed = [q.new_empty((tiles, PACKED_KEYS, row), dtype=torch.uint8) for row in rows]
    packed += [q.new_empty((tiles, count), dtype=torch.float32) for count in (PACKED_KEYS, 2)]
    addresses = [address(each) for each in packed]
    pack = load(sources.pack_heads(head, q.dtype), q.device, PACK)
    pack(3 * tiles, *tokens_fields(q, k, v), *addresses, tokens, heads)
    return _launch(q, tokens, heads, tiling, [b""] * 3, addresses, None)


def _launch(
    q: Tensor, keys: int, heads: int, tiling: Tiling, maps: list[bytes], packed: list[int], bias: Bias | None
) -> Tensor:
    (batch, queries, width), out = q.shape, q.new_empty(q.shape)
    source = _attend(width // heads, q.dtype, tiling, biased=bias is not None, eight_bit=any(packed))
    jobs = batch * heads * -(-queries // (64 * tiling.groups))
    load(source, q.device, ATTEND)(
        min(jobs, torch.cuda.get_device_properties(q.device).multi_processor_count),
        *maps,
        *packed,
        *map(address, (*(bias or (None, None)), out)),
        *(batch, heads, queries, keys, bias.values.shape[1] if bias else 0, LOG2_E / math.sqrt(width // heads)),
    )
    return out


def _map(x: Tensor, heads: int, rows: int, tiling: Tiling, fill: bool) -> bytes:
    heads = heads if fill else 1
    (batch, tokens, width), (start, batch_stride, token_stride) = x.shape, tokens_fields(x)
    sizes, strides = (width // heads, heads, tokens, batch), (width // heads, token_stride, batch_stride)
    return strided_map(start, 2, sizes, strides, (tiling.box // 2, 1, rows, 1), True)
