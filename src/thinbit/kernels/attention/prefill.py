"""Causal attention for prefill in Triton, with a sliding window, a soft cap, sinks, and heads of up to 512."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.attention.online_softmax import masked, scores_of, start_softmax, update_softmax
from thinbit.kernels.gemm.triton.common import launch, store_narrow
from thinbit.measure.device import has_large_shared_memory

NO_WINDOW = tl.constexpr(1 << 30)


@triton.jit(do_not_specialize=["rows"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    sinks: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program takes BLOCK_M queries of one head. `rows` keys come before a sequence's first query."""
    sequence, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    start = tl.load(bounds + sequence)
    count = tl.load(bounds + sequence + 1) - start
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M  # the longest go first
    if first < count:
        own, across, d = first + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)[None, :]
        exists = (own[:, None] < count) & (d < SIZE)
        queries = tl.load(q + (start + own[:, None]) * Q_STRIDE + head * SIZE + d, mask=exists, other=0)
        top, total, sums = start_softmax(sinks, head, BLOCK_M, BLOCK_D)
        # Only the blocks at a window's start, and those on the diagonal, need a mask.
        end, places = rows + tl.minimum(first + BLOCK_M, count), rows + own[:, None]
        begin = tl.maximum(rows + first + 1 - WINDOW, 0)
        low = tl.minimum(
            begin + tl.cdiv(tl.maximum(rows + first + BLOCK_M - WINDOW, begin) - begin, BLOCK_N) * BLOCK_N, end
        )
        high = low + tl.maximum(rows + first + 1 - low, 0) // BLOCK_N * BLOCK_N
        offset = start.to(tl.int64) * KV_STRIDE + head // GROUP * SIZE
        for part in tl.static_range(1 if WINDOW == NO_WINDOW else 0, 3):
            span_start = begin if part == 0 else low if part == 1 else high
            span_end = low if part == 0 else high if part == 1 else end
            for first_key in range(span_start, span_end, BLOCK_N):
                keys_at = first_key + across
                offsets = offset + keys_at[:, None] * KV_STRIDE + d
                inside = (d < SIZE) if part == 1 else (keys_at[:, None] < end) & (d < SIZE)
                scores = scores_of(queries, tl.load(k + offsets, mask=inside, other=0), SCALE, SOFT_CAP)
                if part != 1:
                    scores = masked(scores, places - keys_at[None, :], WINDOW)
                top, total, sums = update_softmax(top, total, sums, scores, tl.load(v + offsets, mask=inside, other=0))
        store_narrow(out + ((start + own[:, None]) * HEADS + head) * SIZE + d, sums / total[:, None], exists)


TILES = {128: (64, 64, 4, 2), 256: (64, 32, 4, 2), 512: (64, 32, 8, 2)}
"""For the widest heads that it takes: queries, keys, warps and stages."""
SMALL_TILES = TILES | {512: (32, 16, 8, 2)}
"""Each fits in 100 KB of shared memory."""


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor | None,
    window: int | None,
    sinks: Tensor | None,
    *,
    scale: float,
    soft_cap: float,
) -> Tensor:
    """As `decoder.attend`. `scale` and `soft_cap` are for scores in base 2."""
    tokens, heads, size = q.shape
    if bounds is None:
        bounds = torch.arange(0, tokens + 1, tokens, dtype=torch.int32, device=q.device)
    out, width = q.new_empty(q.shape), triton.next_power_of_2(size)
    block_m, block_n, warps, stages = (TILES if has_large_shared_memory(q.device) else SMALL_TILES)[max(width, 128)]
    launch(
        _attend,
        ((len(bounds) - 1) * heads, cdiv(tokens, block_m)),
        *(q, k, v, out, bounds, sinks, len(k) - tokens),
        HEADS=heads,
        GROUP=heads // k.shape[1],
        SIZE=size,
        Q_STRIDE=q.stride(0),
        KV_STRIDE=k.stride(0),
        WINDOW=min(window or NO_WINDOW.value, NO_WINDOW.value),
        SCALE=scale,
        SOFT_CAP=soft_cap,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_D=width,
        num_warps=8 if soft_cap else warps,  # the cap would spill with fewer
        num_stages=stages,
    )
    return out
