"""Causal attention for prompts over a paged cache, which already holds their own tokens, in Triton."""

import math

import triton
import triton.language as tl
from torch import Tensor

from thinbit.kernels.attention import paging
from thinbit.kernels.attention.decoder import Heads
from thinbit.kernels.attention.online_softmax import masked, scores_of, start_softmax, update_softmax
from thinbit.kernels.attention.prefill import SMALL_TILES, TILES
from thinbit.kernels.gemm.triton.common import launch, store_narrow
from thinbit.measure.device import has_large_shared_memory

PAGE = tl.constexpr(paging.PAGE)
FIELDS = tl.constexpr(len(paging.PART_FIELDS))


@triton.jit
def _cached(
    items: tl.tensor, scales: tl.tensor, places: tl.tensor, d: tl.tensor, like: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    values = tl.load(items + places[:, None] * SIZE + d, mask=d < SIZE, other=0)
    if scales is not None:
        values = values.to(tl.float8e4nv, bitcast=True).to(tl.float32) * tl.load(scales + places)[:, None]
    return values.to(like.dtype)


@triton.jit
def _attend_paged(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    gates: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program takes BLOCK_M of a part's queries, of one head."""
    part, head, first = parts + tl.program_id(0) // HEADS * FIELDS, tl.program_id(0) % HEADS, tl.program_id(1) * BLOCK_M
    count = tl.load(part + 1)
    if first < count:
        start, table = tl.load(part + 2), tables + tl.load(part + 3)
        own, across, d = first + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)[None, :]
        rows, exists = tl.load(part) + own[:, None], (own[:, None] < count) & (d < SIZE)
        queries = tl.load(q + (rows * (HEADS + 2 * KV_HEADS) + head) * SIZE + d, mask=exists, other=0)
        top, total, sums = start_softmax(sinks, head, BLOCK_M, BLOCK_D)
        end = start + tl.minimum(first + BLOCK_M, count)
        for first_key in range(tl.maximum(start + first + 1 - WINDOW, 0), end, BLOCK_N):
            # Keys past the end repeat the last, since what lies there may be NaN.
            at = tl.minimum(first_key + across, end - 1)
            pages = tl.load(table + at // PAGE).to(tl.int64)
            places = (pages * KV_HEADS + head // (HEADS // KV_HEADS)) * PAGE + at % PAGE
            scores = scores_of(queries, _cached(keys, key_scales, places, d, queries, SIZE), SCALE, SOFT_CAP)
            scores = masked(scores, (start + own - first_key)[:, None] - across[None, :], WINDOW)
            block = _cached(values, value_scales, places, d, queries, SIZE)
            top, total, sums = update_softmax(top, total, sums, scores, block)
        result = sums / total[:, None]
        if gates is not None:
            gate = tl.load(gates + rows * GATE_STRIDE + head * (2 * SIZE) + d, mask=exists, other=0)
            result *= tl.sigmoid(gate.to(tl.float32))
        store_narrow(out + (rows * HEADS + head) * SIZE + d, result, exists)


def attend(
    heads: Heads,
    items: Tensor,
    scales: Tensor | None,
    rotated: Tensor,
    gates: Tensor | None,
    parts: paging.Parts,
    out: Tensor,
    *,
    window: int | None,
    sinks: Tensor | None,
) -> None:
    """Fills the parts' rows of `out`. `rotated` is what `rope_and_cache` gives."""
    width = triton.next_power_of_2(heads.size)
    block_m, block_n, warps, stages = (TILES if has_large_shared_memory(out.device) else SMALL_TILES)[max(width, 128)]
    launch(
        _attend_paged,
        (len(parts.fields) * heads.count, paging.PROMPT_TILE // block_m),
        *(rotated, *items.unbind(), *((None, None) if scales is None else scales.unbind())),
        *(gates, sinks, *parts, out),
        HEADS=heads.count,
        KV_HEADS=heads.kv_count,
        SIZE=heads.size,
        GATE_STRIDE=0 if gates is None else gates.stride(0),
        WINDOW=min(window or paging.NO_WINDOW, paging.NO_WINDOW),
        SCALE=heads.scale * math.log2(math.e),
        SOFT_CAP=heads.soft_cap * math.log2(math.e),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_D=width,
        num_warps=8 if heads.soft_cap or (scales is not None and width > 128) else warps,  # or they would spill
        num_stages=stages + (width <= 128),  # one goes to the page numbers
    )
